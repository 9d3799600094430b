//! DPDK's rte_acl and rte_sched, in a C harness that is compiled for this machine when it is needed.

use std::process::Command;

use anyhow::{Context, Result};
use floodway_testbed::output_of;
use tempfile::TempDir;

const SOURCE: &str = include_str!("../../harness/acl_sched.c");
const SECONDS: u32 = 1;

pub struct AclSched(TempDir);

impl AclSched {
    pub fn build() -> Result<Self> {
        let flags = output_of(Command::new("pkg-config").args(["--cflags", "--libs", "libdpdk"]))
            .context("DPDK's headers are missing: apt-get install libdpdk-dev pkg-config")?;
        let directory = TempDir::new()?;
        std::fs::write(directory.path().join("acl_sched.c"), SOURCE)?;
        output_of(
            Command::new("cc")
                .current_dir(&directory)
                .args(["acl_sched.c", "-o", "acl_sched", "-DALLOW_EXPERIMENTAL_API"])
                .args(flags.split_whitespace())
                // Last, to override the cautious -march among DPDK's flags.
                .args(["-O3", "-march=native"]),
        )?;
        Ok(Self(directory))
    }

    /// One run's JSON, with `messages_per_second`. `backlog` frames stay queued throughout.
    pub fn run(&self, cpu: usize, rules: u32, terminals: u32, priorities: u32, backlog: u32) -> Result<String> {
        output_of(
            Command::new(self.0.path().join("acl_sched"))
                .env("RUNTIME_DIRECTORY", self.0.path())
                .arg(cpu.to_string())
                .args([rules, terminals, SECONDS, priorities, backlog].map(|number| number.to_string())),
        )
    }
}
