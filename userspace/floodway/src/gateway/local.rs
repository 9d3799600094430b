//! A service on this host as a worker's line.
//!
//! The worker asks the kernel where each message would go, writes it to a TAP device, and asks again. A message counts
//! as delivered once there is a sign that it reached a socket, and is taken back if it cannot have.

mod arrival;
mod gate;
mod monitor;
mod sockets;
mod window;

use super::destinations::Condition;
use super::line::{Line, Need, Tally};
use super::threads::Ending;
use super::watch::Watch;
use crate::host::{DatagramsRead, Lookup};
use crate::memory::Core;
use crate::{Error, Result};
use arrival::Arrivals;
use floodway_engine::settings::{Backend, Settings};
use floodway_engine::{BATCH, Direction, Gate, Memory, Message, Rate};
use gate::LocalGate;
use monitor::{Host, Monitor};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(super) struct Local {
    backend: usize,
    host: Arc<Host>,
    gate: LocalGate,
    arrivals: Arrivals,
    _monitor: Watch,
}

impl Local {
    pub(super) fn open(index: usize, backend: &Backend, interface: &str, ending: &Ending) -> Result<Self> {
        let mut monitor = Monitor::open(backend, interface)?;
        let lookup = Lookup::open().map_err(Error::cannot("open a netlink socket"))?;
        let datagrams_read = DatagramsRead::open().map_err(Error::cannot("read /proc/net/snmp"))?;
        let host = monitor.host();
        Ok(Self {
            backend: index,
            gate: LocalGate::new(host.clone(), lookup),
            arrivals: Arrivals::new(datagrams_read),
            host,
            _monitor: Watch::start("local", ending, move || monitor.round())?,
        })
    }
}

impl Line for Local {
    fn carries(&self, backend: usize, direction: Direction) -> bool {
        (backend, direction) == (self.backend, Direction::Receive)
    }

    fn room(&mut self, _: u64) -> usize {
        if self.host.is_ready() { BATCH.min(self.arrivals.room()) } else { 0 }
    }

    fn gate(&mut self, now: u64) -> Option<&mut dyn Gate> {
        self.gate.begin(now);
        Some(&mut self.gate)
    }

    fn send(&mut self, core: &mut Core, messages: &mut Vec<Message>) {
        self.arrivals.prepare(self.gate.now());
        let mut written = 0;
        self.host.write_with(|tap| {
            for (message, leaving) in messages.iter_mut().zip(self.gate.leaving()) {
                if !tap.write(core.frames.memory.message_mut(message), leaving.keeps_mac()) {
                    break;
                }
                written += 1;
            }
        });
        self.arrivals.note_written(&mut self.gate, core, messages, written);
    }

    fn flush(&mut self, core: &mut Core) {
        self.arrivals.review(&mut self.gate, core, self.host.is_ready());
    }

    fn need(&self) -> Need {
        match self.gate.next_look().into_iter().chain(self.arrivals.next_look()).min() {
            Some(time) => Need::At(time),
            None => Need::Nothing,
        }
    }

    fn is_held_up(&self) -> bool {
        self.gate.next_look().is_some()
    }

    fn tick(&mut self, core: &mut Core) -> Tally {
        self.gate.tend(core.engine(self.backend).expect("the line is its owner's").0.lanes_in_use());
        Tally::default()
    }

    fn condition(&mut self, backend: usize) -> Option<Condition> {
        (backend == self.backend).then(|| self.gate.condition(self.arrivals.is_anything_read(self.gate.now())))
    }

    fn retune(&mut self, settings: &Settings) {
        self.host.is_paced.store(settings.backends[self.backend].rate != Rate::Unlimited, Relaxed);
    }

    fn is_waiting(&self) -> bool {
        self.arrivals.next_look().is_some()
    }

    fn recall(&mut self, core: &mut Core, _: u64) {
        self.arrivals.close(&mut self.gate, core);
    }
}
