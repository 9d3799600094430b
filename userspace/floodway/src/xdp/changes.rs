//! Follows the ports' devices as they lose their carrier, vanish, return or change their queues.

use super::Steering;
use super::port::{BindFailure, DeviceState};
use crate::host::Link;
use crate::worker::Workers;
use crate::{Error, Result};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Attaching resets some NICs, so a device that could not be served, and has not changed, is left alone this long.
const RETRY: Duration = Duration::from_secs(10);

impl Steering {
    /// It asks, and does not wait to be told: the kernel announces no change of queue count, and a lost carrier late.
    /// A worker that suspects a link unparks the calling thread.
    pub(crate) fn follow_links(&mut self, workers: &Workers) {
        for number in 0..self.ports.len() {
            self.ports[number].carrier.monitor.get_or_init(std::thread::current);
            let needs_sockets = self.follow_link(number);
            if needs_sockets
                && !self.is_stopped
                && let Err(error) = self.rebind(number, workers)
                && self.logged_failure != error.to_string()
            {
                tracing::warn!("{:?} has changed and cannot be served yet: {error}", self.ports[number].plan.name);
                self.logged_failure = error.to_string();
            }
        }
    }

    /// Notes a port's carrier. Says whether it has a device that its sockets do not serve.
    fn follow_link(&mut self, number: usize) -> bool {
        let port = &mut self.ports[number];
        let name = &port.plan.name;
        let seen = self.interfaces.named(name).ok();
        let has_same_queues = || self.interfaces.queues(name).is_ok_and(|queues| queues.receive == port.queues);
        let served = seen.clone().filter(|link| port.attachment.is_some() && port.serves(link) && has_same_queues());
        let needs_sockets = seen.is_some() && served.is_none();
        let link = served.unwrap_or_else(|| Link { carrier: false, ..port.link.clone() });
        match (port.link.carrier, link.carrier, &seen) {
            (true, false, None) => tracing::warn!("{name:?} is gone; its messages wait until it is back"),
            (true, false, Some(Link { carrier: false, .. })) => {
                tracing::warn!("{name:?} has no carrier; its messages wait")
            }
            (false, true, _) => tracing::info!("{name:?} has its carrier back"),
            _ => {}
        }
        if seen.is_none() {
            // A device that was moved to another namespace takes the program along.
            port.attachment = None;
        }
        port.link = link;
        self.publish(&self.ports[number]);
        needs_sockets
    }

    /// Gives a port new sockets, after its device has returned or its queues have changed.
    fn rebind(&mut self, number: usize, workers: &Workers) -> Result<()> {
        let mut all = self.interfaces.all().map_err(Error::cannot("list the interfaces"))?;
        // Ports that have joined the bridge since the start are no reason to stop.
        all.retain(|link| link.bridge.is_some() || self.ports.iter().any(|port| port.plan.name == link.name));
        let link = self.find_links(&all)?.swap_remove(number);
        let device = DeviceState { index: link.index, mtu: link.mtu, queues: self.interfaces.queues(&link.name).ok() };
        let port = &mut self.ports[number];
        if port.failure.is_some_and(|failure| failure.device == device && failure.when.elapsed() < RETRY) {
            return Ok(());
        }
        if link.index == port.link.index && !port.carrier.unbound.load(Relaxed) {
            // The program stays, and counts what passes meanwhile.
            self.program.set_port(number, link.index, port.queue_number(0), 0, port.plan.backends);
        } else {
            self.program.clear_port(number);
            port.attachment = None;
        }
        workers.ask_all(move |worker| worker.close_sockets(number))?;
        let outcome = self.bind(number, link, None).and_then(|sockets| self.steer_to(number, sockets, workers));
        let port = &mut self.ports[number];
        if outcome.is_ok() {
            port.failure = None;
            self.logged_failure.clear();
        } else {
            port.failure = Some(BindFailure { when: Instant::now(), device });
            port.attachment = None;
            port.link.carrier = false;
        }
        outcome
    }
}
