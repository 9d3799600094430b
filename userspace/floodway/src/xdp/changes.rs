//! Follows the devices as they lose their carrier, vanish, return, change their queues, or join and leave a bond.

use super::Steering;
use super::bind::UmemRegistrations;
use super::port::{BindFailure, DeviceState, Port};
use crate::host::Link;
use crate::worker::Workers;
use crate::{Error, Result};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How often the devices are looked at. A bond's are looked at more often, as its other members wait to take over.
const INTERVAL: Duration = Duration::from_millis(100);
const BOND_INTERVAL: Duration = Duration::from_millis(20);
const NIC_INTERVAL: Duration = Duration::from_secs(1);
/// Attaching resets some NICs, so a device that could not be served, and has not changed, is left alone this long.
const RETRY: Duration = Duration::from_secs(10);

impl Steering {
    /// Says when to call it again. It asks, and does not wait to be told: the kernel announces no change of queue
    /// count, and a lost carrier late. A worker that has news of a link unparks the calling thread.
    pub(crate) fn follow_links(&mut self, workers: &Workers) -> Duration {
        let checks_nics = Instant::now() >= self.next_nic_check;
        if checks_nics {
            self.next_nic_check = Instant::now() + NIC_INTERVAL;
        }
        let interfaces = self.ports.last().map_or(0, |port| port.interface + 1);
        for interface in 0..interfaces {
            self.follow_interface(interface, checks_nics, workers);
        }
        if self.ports.iter().any(|port| port.plan.is_bond) { BOND_INTERVAL } else { INTERVAL }
    }

    fn follow_interface(&mut self, interface: usize, checks_nics: bool, workers: &Workers) {
        let numbers = self.ports_of(interface);
        let can_send =
            |steering: &Self| Vec::from_iter(numbers.iter().map(|&at| steering.ports[at].carrier.up.load(Relaxed)));
        let could_send = can_send(self);
        let devices = self.assign_devices(&numbers);
        if checks_nics && let Ok(link) = self.interfaces.named(&self.ports[numbers[0]].plan.name) {
            self.fragment_taps[interface].follow(&self.interfaces, &link);
        }

        // Every carrier first, as binding is slow and a bond's next member should take over at once.
        let mut unserved = Vec::new();
        for (&number, device) in numbers.iter().zip(devices) {
            let is_served = self.follow_device(number, device.as_ref(), checks_nics);
            unserved.extend((!is_served).then_some((number, device)));
        }
        if can_send(self) != could_send || (checks_nics && numbers.len() > 1) {
            self.choose_sockets(workers);
        }
        for (number, device) in unserved {
            let outcome = match device {
                Some(device) if !self.is_stopped => self.rebind(number, device, workers),
                None if self.ports[number].plan.is_bond => self.vacate(number, workers),
                _ => Ok(()),
            };
            if let Err(error) = outcome {
                let name = self.ports[number].name();
                self.warn_once(format!("{name:?} has changed and cannot be served yet: {error}"));
            }
        }
    }

    /// The device that each of an interface's ports is to have now. A bond's member keeps its port.
    fn assign_devices(&mut self, numbers: &[usize]) -> Vec<Option<Link>> {
        let name = self.ports[numbers[0]].plan.name.clone();
        let found = self.interfaces.named(&name).and_then(|interface| self.interfaces.devices_of(&interface));
        let mut devices = found.unwrap_or_default();
        let mut take = |index: u32| Some(devices.remove(devices.iter().position(|device| device.index == index)?));
        let mut assigned: Vec<Option<Link>> = numbers.iter().map(|&at| take(self.ports[at].link.index)).collect();
        for vacant in assigned.iter_mut().filter(|device| device.is_none()) {
            *vacant = devices.pop();
        }
        if let Some(extra) = devices.first() {
            let extra = &extra.name;
            self.warn_once(format!(
                "the bond {name:?} has more members than at the start, so what comes by {extra:?} is not ranked; restart floodway"
            ));
        }
        assigned
    }

