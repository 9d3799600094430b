//! How workers pass messages to the one that owns their engine.

#[cfg(feature = "loom")]
use self::model::{ArrayQueue, AtomicBool, AtomicU32, AtomicU64, fence};
use crate::limits::MAX_BACKENDS;
use crate::pool::Chain;
use crate::set::PrioritySet;
#[cfg(not(feature = "loom"))]
use crossbeam_queue::ArrayQueue;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(feature = "loom"))]
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

/// Batches that one priority's queue holds. When it is full, a sender lets its next batch grow.
const QUEUE_CAPACITY: usize = 256;

/// A channel is a backend and a direction.
pub(super) const CHANNELS: usize = 2 * MAX_BACKENDS;

/// Messages of one channel and priority from one worker.
struct HandOffBatch {
    sender: usize,
    channel: usize,
    waiting: CountedChain,
}

/// Messages, and how many frames they have.
#[derive(Default)]
pub(super) struct CountedChain {
    pub chain: Chain,
    pub frames: u32,
}

/// What other workers have for one worker, on a cache line of its own.
#[repr(align(128))]
struct Inbox {
    queues: Vec<ArrayQueue<HandOffBatch>>,
    /// The priorities that may have a batch waiting.
    indicator: AtomicU64,
    asleep: AtomicBool,
    /// By channel, the frames that this worker has sent and their owner has not collected.
    uncollected: [AtomicU32; CHANNELS],
}

/// Every worker's inbox, by its index.
pub(super) struct Inboxes(Vec<Inbox>);

impl Inboxes {
    pub(super) fn new(workers: usize, priorities: usize) -> Self {
        let inbox = |_| Inbox {
            queues: (0..priorities).map(|_| ArrayQueue::new(QUEUE_CAPACITY)).collect(),
            indicator: AtomicU64::new(0),
            asleep: AtomicBool::new(false),
            uncollected: std::array::from_fn(|_| AtomicU32::new(0)),
        };
        Self((0..workers).map(inbox).collect())
    }

    /// Hands `chain` over and empties it, unless the queue is full. Says whether the owner must be woken.
    pub(super) fn send(
        &self,
        sender: usize,
        owner: usize,
        channel: usize,
        priority: usize,
        chain: &mut CountedChain,
    ) -> bool {
        let inbox = &self.0[owner];
        let uncollected = &self.0[sender].uncollected[channel];
        let len = chain.frames;
        uncollected.fetch_add(len, Relaxed);
        let batch = HandOffBatch { sender, channel, waiting: std::mem::take(chain) };
        if let Err(batch) = inbox.queues[priority].push(batch) {
            uncollected.fetch_sub(len, Relaxed);
            *chain = batch.waiting;
            return false;
        }
        inbox.indicator.fetch_or(1 << priority, Release);
        // With the one in `sleep`: either the owner sees the indicator, or we see that it sleeps.
        fence(SeqCst);
        inbox.asleep.load(Relaxed) && inbox.asleep.swap(false, Relaxed)
    }

    /// Visits waiting batches, most urgent first, until about `most` messages have been visited. Says how many were.
    #[inline]
    pub(super) fn collect(&self, owner: usize, most: u32, mut visit: impl FnMut(Chain)) -> u32 {
        let inbox = &self.0[owner];
        let mut collected = 0;
        if inbox.indicator.load(Relaxed) == 0 {
            return 0;
        }
        for priority in PrioritySet::from_bits(inbox.indicator.swap(0, Acquire)).iter() {
            while collected < most
                && let Some(HandOffBatch { sender, channel, waiting }) = inbox.queues[priority].pop()
            {
                collected += waiting.chain.len();
                visit(waiting.chain);
                self.0[sender].uncollected[channel].fetch_sub(waiting.frames, Release);
            }
            if collected >= most {
                inbox.indicator.fetch_or(1 << priority, Relaxed);
            }
        }
        collected
    }

    /// Finds a batch whose sender stalled between queueing it and raising the indicator.
    pub(super) fn refresh(&self, owner: usize) {
        let inbox = &self.0[owner];
        let waiting = PrioritySet::from_flags(inbox.queues.iter().map(|queue| !queue.is_empty()));
        inbox.indicator.fetch_or(waiting.bits(), Relaxed);
    }

    #[inline]
    pub(super) fn uncollected(&self, sender: usize, channel: usize) -> u32 {
        self.0[sender].uncollected[channel].load(Acquire)
    }

