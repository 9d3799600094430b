//! Which destination or socket has which of an engine's lanes.

use floodway_engine::{GateVerdict, LANES, LaneSet, MAIN_LANE, Origin};

/// Shared by all that find no other lane. They hold each other up.
const OVERFLOW: usize = LANES - 1;
/// Nanoseconds for which an empty lane is kept after its last message was held.
const LINGER: u64 = 50_000_000;

/// Why a lane is wanted. A lesser claim leaves lanes free for the greater ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LaneClaim {
    /// For a destination that has never taken a message. Anyone can make up any number of those.
    Unknown,
    /// For a socket that is reading, and full for the moment.
    Busy,
    /// For a destination or socket that has stopped taking messages.
    Stalled,
}

impl LaneClaim {
    fn lanes_left_free(self) -> usize {
        match self {
            Self::Unknown => 8,
            Self::Busy => 4,
            Self::Stalled => 0,
        }
    }
}

pub(super) struct LaneTable<K> {
    /// By lane, its owner and when it last held a message.
    owners: [Option<(K, u64)>; LANES],
    owned: LaneSet,
}

impl<K: Copy + PartialEq> LaneTable<K> {
    pub(super) fn new() -> Self {
        Self { owners: [None; LANES], owned: LaneSet::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.owned.is_empty()
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = (usize, K)> + use<K> {
        let owners = self.owners;
        self.owned.iter().filter_map(move |lane| Some((lane, owners[lane]?.0)))
    }

    pub(super) fn of(&self, key: K) -> Option<usize> {
        self.owned.iter().find(|&lane| self.owners[lane].is_some_and(|(owner, _)| owner == key))
    }

    /// Frees the lanes that the engine no longer uses.
    pub(super) fn release(&mut self, in_use: LaneSet, now: u64) {
        for lane in self.owned.iter().filter(|&lane| !in_use.contains(lane)) {
            if self.owners[lane].take_if(|(_, held)| now > *held + LINGER).is_some() {
                self.owned.remove(lane);
            }
        }
    }

    /// Diverts a message that could leave, if earlier ones of `key` are in a lane that it has not come from.
    pub(super) fn keep_order(&self, key: K, origin: Origin) -> Option<GateVerdict> {
        let lane = self.of(key)?;
        let must_follow = match origin {
            Origin::Lane(from) => from == MAIN_LANE,
            Origin::Spool { moving } => moving.contains(lane),
        };
        must_follow.then_some(GateVerdict::Divert { lane, whole_destination: false })
    }

    /// The verdict on a message that `key` cannot take now.
    pub(super) fn hold(&mut self, key: K, claim: LaneClaim, origin: Origin, now: u64) -> GateVerdict {
        let mut free = (MAIN_LANE + 1..OVERFLOW).filter(|&lane| !self.owned.contains(lane));
        let lane = match self.of(key).filter(|&lane| lane != OVERFLOW).or_else(|| free.nth(claim.lanes_left_free())) {
            Some(lane) => lane,
            None if claim == LaneClaim::Busy => return GateVerdict::Wait,
            None => OVERFLOW,
        };
        if lane != OVERFLOW && self.of(key) == Some(OVERFLOW) {
            self.owners[OVERFLOW] = None;
            self.owned.remove(OVERFLOW);
        }
        self.owners[lane] = Some((key, now));
        self.owned.insert(lane);
        if origin == Origin::Lane(lane) {
            GateVerdict::Wait
        } else {
            GateVerdict::Divert { lane, whole_destination: false }
        }
    }

    /// The same, where `key` stands for an address and port. Its sources take turns at being looked at.
    pub(super) fn hold_destination(&mut self, key: K, claim: LaneClaim, origin: Origin, now: u64) -> GateVerdict {
        match self.hold(key, claim, origin, now) {
            GateVerdict::Divert { lane, .. } => GateVerdict::Divert { lane, whole_destination: true },
            _ => GateVerdict::Skip,
        }
    }
}
