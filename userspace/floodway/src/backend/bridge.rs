//! `interface = "eth2"`: a backend behind another port of a bridge. Its messages leave by that port's AF_XDP socket.
//!
//! A thread listens on the backends' ports, and tells each engine's owner of ICMP errors and of MAC addresses. The
//! owner's gate holds what is refused, and readdresses what has waited so long that its MAC address may be out of date.

mod fdb;
mod gate;
mod monitor;
mod probes;
mod queues;

use super::{BackendKind, BackendSetup, BackendTable, KindParser, KindValue};
use crate::Result;
use crate::parse::units::Name;
use crate::parse::{ParseResult, ensure};
use gate::BridgeGate;
use monitor::BridgeMonitor;
use queues::MonitorQueues;
use std::sync::Arc;

pub(super) const PARSER: KindParser =
    KindParser { key: "interface", value: KindValue::Like("\"eth2\""), options: &[], parse };

#[derive(Debug, PartialEq)]
struct BridgeBackend {
    interface: String,
}

fn parse(table: &BackendTable<'_>) -> ParseResult<Arc<dyn BackendKind>> {
    let interface = table.chosen::<Name>(PARSER.key)?;
    let is_another = table.require_interface()? != interface.get_ref().0;
    ensure(is_another, &interface, "this is the terminals' interface; name the bridge's other port")?;
    Ok(Arc::new(BridgeBackend { interface: interface.into_inner().0 }))
}

impl BackendKind for BridgeBackend {
    /// One thread serves the whole bridge, so the first backend on it opens them all.
    fn open(&self, backend: usize, setup: &mut BackendSetup<'_>) -> Result<()> {
        let bridged = (0..setup.settings.backends.len()).filter(|&other| setup.settings.backends[other].bridged);
        if bridged.clone().next() != Some(backend) {
            return Ok(());
        }
        let queues = MonitorQueues::new()?;
        for backend in bridged {
            for &worker in &setup.plan.layout.owners[backend] {
                setup.add_egress(worker, backend, BridgeGate::new(worker, backend, queues.clone()));
            }
        }
        let monitor = BridgeMonitor::start(setup, queues)?;
        setup.opened.monitors.push(monitor);
        Ok(())
    }

    fn terminates_udp(&self) -> bool {
        false
    }

    fn describe(&self) -> String {
        format!("on {}", self.interface)
    }

    fn interface(&self) -> Option<&str> {
        Some(&self.interface)
    }
}