    /// Asks to be woken by the next sender. False if something waits already.
    pub(super) fn sleep(&self, owner: usize) -> bool {
        self.0[owner].asleep.store(true, Relaxed);
        fence(SeqCst);
        self.0[owner].indicator.load(Relaxed) == 0
    }

    pub(super) fn woke(&self, owner: usize) {
        self.0[owner].asleep.store(false, Relaxed);
    }
}

/// loom cannot see into `crossbeam-queue`, so a locked queue stands in for it, and loom checks all that we add to it.
#[cfg(feature = "loom")]
mod model {
    pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
    use std::collections::VecDeque;

    pub struct ArrayQueue<T>(loom::sync::Mutex<VecDeque<T>>);

    impl<T> ArrayQueue<T> {
        pub fn new(_: usize) -> Self {
            Self(loom::sync::Mutex::new(VecDeque::new()))
        }

        /// Holds two, so that models reach a full queue.
        pub fn push(&self, value: T) -> Result<(), T> {
            let mut queue = self.0.lock().unwrap();
            if queue.len() == 2 {
                return Err(value);
            }
            queue.push_back(value);
            Ok(())
        }

        pub fn pop(&self) -> Option<T> {
            self.0.lock().unwrap().pop_front()
        }

        pub fn is_empty(&self) -> bool {
            self.0.lock().unwrap().is_empty()
        }
    }
}

#[cfg(all(test, feature = "loom"))]
mod tests {
    use super::*;
    use crate::class::Class;
    use crate::pool::{Frame, FrameMetaTable, Message};
    use loom::sync::Arc;
    use loom::thread;

    fn model(check: impl Fn() + Send + Sync + 'static) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(check);
    }

    fn collect(inboxes: &Inboxes, metadata: &FrameMetaTable, most: u32, seen: &mut Vec<u32>) {
        inboxes.collect(0, most, |mut chain| {
            seen.extend(std::iter::from_fn(|| Some(chain.pop(metadata.view())?.0.lend())))
        });
    }

    #[test]
    fn an_owner_never_sleeps_on_a_message_without_being_woken() {
        model(|| {
            let inboxes = Arc::new(Inboxes::new(3, 2));
            let metadata = FrameMetaTable::new(3);
            let senders = [1, 2].map(|sender| {
                let inboxes = inboxes.clone();
                thread::spawn(move || {
                    let chain = Chain::of(Frame::owned(sender as u32));
                    inboxes.send(sender, 0, 0, sender - 1, &mut CountedChain { chain, frames: 1 })
                })
            });
            let mut seen = Vec::new();
            collect(&inboxes, &metadata, 1, &mut seen);
            let slept = inboxes.sleep(0);
            let woken = senders.map(|sender| sender.join().unwrap()).contains(&true);
            assert!(seen.len() == 2 || !slept || woken);
            collect(&inboxes, &metadata, 8, &mut seen);
            seen.sort_unstable();
            assert_eq!(seen, [1, 2]);
            assert_eq!((inboxes.uncollected(1, 0), inboxes.uncollected(2, 0)), (0, 0));
        });
    }

    #[test]
    fn a_full_queue_loses_nothing_and_keeps_order() {
        model(|| {
            let inboxes = Arc::new(Inboxes::new(2, 1));
            let metadata = FrameMetaTable::new(4);
            let sender = thread::spawn({
                let inboxes = inboxes.clone();
                let metadata = metadata.clone();
                move || {
                    let mut chain = CountedChain::default();
                    for index in 0..4 {
                        let message = Message { frame: Frame::owned(index), start: 0, len: 0 };
                        chain.chain.push(metadata.view().label(message, Class::default(), 0), metadata.view());
                        chain.frames += 1;
                        inboxes.send(1, 0, 0, 0, &mut chain);
                        assert!(inboxes.uncollected(1, 0) <= index + 1);
                    }
                    chain
                }
            });
            let mut seen = Vec::new();
            collect(&inboxes, &metadata, 1, &mut seen);
            inboxes.refresh(0);
            collect(&inboxes, &metadata, 8, &mut seen);
            let mut rest = sender.join().unwrap();
            collect(&inboxes, &metadata, 8, &mut seen);
            inboxes.send(1, 0, 0, 0, &mut rest);
            collect(&inboxes, &metadata, 8, &mut seen);
            assert_eq!((seen, inboxes.uncollected(1, 0)), (vec![0, 1, 2, 3], 0));
        });
    }
}
