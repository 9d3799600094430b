//! What the senders, the receivers and floodway have counted, in both directions together.

use floodway_testbed::StatsSnapshot;

/// floodway's counts.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Account {
    pub ranked: u64,
    pub delivered: u64,
    pub queued: u64,
    /// For every reason, shedding included.
    pub dropped: u64,
    pub shed: u64,
    /// For every reason, size included.
    pub passed: u64,
    pub oversize: u64,
    pub kernel_dropped: u64,
}

impl Account {
    pub fn new(stats: &StatsSnapshot) -> Self {
        let passed = stats.0["passed"].as_object().into_iter().flatten();
        Self {
            ranked: stats.sum(|flow| flow.offered),
            delivered: stats.sum(|flow| flow.delivered),
            queued: stats.sum(|flow| flow.queued),
            dropped: stats.sum(|flow| flow.dropped),
            shed: stats.dropped("urgent", "shed") + stats.dropped("bulk", "shed"),
            passed: passed.filter_map(|(_, count)| count.as_u64()).sum(),
            oversize: stats.passed("oversize"),
            kernel_dropped: stats.kernel_dropped(),
        }
    }

    /// With the counts of a floodway that ran before.
    pub fn plus(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_add)
    }

    /// `queued` is a level and not a count, so it stays as it is.
    fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            ranked: combine(self.ranked, other.ranked),
            delivered: combine(self.delivered, other.delivered),
            queued: self.queued,
            dropped: combine(self.dropped, other.dropped),
            shed: combine(self.shed, other.shed),
            passed: combine(self.passed, other.passed),
            oversize: combine(self.oversize, other.oversize),
            kernel_dropped: combine(self.kernel_dropped, other.kernel_dropped),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    pub sent: u64,
    pub received: u64,
    pub account: Account,
}

impl Tally {
    pub fn since(self, before: Self) -> Self {
        Self {
            sent: self.sent - before.sent,
            received: self.received - before.received,
            account: self.account.combine(before.account, u64::saturating_sub),
        }
    }

    /// The messages that reached XDP.
    pub fn seen(&self) -> u64 {
        self.account.ranked + self.account.passed + self.account.kernel_dropped
    }

    /// The messages that the receivers should have, if floodway is right.
    pub fn forwarded(&self) -> u64 {
        self.account.delivered + self.account.passed
    }

    /// Whether floodway saw all that was sent, and the receivers have all that it forwarded.
    pub fn agrees(&self) -> bool {
        self.seen() == self.sent && self.account.queued == 0 && self.forwarded() == self.received
    }

    /// Whether every message was ranked, and arrived.
    pub fn is_all_ranked(&self) -> bool {
        self.account.ranked == self.sent && self.received == self.sent
    }

    pub fn summary(&self) -> String {
        format!("{} of {} arrived, {} ranked", self.received, self.sent, self.account.ranked)
    }
}
