//! The loaded program, and what its counters say of each frame.

use floodway::Config;
use floodway_engine::rules::Action;
use floodway_engine::settings::Settings;
use floodway_engine::{BackendSet, Direction, MAX_BACKENDS, PassReason, Router};
use floodway_xdp::{Program, XdpVerdict};
use nix::time::{ClockId, clock_gettime};
use std::time::Duration;

pub const RING: u32 = 256;
pub const PORTS: [u16; 4] = [1, 514, 515, 65_535];
/// The worker that serves the queue, and the one that owns the engines.
pub const WORKERS: [usize; 2] = [1, 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Shed {
        backend: usize,
        priority: usize,
    },
    Blocked {
        backend: usize,
    },
    Passed(PassReason),
    Policed(PassReason),
    NoRoom,
    /// Dropped, after a first fragment that was counted.
    Followed,
    Ignored,
}

impl Fate {
    /// In a queue without room.
    pub fn of(backend: usize, action: Action) -> Self {
        if let Action::Rank(priority) = action { Self::Shed { backend, priority } } else { Self::Blocked { backend } }
    }
}

/// No socket is there to take it.
pub const LET_IN: Fate = Fate::Passed(PassReason::NoWorker);

/// One backend on [`PORTS`], for any address.
pub fn settings(priorities: usize) -> Settings {
    let priorities: String = (0..priorities).map(|at| format!("[[priority]]\nname = 'p{at}'\n")).collect();
    let backend = format!("name = 'b', udp_ports = {PORTS:?}, interface = 'b', rate = '1/s'");
    let tables = "terminals = { interface = 'a', from = ['any'] }\npool = { frames = 64 }";
    let text = format!("{tables}\nbackend = [{{ {backend} }}]\n{priorities}");
    Config::parse(&text).unwrap().settings
}

pub fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap().into()
}

pub struct Rig {
    pub program: Program,
    /// Every counter, and what it last was.
    counts: Vec<(Fate, u64)>,
}

impl Rig {
    /// Its queue has no room, so it sheds whatever it can rank.
    pub fn new(settings: &Settings) -> Self {
        let program = Program::load(settings, &Router::new(settings), 1, 3).expect("loading XDP needs root");
        program.set_queue(0, RING, WORKERS[0], [WORKERS[1]; MAX_BACKENDS].into_iter());
        program.set_takes_jumbo(0, true);
        let shed = |backend: usize| {
            (0..settings.backends[backend].priorities.len()).map(move |priority| Fate::Shed { backend, priority })
        };
        let fates = (0..settings.backends.len()).flat_map(shed).chain(PassReason::ALL.map(Fate::Passed));
        let fates = fates.chain(PassReason::ALL.map(Fate::Policed)).chain([Fate::NoRoom]);
        let fates = fates.chain((0..settings.backends.len()).map(|backend| Fate::Blocked { backend }));
        let rig = Self { program, counts: fates.map(|fate| (fate, 0)).collect() };
        WORKERS.into_iter().for_each(|worker| rig.revive(worker));
        rig
    }

    /// The heartbeat lies ahead, so that no stall of the test counts as a hang.
    pub fn revive(&self, worker: usize) {
        self.program.shared_state().heartbeat(worker, (monotonic() + Duration::from_secs(3600)).as_nanos() as u64);
    }

    pub fn run(&mut self, frame: &[u8], direction: Direction) -> Fate {
        for port in 0..2 {
            self.program.set_port(port, (port == direction as usize).into(), 0, 1, BackendSet::from_bits(0xffff));
        }
        self.run_as_plugged(frame)
    }

    pub fn run_as_plugged(&mut self, frame: &[u8]) -> Fate {
        let verdict = self.program.dry_run(frame).unwrap();
        let shared_state = self.program.shared_state();
        let mut found = Fate::Ignored;
        for (fate, before) in &mut self.counts {
            let count = match *fate {
                Fate::Shed { backend, priority } => shared_state.shed(0, backend, priority),
                Fate::Blocked { backend } => shared_state.blocked(0, backend),
                Fate::Passed(why) => shared_state.passed(why),
                Fate::Policed(why) => shared_state.policed(why),
                Fate::NoRoom => shared_state.dropped_for_lack_of_room(),
                Fate::Ignored | Fate::Followed => unreachable!(),
            };
            if count != *before {
                assert_eq!((found, count), (Fate::Ignored, *before + 1), "a frame is counted once");
                found = *fate;
                *before = count;
            }
        }
        if (found, verdict) == (Fate::Ignored, XdpVerdict::Drop) {
            return Fate::Followed;
        }
        assert_eq!(
            verdict,
            if matches!(found, Fate::Passed(_) | Fate::Ignored) { XdpVerdict::Pass } else { XdpVerdict::Drop }
        );
        found
    }
}
