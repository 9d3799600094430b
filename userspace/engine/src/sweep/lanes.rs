//! Lanes on disk. A priority has one list of batches, which returns in order. So when its first message is for a
//! stalled lane and others wait behind, that lane's messages are moved to the end of the list.

use super::SpoolClient;
use super::backlog::Destinations;
use super::batch::Record;
use crate::class::Class;
use crate::limits::BUCKETS;
use crate::queue::{LANES, MAIN_LANE};
use crate::set::LaneSet;

impl SpoolClient {
    /// The lanes, other than the main one, that have swept messages.
    pub(crate) fn lanes(&self) -> LaneSet {
        let has = |lane: &usize| self.swept.iter().any(|priority| self.backlogs[priority].has_lane(*lane));
        if self.swept.is_empty() { LaneSet::EMPTY } else { (MAIN_LANE + 1..LANES).filter(has).collect() }
    }

    /// The lanes whose messages are on their way to the end of a priority's list.
    pub(crate) fn moving(&self, priority: usize) -> LaneSet {
        let backlog = &self.backlogs[priority];
        if backlog.first_id() <= backlog.moving_until { backlog.moving_lanes } else { LaneSet::EMPTY }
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
        if !moving.contains(lane) && stalled.contains(lane) && holds_up_others() && self.has_room(priority) {
            if moving.is_empty() {
                self.seal(priority);
                self.backlogs[priority].moving_until = self.backlogs[priority].next_id - 1;
            }
            moving.insert(lane);
        }
        // A spool that takes nothing would hold these lanes for good.
        if self.backlogs[priority].refusing {
            moving = LaneSet::EMPTY;
        }
        self.backlogs[priority].moving_lanes = moving;
        moving.contains(lane) && self.has_room(priority)
    }

    /// Appends a returned message again, under the key of its queue.
    pub(crate) fn move_to_end(&mut self, key: Class, record: Record<'_>) {
        let backlog = &mut self.backlogs[key.priority()];
        backlog.moved_into = backlog.next_id;
        self.append(key, record);
    }
}
