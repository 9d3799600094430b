//! Plays the XDP program: decides which frames of a capture reach the worker, and by which side.

use super::simulation::Simulation;
use floodway::Result;
use floodway::stats::Unranked;
use floodway_engine::{
    DatagramKey, Direction, Fragment, Packet, PassReason, REASSEMBLY_FRAMES, REASSEMBLY_TIMEOUT, Router, SteerDecision,
};
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

/// How many datagrams' first fragments are remembered at least.
const REMEMBERED: usize = 16_384;
/// For how many nanoseconds, as in XDP.
const MEMORY: u64 = 30_000_000_000;

/// What became of a first fragment.
#[derive(Clone, Copy)]
enum Fate {
    Steered(Direction),
    /// It passed or was policed, and is counted.
    Unranked,
    Unrelated,
}

/// A first fragment's fate, and the sum of the balances of its datagram's fragments so far.
struct KnownDatagram {
    fate: Fate,
    balance: i32,
    arrived: u64,
}

/// A later fragment that has come ahead of its first.
struct EarlyFragment {
    key: DatagramKey,
    /// The side that it is taken to have come by, if its first never shows.
    direction: Direction,
    frame: Vec<u8>,
    arrived: u64,
}

pub(super) struct Steering {
    router: Arc<Router>,
    /// The newer half of the datagrams, and the older.
    known: [HashMap<DatagramKey, KnownDatagram>; 2],
    /// Only a first fragment shows which side a datagram has come by, so these wait here. Oldest first.
    early: VecDeque<EarlyFragment>,
    early_counts: HashMap<DatagramKey, u32>,
    /// By reason.
    pub unranked: [Unranked; PassReason::ALL.len()],
    /// Frames for no backend, and the fragments of others that are not their datagram's first.
    pub unrelated: u64,
    pub later_fragments: u64,
}

impl Steering {
    pub(super) fn new(router: Arc<Router>) -> Self {
        Self {
            router,
            known: Default::default(),
            early: VecDeque::new(),
            early_counts: HashMap::new(),
            unranked: Default::default(),
            unrelated: 0,
            later_fragments: 0,
        }
    }

    /// A capture does not say by which side a frame came in, so both are asked, the terminals' first.
    pub(super) fn decide(&self, frame: &[u8]) -> (SteerDecision, Direction) {
        let request = self.router.steer(frame, Direction::Receive);
        if matches!(request, SteerDecision::Ignore | SteerDecision::Pass { reason: PassReason::Stranger, .. }) {
            let reply = self.router.steer(frame, Direction::Transmit);
            if reply != SteerDecision::Ignore {
                return (reply, Direction::Transmit);
            }
        }
        (request, Direction::Receive)
    }

    /// Carries out a [decision](Self::decide). `time` gives the frame's arrival, if that matters.
    pub(super) fn carry_out(
        &mut self,
        frame: &[u8],
        (decision, direction): (SteerDecision, Direction),
        simulation: &mut Simulation<'_>,
        time: impl FnOnce() -> u64,
    ) -> Result<()> {
        let fragment = Fragment::parse(frame);
        if decision != SteerDecision::Ignore || fragment.is_some() {
            let time = time();
            // Before the clock moves, so that the worker gives them up before their id can come again.
            self.release_early(time.saturating_sub(REASSEMBLY_TIMEOUT), simulation)?;
            simulation.advance(time)?;
        }
        let now = simulation.now();
        let fate = match decision {
            SteerDecision::Ignore => Fate::Unrelated,
            SteerDecision::Take { .. } => Fate::Steered(direction),
            SteerDecision::Pass { backend, reason } => {
                let len = Packet::parse_start(frame).map_or(0, |packet| packet.payload_start() + packet.declared_len());
                let passes = direction == Direction::Transmit || simulation.admit_unranked(backend, len)?;
                let counts = &mut self.unranked[reason as usize];
                *if passes { &mut counts.passed } else { &mut counts.policed } += 1;
                Fate::Unranked
            }
            SteerDecision::FollowFirstFragment => {
                let fragment = fragment.expect("the router has parsed it");
                let Some(fate) = self.fate_of(&fragment, now) else {
                    return self.hold(
                        EarlyFragment { key: fragment.key(), direction, frame: frame.into(), arrived: now },
                        simulation,
                    );
                };
                fate
            }
        };
        self.follow(fate, frame, simulation)?;
        match fragment.filter(Fragment::is_first) {
            Some(first) => self.note_first(&first, fate, simulation),
            None => Ok(()),
        }
    }

    fn follow(&mut self, fate: Fate, frame: &[u8], simulation: &mut Simulation<'_>) -> Result<()> {
        match fate {
            Fate::Steered(direction) => simulation.arrive(frame, direction)?,
            Fate::Unranked => {}
            Fate::Unrelated => {
                self.unrelated += 1;
                return Ok(());
            }
        }
        self.later_fragments += u64::from(Fragment::parse(frame).is_some_and(|fragment| !fragment.is_first()));
        Ok(())
    }

    /// The fate of a later fragment's first. The datagram is forgotten once all of it has come.
    fn fate_of(&mut self, fragment: &Fragment<'_>, now: u64) -> Option<Fate> {
        let key = fragment.key();
        let half = self.known.iter_mut().find(|half| half.contains_key(&key))?;
        let datagram = half.get_mut(&key).filter(|datagram| now <= datagram.arrived + MEMORY)?;
        let fate = datagram.fate;
        datagram.balance += fragment.balance();
        if datagram.balance == 0 {
            half.remove(&key);
        }
        Some(fate)
    }

    fn note_first(&mut self, first: &Fragment<'_>, fate: Fate, simulation: &mut Simulation<'_>) -> Result<()> {
        let key = first.key();
        let now = simulation.now();
        if self.known[0].len() == REMEMBERED {
            self.known.swap(0, 1);
            self.known[0].clear();
        }
        self.known[1].remove(&key);
        self.known[0].insert(key, KnownDatagram { fate, balance: first.balance(), arrived: now });
        for _ in 0..self.early_counts.remove(&key).unwrap_or(0) {
            let newest = self.early.iter().rposition(|early| early.key == key).expect("it was counted");
            let frame = self.early.remove(newest).expect("it was just found").frame;
            Fragment::parse(&frame).and_then(|fragment| self.fate_of(&fragment, now));
            self.follow(fate, &frame, simulation)?;
        }
        Ok(())
    }

    fn hold(&mut self, fragment: EarlyFragment, simulation: &mut Simulation<'_>) -> Result<()> {
        *self.early_counts.entry(fragment.key).or_default() += 1;
        self.early.push_back(fragment);
        self.release_early(0, simulation)
    }

    /// Gives the worker the oldest fragments whose first has not come: those from `before` a time, and any too many.
    pub(super) fn release_early(&mut self, before: u64, simulation: &mut Simulation<'_>) -> Result<()> {
        while let is_full = self.early.len() > REASSEMBLY_FRAMES as usize
            && let Some(EarlyFragment { key, direction, frame, .. }) =
                self.early.pop_front_if(|it| is_full || it.arrived < before)
        {
            let count = self.early_counts.get_mut(&key).expect("it was counted");
            *count -= 1;
            if *count == 0 {
                self.early_counts.remove(&key);
            }
            self.follow(Fate::Steered(direction), &frame, simulation)?;
        }
        Ok(())
    }
}
