//! Lanes on disk. A priority has one list of batches, which returns in order. So when its first message is for a
//! stalled lane and others wait behind, that lane's messages are moved to the end of the list.

use super::{Backlog, Spooled};
use crate::batch::Record;
use crate::class::{BUCKETS, Class, members};
use crate::gate::{LANES, LaneSet, MAIN_LANE};
use crate::packet::Packet;
use std::net::SocketAddr;

/// Where the main lane's swept messages are going.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Destinations {
    One(SocketAddr),
    /// Or not known, as after a restart.
    #[default]
    Several,
}

impl Destinations {
    fn of(frame: &[u8]) -> Self {
        Packet::parse(frame).map_or(Self::Several, |packet| Self::One(packet.envelope().to))
    }
}

impl Backlog {
    fn has_lane(&self, lane: usize) -> bool {
        self.last_of_lane[lane] >= self.first_id()
    }

    /// Notes that the open batch has a message of a lane's bucket.
    pub(super) fn note_swept(&mut self, lane: usize, bucket: usize, frame: &[u8]) {
        if lane == MAIN_LANE && !self.has_lane(lane) {
            self.destinations = Destinations::of(frame);
        } else if lane == MAIN_LANE && self.destinations != Destinations::of(frame) {
            self.destinations = Destinations::Several;
        }
        self.last_batch[lane * BUCKETS + bucket] = self.next_id;
        self.last_of_lane[lane] = self.next_id;
    }

    /// Whether a moved message's copy has yet to reach the disk. Its original must stay until then.
    pub(super) fn awaits_copy(&self) -> bool {
        let is_open = self.moved_into == self.next_id && self.open.is_some();
        let at = self.list.binary_search_by_key(&self.moved_into, |batch| batch.summary.id);
        is_open || at.is_ok_and(|at| !self.list[at].synced)
    }

    /// Whether the mark has to stay behind, as the disk refuses such a copy. Delivery then goes on without it.
    pub(super) fn is_mark_held(&self) -> bool {
        self.retry.is_some() && self.awaits_copy()
    }
}

impl Spooled {
    /// The lanes, other than the main one, that have swept messages.
    pub(crate) fn lanes(&self) -> LaneSet {
        let has = |lane: &usize| members(self.backlog).any(|priority| self.backlogs[priority].has_lane(*lane));
        if self.backlog == 0 { LaneSet::default() } else { (MAIN_LANE + 1..LANES).filter(has).collect() }
    }

    /// The lanes whose messages are on their way to the end of a priority's list.
    pub(crate) fn moving(&self, priority: usize) -> LaneSet {
        let backlog = &self.backlogs[priority];
        let (lanes, last) = backlog.moving;
        if backlog.first_id() <= last { lanes } else { LaneSet::default() }
    }

    /// If all of the main lane's swept messages go where `frame` does, they become `lane`'s. Says whether they did.
    pub(crate) fn divert_all(&mut self, priority: usize, frame: &[u8], lane: usize) -> bool {
        let backlog = &mut self.backlogs[priority];
        let is_one = backlog.destinations != Destinations::Several && backlog.destinations == Destinations::of(frame);
        if !backlog.has_lane(MAIN_LANE) || !is_one {
            return false;
        }
        let (main, diverted) = backlog.last_batch.split_at_mut(lane * BUCKETS);
        for (main, diverted) in main[..BUCKETS].iter_mut().zip(diverted) {
            *diverted = std::mem::take(main).max(*diverted);
        }
        let last = std::mem::take(&mut backlog.last_of_lane[MAIN_LANE]);
        backlog.last_of_lane[lane] = last.max(backlog.last_of_lane[lane]);
        true
    }

    /// Whether a returned message of `lane` should go to the end of the list. Once one does, all that are in the list
    /// follow it, so that they keep their order.
    pub(crate) fn should_move(&mut self, priority: usize, lane: usize, stalled: LaneSet) -> bool {
        let mut moving = self.moving(priority);
        let backlog = &self.backlogs[priority];
        let holds_up_others = || (0..LANES).any(|other| !stalled.contains(other) && backlog.has_lane(other));
        if !moving.contains(lane) && stalled.contains(lane) && holds_up_others() && self.takes(priority) {
            if moving.is_empty() {
                self.seal(priority);
                self.backlogs[priority].moving.1 = self.backlogs[priority].next_id - 1;
            }
            moving.insert(lane);
        }
        // A spool that takes nothing would hold these lanes for good.
        if self.backlogs[priority].refusing {
            moving = LaneSet::default();
        }
        self.backlogs[priority].moving.0 = moving;
        moving.contains(lane) && self.takes(priority)
    }

    /// Appends a returned message again, under the key of its queue.
    pub(crate) fn move_to_end(&mut self, key: Class, record: Record<'_>) {
        let backlog = &mut self.backlogs[key.priority()];
        backlog.moved_into = backlog.next_id;
        self.append(key, record);
    }
}
