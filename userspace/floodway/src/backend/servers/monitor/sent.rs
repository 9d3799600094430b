//! What was written to a connection, for as long as the server may not have read it.
//!
//! TCP acknowledges what has reached the server's kernel. Nothing says what the server has read, but one that closes
//! with anything unread resets the connection.

use crate::backend::servers::egress::FrameCopy;
use crate::transport::MessageInfo;
use floodway_engine::MessageBuffer;
use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

/// After a reset, what was acknowledged in the last stretch of this length may be unread, and so may two windows.
const UNREAD_TIME: Duration = Duration::from_secs(5);
/// After a close, all was read, but the last of it may not have been dealt with.
const UNHANDLED_TIME: Duration = Duration::from_secs(1);
/// The most bytes of frames that are kept.
const MAX_KEPT: usize = 16 << 20;

struct SentBatch {
    /// Its end's position in the stream.
    end: u64,
    messages: MessageBuffer<MessageInfo>,
}

#[derive(Default)]
pub(super) struct SentMessages {
    /// Both oldest first.
    unacknowledged: VecDeque<SentBatch>,
    acknowledged: VecDeque<(SentBatch, Instant)>,
    kept_bytes: usize,
    largest_window: u64,
}

impl SentMessages {
    pub(super) fn push(&mut self, messages: MessageBuffer<MessageInfo>, end: u64) {
        self.unacknowledged.push_back(SentBatch { end, messages });
    }

    /// Forgets what is not acknowledged, which the worker sends another way. Says how many messages that is.
    pub(super) fn give_up_unacknowledged(&mut self) -> usize {
        self.unacknowledged.drain(..).map(|batch| batch.messages.len()).sum()
    }

    /// Takes how far the server has acknowledged, and its window. `delivered` gets each message's id, once.
    pub(super) fn acknowledge(&mut self, position: u64, window: u64, now: Instant, mut delivered: impl FnMut(u32)) {
        self.largest_window = self.largest_window.max(window);
        while let Some(batch) = self.unacknowledged.pop_front_if(|batch| batch.end <= position) {
            batch.messages.iter().for_each(|(info, _)| delivered(info.id));
            self.kept_bytes += batch.messages.size();
            self.acknowledged.push_back((batch, now));
            while let Some((oldest, _)) = self.acknowledged.pop_front_if(|(oldest, time)| {
                let is_read = now - *time > UNREAD_TIME && position - oldest.end >= 2 * self.largest_window;
                is_read || self.kept_bytes > MAX_KEPT
            }) {
                self.kept_bytes -= oldest.messages.size();
            }
        }
    }

    /// Copies of the acknowledged frames that are to be sent again, for a connection that has ended.
    pub(super) fn in_doubt(&self, was_closed: bool, now: Instant) -> Vec<FrameCopy> {
        let batches = self.acknowledged.iter().filter(|(_, time)| !was_closed || now - *time <= UNHANDLED_TIME);
        batches
            .flat_map(|(batch, _)| batch.messages.iter())
            .map(|(info, frame)| (info.priority, frame.to_vec()))
            .collect()
    }
}

/// Which frames a backend has sent again. One that makes its server end the connection would otherwise go round for good.
#[derive(Default)]
pub(in crate::backend::servers) struct ResendHistory {
    hasher: RandomState,
    once: HashSet<u64>,
    twice: HashSet<u64>,
}

impl ResendHistory {
    /// It starts afresh with so many.
    const MAX_FRAMES: usize = 1 << 20;

    /// Takes out of one connection's `copies` those that were sent again twice already.
    pub(super) fn limit(&mut self, copies: &mut Vec<FrameCopy>) {
        if self.once.len() > Self::MAX_FRAMES {
            *self = Self::default();
        }
        copies.retain(|(_, frame)| !self.twice.contains(&self.hasher.hash_one(frame)));
        let hashes = HashSet::from_iter(copies.iter().map(|(_, frame)| self.hasher.hash_one(frame)));
        self.twice.extend(&hashes & &self.once);
        self.once.extend(hashes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a message of `len` bytes each `gap`, which is acknowledged at once. Gives the last one's time.
    fn send(sent: &mut SentMessages, count: u32, len: usize, gap: Duration, window: u64) -> Instant {
        let mut now = Instant::now();
        for id in 0..count {
            now += gap;
            let mut messages = MessageBuffer::default();
            messages.push(MessageInfo { id, priority: 0, arrived: 0 }, |bytes| bytes.resize(len, 0));
            let end = u64::from(id + 1) * len as u64;
            sent.push(messages, end);
            sent.acknowledge(end - 1, window, now, |_| panic!("its last byte is not acknowledged"));
            let mut delivered = Vec::new();
            sent.acknowledge(end, window, now, |id| delivered.push(id));
            assert_eq!(delivered, [id]);
        }
        now
    }

    #[test]
    fn what_is_sent_again_is_what_the_manual_says() {
        let in_doubt = |count, len, gap, window| {
            let mut sent = SentMessages::default();
            let now = send(&mut sent, count, len, Duration::from_millis(gap), window);
            [true, false].map(|was_closed| sent.in_doubt(was_closed, now).len())
        };
        assert_eq!(in_doubt(1000, 100, 60_000, 10_000), [1, 200], "two windows, however old");
        assert_eq!(in_doubt(1000, 100, 10, 10_000), [101, 501], "one second, or five");
        assert_eq!(in_doubt(1000, 1 << 16, 0, 10_000), [256, 256], "16 MiB");
    }
}
