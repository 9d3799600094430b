//! How fast messages may leave.

use super::unranked::UnrankedPace;
use crate::auto_rate::{AutoRate, Outcome, PaceReport, Ticket};
use crate::limits::{BATCH, MAX_MESSAGE};
use crate::pool::{FrameMetaView, Message};
use crate::settings::Rate;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The most of its pace that an engine makes up for after a stall.
const CATCH_UP: u64 = 20_000_000;
/// A learned rate is close to what the server drops at, so it leaves no room for a burst.
const AUTO_CATCH_UP: u64 = 2_000_000;
const SMALLEST_FRAME: i64 = 60;
/// So many unranked messages may come together, however slow the pace.
const LEAST_UNRANKED_BURST: usize = 8;

/// The time at which all that was sent has been paid for. Engines that share a pace share this, and so may XDP.
pub type PaidUntil = Arc<dyn Deref<Target = AtomicU64> + Send + Sync>;

pub(crate) fn new_paid_until() -> PaidUntil {
    Arc::new(Box::<AtomicU64>::default())
}

/// A token bucket. It counts in units: messages, or bytes for a rate in bits.
pub(crate) struct Pace {
    /// Never `Auto`: that sets this from moment to moment.
    rate: Rate,
    auto: Option<Box<AutoRate>>,
    /// Nanoseconds a unit; 0 when unlimited.
    nanos_per_unit: f64,
    paid_until: PaidUntil,
    /// The part of a nanosecond that is not paid yet.
    fraction: f64,
    /// What the last message cost, as the measure of a batch.
    typical_cost: i64,
    /// When the present backlog began. Time without one earns a single batch, not a burst.
    busy_since: Option<u64>,
    /// Like `paid_until`, for the share that unranked traffic always has.
    unranked_paid_until: u64,
}

impl Pace {
    /// One without a limit.
    pub(crate) fn new(paid_until: PaidUntil) -> Self {
        Self {
            rate: Rate::Unlimited,
            auto: None,
            nanos_per_unit: 0.0,
            paid_until,
            fraction: 0.0,
            typical_cost: 1,
            busy_since: None,
            unranked_paid_until: 0,
        }
    }

    pub(crate) fn is_limited(&self) -> bool {
        self.rate != Rate::Unlimited || self.auto.is_some()
    }

    pub(crate) fn set_rate(&mut self, rate: Rate) {
        match (rate, &mut self.auto) {
            (Rate::Auto(range), Some(auto)) => auto.range = range,
            (Rate::Auto(range), None) => self.restart(Rate::Unlimited, Some(Box::new(AutoRate::new(range)))),
            (_, None) if rate == self.rate => {}
            _ => self.restart(rate, None),
        }
        self.follow_auto();
    }

    fn restart(&mut self, rate: Rate, auto: Option<Box<AutoRate>>) {
        // A debt run up at a slow rate would silence a fast one for long.
        self.paid_until.store(0, Relaxed);
        *self = Self { auto, ..Self::new(self.paid_until.clone()) };
        self.use_rate(rate);
    }

    fn use_rate(&mut self, rate: Rate) {
        self.rate = rate;
        (self.nanos_per_unit, self.typical_cost) = match rate {
            Rate::Unlimited | Rate::Auto(_) => (0.0, 1),
            Rate::Messages(rate) => (1e9 / rate, 1),
            Rate::Bits(rate) => (8e9 / rate, SMALLEST_FRAME),
        };
    }

    fn follow_auto(&mut self) {
        if let Some(auto) = &self.auto {
            self.use_rate(auto.rate().map_or(Rate::Unlimited, Rate::Messages));
        }
    }

    /// As [`AutoRate::count_sent`]. A fixed rate samples nothing.
    #[inline]
    pub(crate) fn count_sent(&mut self, count: usize, now: u64) -> Option<usize> {
        self.auto.as_mut().filter(|_| count > 0)?.count_sent(count, now)
    }

    pub(crate) fn sample(&mut self, priority: usize, bucket: usize, arrived: u64, now: u64) -> Ticket {
        self.auto.as_mut().expect("it has asked for the sample").sample(priority, bucket, arrived, now)
    }

    pub(crate) fn count_unranked(&mut self, count: u64) {
        self.auto.iter_mut().for_each(|auto| auto.count_unranked(count));
    }

    pub(crate) fn note_outcome(&mut self, ticket: Ticket, outcome: Outcome) {
        self.auto.iter_mut().for_each(|auto| auto.note_outcome(ticket, outcome));
    }

    /// Call it every few milliseconds.
    pub(crate) fn tick(&mut self, now: u64) {
        self.auto.iter_mut().for_each(|auto| auto.tick(now));
        self.follow_auto();
    }

    pub(crate) fn report(&self) -> Option<PaceReport> {
        self.auto.as_ref().map(|auto| auto.report())
    }

    pub(crate) fn share(&mut self, paid_until: PaidUntil) {
        self.paid_until = paid_until;
    }

