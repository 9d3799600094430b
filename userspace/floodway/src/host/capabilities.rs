//! The capabilities that steering takes, and giving up the others.

use super::{HostProblem, problem};
use caps::Capability::*;
use caps::{CapSet, Capability, CapsHashSet};

/// They are needed again whenever rules change or a device returns.
const STEERING: [Capability; 4] = [CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF, CAP_PERFMON];

pub(super) fn has(capability: Capability) -> bool {
    caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false)
}

/// The capability that this process would use in place of one that it needs.
fn stand_in(needed: Capability) -> Capability {
    if matches!(needed, CAP_BPF | CAP_PERFMON) && !has(needed) { CAP_SYS_ADMIN } else { needed }
}

pub(crate) fn privileges() -> Result<(), HostProblem> {
    let lacking: Vec<_> = STEERING.into_iter().filter(|&needed| !has(stand_in(needed))).collect();
    if lacking.is_empty() {
        return Ok(());
    }
    problem(
        format!("steering traffic takes privileges, and this process lacks {lacking:?}"),
        "run it as root, or grant it those",
    )
}

/// What this process steers with, and locks the pool with.
pub(crate) fn steering_capabilities() -> impl Iterator<Item = Capability> {
    STEERING.map(stand_in).into_iter().chain([CAP_IPC_LOCK])
}

/// For a thread that handles what terminals send.
pub(crate) fn keep_no_capabilities() {
    keep_capabilities(&CapsHashSet::new()).expect("a thread may always give up its capabilities");
}

/// The calling thread gives up all others, for good.
pub(crate) fn keep_capabilities(needed: &CapsHashSet) -> Result<(), Box<dyn std::error::Error>> {
    // Or a process of root's would get them all back by running any program.
    nix::sys::prctl::set_no_new_privs()?;
    for set in [CapSet::Inheritable, CapSet::Effective, CapSet::Permitted] {
        caps::set(None, set, &(&caps::read(None, set)? & needed))?;
    }
    Ok(())
}
