//! `local = true`: a service on this host.
//!
//! The worker asks the kernel where each message would go, writes it to a TAP device, and asks again. A message counts
//! as delivered once there is a sign that it reached a socket, and is taken back if it cannot have.

mod delivery;
mod egress;
mod gate;
mod monitor;
mod sockets;
mod unranked;
mod window;

use super::{BackendKind, BackendSetup, KindParser, KindValue};
use crate::host::Findings;
use crate::thread::PeriodicThread;
use crate::{Error, Result};
use egress::LocalEgress;
use floodway_engine::settings::Settings;
use monitor::LocalMonitor;
use std::sync::Arc;

pub(super) const PARSER: KindParser = KindParser {
    key: "local",
    value: KindValue::Flag,
    options: &[],
    parse: |table| Ok(Arc::new(LocalBackend { interface: table.require_interface()?.to_owned() })),
};

#[derive(Debug, PartialEq)]
struct LocalBackend {
    /// The terminals' interface, on which the service sees the messages arrive.
    interface: String,
}

impl BackendKind for LocalBackend {
    fn open(&self, backend: usize, setup: &mut BackendSetup<'_>) -> Result<()> {
        let mut monitor = LocalMonitor::open(&setup.settings.backends[backend], &self.interface)?;
        let host = monitor.host();
        let monitor = PeriodicThread::start("local", setup.shutdown, move || monitor.round())?;
        let policer = setup.steering.expect("a local backend has an interface").shared_state().policer(backend);
        setup.add_egress(setup.owner(backend), backend, LocalEgress::open(backend, host, monitor, policer)?);
        Ok(())
    }

    fn terminates_udp(&self) -> bool {
        false
    }

    fn can_learn_rate(&self) -> bool {
        true
    }

    fn describe(&self) -> String {
        "on this host".into()
    }

    fn diagnose(&self, _: usize, _: &Settings, findings: &mut Findings) {
        const TOPIC: &str = "TAP device";
        // One line will do for all local backends.
        if findings.0.iter().any(|finding| finding.topic == TOPIC) {
            return;
        }
        let device = std::fs::File::options().read(true).write(true).open("/dev/net/tun");
        let refusal = |error| {
            Error::Failure(format!("a local backend needs /dev/net/tun: {error}; load its module with: modprobe tun"))
        };
        findings.require(TOPIC, device.map_err(refusal), |_| "/dev/net/tun can be opened".into());
    }
}
