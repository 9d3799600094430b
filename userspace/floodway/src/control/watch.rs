//! Notices when floodway is not doing its job: a NIC loses frames, or traffic for a backend goes unranked.
//!
//! It looks once a second, on a thread of its own, and holds no lock while it asks the kernel.

mod advice;
mod nic_loss;
mod streak;
mod unranked;
mod xdp_counts;

use super::drop_log::LogLine;
use crate::backend::BackendKind;
use crate::host::{Interfaces, UdpCounter, UdpDestinations};
use crate::plan::TERMINALS_PORT;
use crate::thread::{PeriodicThread, Shutdown, lock};
use crate::xdp::Steering;
use crate::{Config, Error, Result, stats};
use floodway_engine::PassReason;
use floodway_engine::settings::Backend;
use nic_loss::NicLoss;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use unranked::{RoundCounts, Unranked};
use xdp_counts::{XdpCounters, XdpCounts};

const ROUND: Duration = Duration::from_secs(1);

/// What the last round found on one device.
#[derive(Clone, Copy, Default)]
struct DeviceReport {
    nic_dropped: u64,
    all_passed: Option<PassReason>,
    unseen: bool,
}

/// By the devices' indices.
type DeviceReports = Arc<Mutex<HashMap<u32, DeviceReport>>>;

#[derive(Default)]
pub(super) struct TrafficWatch {
    reports: DeviceReports,
    thread: Mutex<Option<PeriodicThread>>,
}

impl TrafficWatch {
    pub(super) fn start(&self, mut checker: TrafficChecker) -> Result<()> {
        // The counts start now, however late the thread does.
        checker.check(&self.reports);
        let shutdown = checker.shutdown.clone();
        let reports = self.reports.clone();
        let mut last = Instant::now();
        let work = move || {
            if last.elapsed() >= ROUND {
                checker.check(&reports);
                last = Instant::now();
            }
            ROUND.saturating_sub(last.elapsed())
        };
        *lock(&self.thread) = Some(PeriodicThread::start("watch", &shutdown, work)?);
        Ok(())
    }

    pub(super) fn stop(&self) {
        *lock(&self.thread) = None;
    }

    /// Adds the last report on the device with this index.
    pub(super) fn fill_in(&self, index: u32, interface: stats::Interface) -> stats::Interface {
        let DeviceReport { nic_dropped, all_passed, unseen } =
            lock(&self.reports).get(&index).copied().unwrap_or_default();
        stats::Interface { nic_dropped, all_passed: all_passed.map(|why| why.name().into()), unseen, ..interface }
    }
}

/// What a round needs of a port, copied so that the lock can go.
struct WatchedPort {
    index: u32,
    name: String,
    /// Only while XDP takes the terminals' messages here.
    xdp: Option<XdpCounters>,
}

#[derive(Default)]
struct WatchedDevice {
    loss: NicLoss,
    unranked: Unranked,
    traffic: Option<TrafficCounters>,
}

/// The two counts of a device's traffic for the backends.
struct TrafficCounters {
    /// What XDP had counted at the last round.
    xdp: XdpCounts,
    stack: Option<UdpCounter>,
}

pub(super) struct TrafficChecker {
    steering: Arc<Mutex<Option<Steering>>>,
    shutdown: Shutdown,
    interfaces: Interfaces,
    backends: Vec<UdpDestinations>,
    /// By TAP device, the frames that were written to it. None if no backend is local.
    tap_frames: Option<HashMap<u32, u64>>,
    devices: HashMap<u32, WatchedDevice>,
}

impl TrafficChecker {
    pub(super) fn new(config: &Config, steering: Arc<Mutex<Option<Steering>>>, shutdown: Shutdown) -> Result<Self> {
        // The filter has fixed addresses, and would count what the host only routes.
        let backends = config.settings.backends.iter().zip(config.kinds.iter());
        let addresses = |backend: &Backend, kind: &dyn BackendKind| {
            if kind.is_host_only() { Vec::new() } else { backend.to.clone() }
        };
        let has_local = config.kinds.iter().any(|kind| kind.interface().is_none() && !kind.terminates_udp());
        Ok(Self {
            steering,
            shutdown,
            interfaces: Interfaces::open().map_err(Error::cannot("open a netlink socket"))?,
            backends: backends
                .map(|(it, kind)| UdpDestinations { ports: it.ports.clone(), addresses: addresses(it, kind) })
                .collect(),
            tap_frames: has_local.then(HashMap::new),
            devices: HashMap::new(),
        })
    }

