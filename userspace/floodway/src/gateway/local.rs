//! A service on this host as a worker's line.

mod lookout;
mod window;

use super::clock::Clock;
use super::crew::Bell;
use super::line::Line;
use super::watch::Watch;
use crate::host::{Links, Sockets, Tap};
use crate::memory::Core;
use crate::{Error, Result};
use floodway_engine::settings::Backend;
use floodway_engine::{BATCH, Direction, MAX_MESSAGE, Memory, Message, Reason};
use lookout::Lookout;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use window::charge;

/// What the worker and the lookout tell each other. Amounts are running totals of [`charge`].
#[derive(Default)]
struct Gate {
    sent: AtomicU64,
    messages: AtomicU64,
    /// The worker may send up to `limit`, until the time when that is too old to trust.
    limit: AtomicU64,
    until: AtomicU64,
    /// Messages wait for the gate.
    wanted: AtomicBool,
    /// The backend has a `rate`.
    paced: AtomicBool,
}

pub(super) struct Local {
    backend: usize,
    tap: Arc<Tap>,
    gate: Arc<Gate>,
    lookout: Watch,
    /// The gate was shut when last asked.
    shut: bool,
}

impl Local {
    pub(super) fn open(index: usize, backend: &Backend, interface: &str, clock: Clock, bell: Bell) -> Result<Self> {
        let links = Links::open().map_err(Error::cannot("open a netlink socket"))?;
        let tap = Tap::new(&links).map_err(Error::cannot(
            "make a TAP device (`local` needs /dev/net/tun, and the tun and sch_ingress modules)",
        ))?;
        let target = links.named(interface).and_then(|target| tap.aim(&links, &target).map(|()| target));
        let target = target.map_err(Error::cannot(format!(
            "redirect to {interface:?} (`local` needs the cls_u32 and act_mirred modules)"
        )))?;
        let sockets = Sockets::open().and_then(|sockets| sockets.listening(&backend.ports).map(|_| sockets));
        let sockets = sockets.map_err(Error::cannot("watch UDP sockets (`local` needs the udp_diag module)"))?;
        let (tap, gate) = (Arc::new(tap), Arc::<Gate>::default());
        gate.paced.store(backend.rate != floodway_engine::Rate::Unlimited, Relaxed);
        let mut lookout =
            Lookout::new(backend.clone(), gate.clone(), sockets, (tap.clone(), links, target), clock, bell);
        Ok(Self { backend: index, tap, gate, lookout: Watch::start("lookout", move || lookout.round()), shut: true })
    }
}

impl Line for Local {
    fn carries(&self, backend: usize, direction: Direction) -> bool {
        (backend, direction) == (self.backend, Direction::Receive)
    }

    fn room(&mut self, now: u64) -> usize {
        let Gate { sent, limit, until, .. } = &*self.gate;
        let left = if now < until.load(Acquire) { limit.load(Relaxed).saturating_sub(sent.load(Relaxed)) } else { 0 };
        self.shut = left == 0;
        BATCH.min(left.div_ceil(charge(MAX_MESSAGE)) as usize)
    }

    fn send(&mut self, core: &mut Core, messages: &mut Vec<Message>) {
        let (count, mut charged) = (messages.len() as u64, 0);
        for message in messages.drain(..) {
            let bytes = core.frames.memory.message(&message);
            charged += charge(bytes.len());
            let outcome = self.tap.write(bytes).map_err(|_| Reason::SendFailed);
            core.complete(message.frame, outcome);
        }
        self.gate.messages.fetch_add(count, Relaxed);
        self.gate.sent.fetch_add(charged, Release);
    }

    fn flush(&mut self, core: &mut Core) {
        if self.shut
            && core.engine(self.backend).is_some_and(|(engine, _)| engine.due(Direction::Receive).is_some())
            && !self.gate.wanted.swap(true, Relaxed)
        {
            self.lookout.wake();
        }
    }

    fn is_held_up(&self) -> bool {
        self.shut && self.gate.wanted.load(Relaxed)
    }

    fn retune(&mut self, settings: &floodway_engine::settings::Settings) {
        self.gate.paced.store(settings.backends[self.backend].rate != floodway_engine::Rate::Unlimited, Relaxed);
    }
}
