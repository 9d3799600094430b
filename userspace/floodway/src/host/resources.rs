//! The locked memory and the CPUs that a gateway takes.

use super::{HostProblem, capabilities, problem};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// The kernel locks the whole pool in memory. Raises the soft limit if that helps.
pub(crate) fn memlock(bytes: u64) -> Result<(), HostProblem> {
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap_or_default();
    if capabilities::has(caps::Capability::CAP_IPC_LOCK)
        || (hard >= bytes && setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard).is_ok())
    {
        return Ok(());
    }
    let cause = format!(
        "the pool needs {} KiB of locked memory, and the memlock limit is {} KiB",
        bytes.div_ceil(1024),
        hard / 1024
    );
    problem(
        cause,
        "raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity, grant CAP_IPC_LOCK, or lower `pool.frames`",
    )
}

/// A CPU for each of up to `queues` workers: those that the config lists, or else the last ones, leaving the first to
/// interrupts and the rest of the host.
pub(crate) fn cpus(chosen: Option<&[usize]>, queues: usize) -> Result<Vec<usize>, HostProblem> {
    let allowed: Vec<usize> =
        core_affinity::get_core_ids().unwrap_or_default().into_iter().map(|pipeline| pipeline.id).collect();
    let Some(chosen) = chosen else {
        let workers = allowed.len().saturating_sub(1).clamp(1, queues.min(floodway_engine::MAX_WORKERS));
        return Ok(allowed[allowed.len() - workers..].to_vec());
    };
    match chosen.iter().find(|cpu| !allowed.contains(cpu)) {
        Some(cpu) => {
            problem(format!("this process cannot run on CPU {cpu}"), format!("choose `workers.cpus` from {allowed:?}"))
        }
        None => Ok(chosen.iter().copied().take(queues).collect()),
    }
}