    fn ports(&self) -> Vec<WatchedPort> {
        let Some(steering) = &*lock(&self.steering) else { return Vec::new() };
        let terminals = &steering.ports[TERMINALS_PORT].plan.name;
        let ports = steering.devices().map(|port| {
            // A standby member of a bond passes everything, as it should.
            let takes_messages = port.plan.name == *terminals && port.attachment.is_some() && !port.link.is_standby;
            let xdp = takes_messages.then(|| XdpCounters::of(steering.shared_state(), port.queue_numbers()));
            WatchedPort { index: port.link.index, name: port.stats().name, xdp }
        });
        let mut ports: Vec<_> = ports.collect();
        // A port remembers a device that has gone, which another port may have now.
        ports.sort_by_key(|port| (port.index, port.xdp.is_none()));
        ports.dedup_by_key(|port| port.index);
        ports
    }

    fn check(&mut self, reports: &DeviceReports) {
        let ports = self.ports();
        self.devices.retain(|&index, _| ports.iter().any(|port| port.index == index));
        // The stack's counts come first, so that the counts that explain them are no older.
        let at_stack: Vec<u64> = ports.iter().map(|port| self.count_at_stack(port)).collect();
        let injected = self.count_injected();
        // While the gateway stops, all traffic passes uncounted.
        if self.shutdown.is_requested() {
            return;
        }
        let mut lines = Vec::new();
        for (port, at_stack) in ports.iter().zip(at_stack) {
            let device = self.devices.entry(port.index).or_default();
            lines.extend(device.loss.observe(&port.name, self.interfaces.nic_drops(port.index).ok().flatten()));
            let mut counts = RoundCounts { at_stack, injected, ..RoundCounts::default() };
            if let (Some(counters), Some(traffic)) = (&port.xdp, &mut device.traffic) {
                let now = counters.read(self.backends.len());
                let before = std::mem::replace(&mut traffic.xdp, now);
                counts.has_ranked = now.ranked != before.ranked;
                counts.passed = std::array::from_fn(|why| now.passed[why].saturating_sub(before.passed[why]));
            }
            lines.extend(device.unranked.observe(&port.name, &counts));
        }
        *lock(reports) = self.devices.iter().map(|(&index, device)| (index, device.report())).collect();
        lines.into_iter().for_each(log);
    }

    /// The datagrams for a backend that have reached the stack since the last round.
    fn count_at_stack(&mut self, port: &WatchedPort) -> u64 {
        let device = self.devices.entry(port.index).or_default();
        let Some(counters) = &port.xdp else {
            device.traffic = None;
            return 0;
        };
        let traffic = device.traffic.get_or_insert_with(|| {
            let xdp = counters.read(self.backends.len());
            let stack = UdpCounter::open(port.index, &self.backends);
            TrafficCounters { xdp, stack: stack.inspect_err(|error| log(advice::cannot_count(&port.name, error))).ok() }
        });
        traffic.stack.as_ref().and_then(|stack| stack.take().ok()).unwrap_or(0)
    }

    /// The frames that local backends have been given since the last round. They seem to arrive from the terminals.
    fn count_injected(&mut self) -> u64 {
        let Some(before) = &mut self.tap_frames else { return 0 };
        // Without a count, any frame may be one of them.
        let Ok(now) = self.interfaces.tap_frames() else { return u64::MAX };
        let added = now.iter().map(|(tap, frames)| frames.saturating_sub(*before.get(tap).unwrap_or(&0))).sum();
        *before = now;
        added
    }
}

/// The log limits the lines of each call site, so a flood of other warnings must not share these.
fn log(line: LogLine) {
    match line {
        LogLine::Warning(line) => tracing::warn!("{line}"),
        LogLine::Info(line) => tracing::info!("{line}"),
    }
}

impl WatchedDevice {
    fn report(&self) -> DeviceReport {
        DeviceReport {
            nic_dropped: self.loss.total(),
            all_passed: self.unranked.all_passed(),
            unseen: self.unranked.is_unseen(),
        }
    }
}
