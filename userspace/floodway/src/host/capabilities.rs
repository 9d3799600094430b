//! The capabilities that steering takes, and giving up the others.

use super::{Problem, problem};
use crate::{Config, Error, Result};
use caps::Capability::*;
use caps::{CapSet, Capability, CapsHashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// They are needed again whenever rules change or a device returns.
const STEERING: [Capability; 4] = [CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF, CAP_PERFMON];

pub(super) fn has(capability: Capability) -> bool {
    caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false)
}

/// The capability that this process would use in place of one that it needs.
fn stand_in(needed: Capability) -> Capability {
    if matches!(needed, CAP_BPF | CAP_PERFMON) && !has(needed) { CAP_SYS_ADMIN } else { needed }
}

pub(crate) fn privileges() -> Result<(), Problem> {
    let lacking: Vec<_> = STEERING.into_iter().filter(|&needed| !has(stand_in(needed))).collect();
    if lacking.is_empty() {
        return Ok(());
    }
    problem(
        format!("steering traffic takes privileges, and this process lacks {lacking:?}"),
        "run it as root, or grant it those",
    )
}

/// Gives up, for good, every capability that a gateway with this config will not need.
///
/// Capabilities belong to threads, so call this before starting any. [`Gateway`](crate::Gateway) leaves the
/// application's own threads alone; its workers give up all.
pub fn keep_needed_capabilities(config: &Config) -> Result<()> {
    let mut needed = CapsHashSet::new();
    if config.inlet.interface().is_some() {
        needed.extend(STEERING.map(stand_in).into_iter().chain([CAP_IPC_LOCK]));
    }
    let terminated =
        floodway_engine::members(config.terminated()).flat_map(|backend| &config.settings.backends[backend].ports);
    needed.extend(terminated.into_iter().any(|&port| port < 1024).then_some(CAP_NET_BIND_SERVICE));
    // As with `sudo floodway run ~/floodway.toml`.
    let is_foreign = |path: &Path| {
        path.ancestors()
            .flat_map(Path::metadata)
            .any(|found| ![0, nix::unistd::geteuid().as_raw()].contains(&found.uid()))
    };
    if config.files().filter_map(|path| std::path::absolute(path).ok()).any(|path| is_foreign(&path)) {
        needed.extend([CAP_DAC_OVERRIDE, CAP_CHOWN, CAP_FOWNER]);
    }
    keep(&needed).map_err(Error::cannot("give up capabilities"))
}

/// For a thread that handles what terminals send.
pub(crate) fn keep_no_capabilities() {
    keep(&CapsHashSet::new()).expect("a thread may always give up its capabilities");
}

fn keep(needed: &CapsHashSet) -> Result<(), Box<dyn std::error::Error>> {
    // Or a process of root's would get them all back by running any program.
    nix::sys::prctl::set_no_new_privs()?;
    for set in [CapSet::Inheritable, CapSet::Effective, CapSet::Permitted] {
        caps::set(None, set, &(&caps::read(None, set)? & needed))?;
    }
    Ok(())
}