    /// Notes a port's carrier and, in a bond, its state. Says whether its sockets are right for this device.
    fn follow_device(&mut self, number: usize, device: Option<&Link>, checks_nic: bool) -> bool {
        let port = &mut self.ports[number];
        port.carrier.monitor.get_or_init(std::thread::current);
        if port.is_vacant() {
            return device.is_none();
        }
        let has_same_queues =
            |link: &Link| self.interfaces.queues(&link.name).is_ok_and(|it| it.receive == port.queues);
        let is_served = |link: &&Link| {
            port.attachment.is_some()
                && port.serves(link)
                && has_same_queues(link)
                && (!checks_nic || port.has_same_nic())
        };
        let served = device.filter(is_served);
        let link = served.cloned().unwrap_or_else(|| Link { carrier: false, ..port.link.clone() });
        log_change(port, &link, device);
        if link.carrier && (!port.link.carrier || checks_nic) {
            port.carrier.megabits.store(link.megabits(), Relaxed);
        }
        // What is left in its TX ring would go out only when it is back, long after later messages.
        let strands_messages = port.plan.is_bond && port.link.carrier && !link.carrier;
        port.link = link;
        if device.is_none() {
            // A device that was moved to another namespace takes the program along.
            port.attachment = None;
        }
        if port.start_busy_polling_if_ready() {
            tracing::info!("{:?}: busy polling", port.name());
        }
        self.publish(&self.ports[number]);
        served.is_some() && !strands_messages
    }

    /// Lets go of a device that has left its bond.
    fn vacate(&mut self, number: usize, workers: &Workers) -> Result<()> {
        self.program.clear_port(number);
        self.ports[number].link = Link::default();
        let sockets = self.ports[number].queue_numbers();
        workers.ask_all(move |worker| worker.abandon_sockets(sockets)).map(drop)
    }

    /// Gives a port new sockets, after its device has returned or changed.
    fn rebind(&mut self, number: usize, link: Link, workers: &Workers) -> Result<()> {
        let mut all = self.interfaces.all().map_err(Error::cannot("list the interfaces"))?;
        // Ports that have joined the bridge since the start are no reason to stop.
        all.retain(|link| link.bridge.is_some() || self.ports.iter().any(|port| port.plan.name == link.name));
        self.find_links(&all)?;
        let device = DeviceState { index: link.index, mtu: link.mtu, queues: self.interfaces.queues(&link.name).ok() };
        let port = &self.ports[number];
        if port.failure.is_some_and(|failure| failure.device == device && failure.when.elapsed() < RETRY) {
            return Ok(());
        }
        if link.index == port.link.index && !port.carrier.unbound.load(Relaxed) && !link.is_standby {
            // The program stays, and counts what passes meanwhile.
            self.steer_to(port, 0);
        } else {
            self.program.clear_port(number);
        }
        let sockets = port.queue_numbers();
        if link.index != port.link.index || port.carrier.unbound.load(Relaxed) {
            self.ports[number].attachment = None;
        }
        workers.ask_all(move |worker| worker.close_sockets(sockets))?;
        let outcome = self.bind(number, link, &mut UmemRegistrations::default(), workers);
        let port = &mut self.ports[number];
        if outcome.is_ok() {
            port.failure = None;
            self.logged_failure.clear();
        } else {
            port.failure = Some(BindFailure { when: Instant::now(), device });
            port.attachment = None;
            port.link.carrier = false;
            // Without the program, a zero-copy socket would keep its queue from the kernel.
            let sockets = port.queue_numbers();
            workers.ask_all(move |worker| worker.close_sockets(sockets))?;
        }
        self.publish(&self.ports[number]);
        self.choose_sockets(workers);
        outcome
    }

    fn warn_once(&mut self, line: String) {
        if self.logged_failure != line {
            tracing::warn!("{line}");
            self.logged_failure = line;
        }
    }
}

impl Port {
    /// Whether nothing has changed that its sockets depend on. Some drivers forget their RSS table at a reset.
    fn has_same_nic(&self) -> bool {
        let Ok(nic) = self.link.nic_settings() else { return true };
        let has_same_ring = !self.zero_copy || nic.hardware_ring == self.nic.hardware_ring;
        has_same_ring && (self.sockets == self.queues || nic.rss_queues == self.nic.rss_queues)
    }
}

/// `link` is how the port will know its device, and `seen` what the kernel says.
fn log_change(port: &Port, link: &Link, seen: Option<&Link>) {
    let name = port.name();
    let bond = &port.plan.name;
    let effect = if port.plan.is_bond { "" } else { "; its messages wait" };
    match (port.link.carrier, link.carrier, seen) {
        (_, _, None) if port.plan.is_bond => tracing::warn!("{name:?} has left the bond {bond:?}"),
        (true, false, None) => tracing::warn!("{name:?} is gone; its messages wait until it is back"),
        (true, false, Some(Link { carrier: false, .. })) => tracing::warn!("{name:?} has no carrier{effect}"),
        (false, true, _) => tracing::info!("{name:?} has its carrier back"),
        _ => {}
    }
    if port.link.is_standby && !link.is_standby {
        tracing::info!("{name:?} is now active in the bond {bond:?}");
    }
}
