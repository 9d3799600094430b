//! A veth does its receiving on the sender's core. These move it to the forwarder's.

use std::collections::HashSet;
use std::fs::DirEntry;

use anyhow::{Context, Result, bail};
use floodway_testbed::{TO_BACKEND, TO_TERMINALS, Testbed, output_of};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

/// For a peer that forwards in the kernel, by RPS.
pub fn forward_in_softirq(testbed: &Testbed, cpu: usize) -> Result<()> {
    let mask = format!("{:x}{}", 1_u32 << (cpu % 32), ",00000000".repeat(cpu / 32));
    let steer = format!("echo {mask} >/sys/class/net/{TO_TERMINALS}/queues/rx-0/rps_cpus");
    output_of(testbed.gateway.command("sh").args(["-c", &steer])).context("cannot turn RPS on")?;
    give_the_backend_a_ring(testbed)
}

/// For one with threads of its own: the driver, and XDP if that is attached, get a thread beside them.
pub fn receive_on_thread(testbed: &Testbed, cpu: usize) -> Result<()> {
    output_of(testbed.gateway.command("ethtool").args(["--features", TO_TERMINALS, "gro", "on"]))?;
    let before = napi_threads()?;
    let threaded = format!("echo 1 >/sys/class/net/{TO_TERMINALS}/threaded");
    output_of(testbed.gateway.command("sh").args(["-c", &threaded]))?;
    let [thread] = Vec::from_iter(&napi_threads()? - &before)[..] else { bail!("the veth got no thread of its own") };
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(thread), &cpus)?)
}

fn napi_threads() -> Result<HashSet<i32>> {
    let id = |entry: DirEntry| {
        let name = std::fs::read_to_string(entry.path().join("comm")).ok()?;
        entry.file_name().to_str()?.parse().ok().filter(|_| name.starts_with(&format!("napi/{}", &TO_TERMINALS[..8])))
    };
    Ok(std::fs::read_dir("/proc")?.flatten().filter_map(id).collect())
}

/// Without one, forwarded frames join the queue that RPS keeps full, and about half are dropped after all their work.
fn give_the_backend_a_ring(testbed: &Testbed) -> Result<()> {
    let backend = &testbed.backend;
    // A veth has a ring when GRO is on, and uses it for all frames only if its peer has no TSO.
    output_of(backend.namespace.command("ethtool").args(["--features", backend.interface, "gro", "on"]))?;
    output_of(testbed.gateway.command("ethtool").args(["--features", TO_BACKEND, "tso", "off"]))?;
    Ok(())
}