    #[inline]
    pub(crate) fn cost(&self, messages: &[Message], metadata: FrameMetaView<'_>) -> i64 {
        match self.rate {
            Rate::Bits(_) => messages.iter().map(|message| i64::from(metadata.size(message).bytes)).sum(),
            _ => messages.len() as i64,
        }
    }

    /// How many messages of up to so many `frames` can be started on `units`, however long they are.
    #[inline]
    pub(crate) fn messages_within(&self, units: i64, frames: usize) -> usize {
        match self.rate {
            Rate::Bits(_) => (units as usize).div_ceil(frames * MAX_MESSAGE),
            _ => units as usize,
        }
    }

    /// One batch, in units.
    #[inline]
    pub(crate) fn batch(&self) -> i64 {
        self.typical_cost * BATCH as i64
    }

    /// What the most urgent priority may borrow, in units.
    #[inline]
    pub(crate) fn loan(&self) -> i64 {
        self.auto.as_ref().and_then(|auto| auto.loan()).map_or(self.batch(), |loan| loan.min(self.batch()))
    }

    pub(crate) fn note_idle(&mut self) {
        self.busy_since = None;
    }

    fn catch_up(&self) -> u64 {
        if self.auto.is_some() { AUTO_CATCH_UP } else { CATCH_UP }
    }

    /// The earliest time that still earns anything.
    fn horizon(&self, now: u64) -> u64 {
        let earned = (self.batch() as f64 * self.nanos_per_unit) as u64;
        now.saturating_sub(self.catch_up()).max(self.busy_since.unwrap_or(now).saturating_sub(earned))
    }

    /// A message may leave while this is above 0.
    #[inline]
    pub(crate) fn budget(&mut self, now: u64) -> i64 {
        let room = self.auto.as_ref().and_then(|auto| auto.room(now)).unwrap_or(i64::MAX / 2);
        if self.rate == Rate::Unlimited {
            return room;
        }
        self.busy_since.get_or_insert(now);
        let paid_until = self.paid_until.load(Relaxed).max(self.horizon(now));
        let credit = now as i64 - paid_until as i64;
        room.min((credit as f64 / self.nanos_per_unit).floor() as i64 + 1)
    }

    /// Pays for `messages` that cost `units` together.
    #[inline]
    pub(crate) fn spend(&mut self, units: i64, messages: usize, now: u64) {
        if self.rate == Rate::Unlimited || messages == 0 {
            return;
        }
        let time = units as f64 * self.nanos_per_unit + self.fraction;
        self.paid_until.fetch_max(self.horizon(now), Relaxed);
        self.paid_until.fetch_add(time as u64, Relaxed);
        self.fraction = time.fract();
        // Or after one long message, the most urgent priority could borrow megabytes.
        self.typical_cost = (units / messages as i64).min(MAX_MESSAGE as i64);
    }

    /// What a message of `len` bytes costs.
    #[inline]
    pub(crate) fn units_of(&self, len: usize) -> i64 {
        if matches!(self.rate, Rate::Bits(_)) { len as i64 } else { 1 }
    }

    /// Pays `units` for any number of messages, of which the last had `len` bytes.
    pub(crate) fn spend_units(&mut self, units: i64, len: usize, now: u64) {
        self.spend(units, 1, now);
        self.typical_cost = self.units_of(len).min(MAX_MESSAGE as i64);
    }

    /// None without a limit.
    pub(crate) fn for_unranked(&self, has_backlog: bool) -> Option<UnrankedPace> {
        let counts_bytes = matches!(self.rate, Rate::Bits(_));
        let learned = self.auto.as_ref().and_then(|auto| auto.unranked_rate());
        let nanos_per_unit = self.nanos_per_unit.max(learned.map_or(0.0, |rate| 1e9 / rate));
        let message = nanos_per_unit * if counts_bytes { MAX_MESSAGE as f64 } else { 1.0 };
        let time_of = |messages: usize| (messages as f64 * message) as u64;
        (nanos_per_unit > 0.0).then(|| UnrankedPace {
            nanos_per_unit,
            counts_bytes,
            reserve: time_of(BATCH / 4).min(self.catch_up() / 4),
            burst: time_of(BATCH).min(CATCH_UP).max(time_of(LEAST_UNRANKED_BURST)),
            has_backlog,
        })
    }

    pub(crate) fn admit_unranked(&mut self, len: usize, has_backlog: bool, now: u64) -> bool {
        let pace = self.for_unranked(has_backlog);
        pace.is_none_or(|pace| pace.admit(len, &self.paid_until, &mut self.unranked_paid_until, now))
    }

    /// When the next message may leave, if it may borrow `borrowed` units.
    pub(crate) fn due(&self, borrowed: i64) -> u64 {
        let by_rate = match self.rate {
            Rate::Unlimited => 0,
            _ => self.paid_until.load(Relaxed).saturating_sub((borrowed as f64 * self.nanos_per_unit) as u64),
        };
        self.auto.as_ref().map_or(by_rate, |auto| by_rate.max(auto.due(borrowed)))
    }
}
