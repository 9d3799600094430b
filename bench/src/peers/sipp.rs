//! SIPp's built-in caller and callee.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Context, Result};
use floodway_testbed::{Namespace, Process};

use super::daemon::Daemon;

/// The user whom every call is for.
pub const CALLEE: &str = "callee";
/// From a call's answer to its BYE.
const HOLD: Duration = Duration::from_millis(100);
/// A proxy's workers may swap a 180 and its 200, which no phone minds.
const OPTIONS: &str = "-nostdin -default_behaviors all,-abortunexp";

pub fn start_callee(namespace: &Namespace, address: SocketAddrV4) -> Result<Daemon> {
    let command = format!("sipp -sn uas -i {} -p {} {OPTIONS}", address.ip(), address.port());
    Daemon::start(namespace, &command, &[], &address.to_string())
}

pub struct Calls {
    pub proxy: SocketAddrV4,
    pub per_second: u32,
    /// A call fails if its INVITE or its BYE has no answer for so long, retransmissions and all.
    pub timeout: Duration,
}

impl Calls {
    pub fn longest_call(&self) -> Duration {
        2 * self.timeout + HOLD
    }

    /// Places calls for `duration`, and at least one.
    pub fn place(&self, namespace: &Namespace, from: Ipv4Addr, duration: Duration) -> Result<Caller> {
        let Self { proxy, per_second, timeout } = self;
        let placed = (duration.as_secs_f64() * f64::from(*per_second)).ceil().max(1.0) as u32;
        let arguments = format!(
            "{proxy} -sn uac -s {CALLEE} -i {from} -r {per_second} -m {placed} -l {placed} -d {hold} \
             -recv_timeout {timeout} -timeout {deadline} {OPTIONS}",
            hold = HOLD.as_millis(),
            timeout = timeout.as_millis(),
            deadline = (duration + self.longest_call()).as_secs() + 1,
        );
        Ok(Caller { process: Process::spawn(namespace.command("sipp").args(arguments.split(' ')))?, placed })
    }
}

pub struct Caller {
    process: Process,
    pub placed: u32,
}

impl Caller {
    /// Waits for its last call to end, and gives the count from its closing statistics.
    pub fn completed(&mut self) -> Result<u32> {
        self.process.wait()?;
        let log = self.process.log();
        let row = log.lines().rfind(|row| row.contains("Successful call"));
        let count = row.and_then(|row| row.rsplit('|').next()?.trim().parse().ok());
        count.with_context(|| format!("SIPp printed no count of calls:\n{log}"))
    }
}
