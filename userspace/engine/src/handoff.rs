//! How workers pass messages to the one that owns their engine.

#[cfg(feature = "loom")]
use self::model::{ArrayQueue, AtomicBool, AtomicU32, AtomicU64, fence};
use crate::class::{MAX_BACKENDS, members};
use crate::frame::Chain;
#[cfg(not(feature = "loom"))]
use crossbeam_queue::ArrayQueue;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(feature = "loom"))]
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

/// Batches that one priority's queue holds. When it is full, a sender lets its next batch grow.
const BATCHES: usize = 256;

/// A route is a backend and a direction.
pub(crate) const ROUTES: usize = 2 * MAX_BACKENDS;

/// Messages of one route and priority from one worker.
struct Parcel {
    sender: usize,
    route: usize,
    chain: Chain,
}

/// What other workers have for one worker, on a cache line of its own.
#[repr(align(128))]
struct Inbox {
    queues: Vec<ArrayQueue<Parcel>>,
    /// The priorities that may have a batch waiting.
    indicator: AtomicU64,
    asleep: AtomicBool,
    /// By route, the frames that this worker has sent and their owner has not collected.
    uncollected: [AtomicU32; ROUTES],
}

pub(crate) struct Exchange(Vec<Inbox>);

impl Exchange {
    pub(crate) fn new(workers: usize, priorities: usize) -> Self {
        let inbox = |_| Inbox {
            queues: (0..priorities).map(|_| ArrayQueue::new(BATCHES)).collect(),
            indicator: AtomicU64::new(0),
            asleep: AtomicBool::new(false),
            uncollected: std::array::from_fn(|_| AtomicU32::new(0)),
        };
        Self((0..workers).map(inbox).collect())
    }

    /// Hands `chain` over and empties it, unless the queue is full. Says whether the owner must be woken.
    pub(crate) fn send(&self, sender: usize, owner: usize, route: usize, priority: usize, chain: &mut Chain) -> bool {
        let inbox = &self.0[owner];
        let uncollected = &self.0[sender].uncollected[route];
        let len = chain.len();
        uncollected.fetch_add(len, Relaxed);
        if let Err(parcel) = inbox.queues[priority].push(Parcel { sender, route, chain: std::mem::take(chain) }) {
            uncollected.fetch_sub(len, Relaxed);
            *chain = parcel.chain;
            return false;
        }
        inbox.indicator.fetch_or(1 << priority, Release);
        // With the one in `sleep`: either the owner sees the indicator, or we see that it sleeps.
        fence(SeqCst);
        inbox.asleep.load(Relaxed) && inbox.asleep.swap(false, Relaxed)
    }

    /// Visits waiting batches, most urgent first, until about `most` messages have been visited. Says how many were.
    #[inline]
    pub(crate) fn collect(&self, owner: usize, most: u32, mut visit: impl FnMut(Chain)) -> u32 {
        let inbox = &self.0[owner];
        let mut collected = 0;
        if inbox.indicator.load(Relaxed) == 0 {
            return 0;
        }
        for priority in members(inbox.indicator.swap(0, Acquire)) {
            while collected < most
                && let Some(Parcel { sender, route, chain }) = inbox.queues[priority].pop()
            {
                let len = chain.len();
                visit(chain);
                self.0[sender].uncollected[route].fetch_sub(len, Release);
                collected += len;
            }
            if collected >= most {
                inbox.indicator.fetch_or(1 << priority, Relaxed);
            }
        }
        collected
    }

    /// Finds a batch whose sender stalled between queueing it and raising the indicator.
    pub(crate) fn refresh(&self, owner: usize) {
        let inbox = &self.0[owner];
        inbox.indicator.fetch_or(crate::class::set_of(inbox.queues.iter().map(|queue| !queue.is_empty())), Relaxed);
    }

    #[inline]
    pub(crate) fn uncollected(&self, sender: usize, route: usize) -> u32 {
        self.0[sender].uncollected[route].load(Acquire)
    }

    /// Asks to be woken by the next sender. False if something waits already.
    pub(crate) fn sleep(&self, owner: usize) -> bool {
        self.0[owner].asleep.store(true, Relaxed);
        fence(SeqCst);
        self.0[owner].indicator.load(Relaxed) == 0
    }

    pub(crate) fn woke(&self, owner: usize) {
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
    use crate::frame::{Frame, Links, Message};
    use loom::sync::Arc;
    use loom::thread;

    fn model(check: impl Fn() + Send + Sync + 'static) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(check);
    }

    fn collect(exchange: &Exchange, links: &Links, most: u32, seen: &mut Vec<u32>) {
        exchange
            .collect(0, most, |mut chain| seen.extend(std::iter::from_fn(|| Some(chain.pop(links.view())?.0.lend()))));
    }

    #[test]
    fn an_owner_never_sleeps_on_a_message_without_being_woken() {
        model(|| {
            let exchange = Arc::new(Exchange::new(3, 2));
            let links = Links::new(3);
            let senders = [1, 2].map(|sender| {
                let exchange = exchange.clone();
                thread::spawn(move || {
                    exchange.send(sender, 0, 0, sender - 1, &mut Chain::of(Frame::owned(sender as u32)))
                })
            });
            let mut seen = Vec::new();
            collect(&exchange, &links, 1, &mut seen);
            let slept = exchange.sleep(0);
            let woken = senders.map(|sender| sender.join().unwrap()).contains(&true);
            assert!(seen.len() == 2 || !slept || woken);
            collect(&exchange, &links, 8, &mut seen);
            seen.sort_unstable();
            assert_eq!(seen, [1, 2]);
            assert_eq!((exchange.uncollected(1, 0), exchange.uncollected(2, 0)), (0, 0));
        });
    }

    #[test]
    fn a_full_queue_loses_nothing_and_keeps_order() {
        model(|| {
            let exchange = Arc::new(Exchange::new(2, 1));
            let links = Links::new(4);
            let sender = thread::spawn({
                let exchange = exchange.clone();
                let links = links.clone();
                move || {
                    let mut chain = Chain::default();
                    for index in 0..4 {
                        let message = Message { frame: Frame::owned(index), start: 0, len: 0 };
                        chain.push(links.view().label(message, Class::default(), 0), links.view());
                        exchange.send(1, 0, 0, 0, &mut chain);
                        assert!(exchange.uncollected(1, 0) <= index + 1);
                    }
                    chain
                }
            });
            let mut seen = Vec::new();
            collect(&exchange, &links, 1, &mut seen);
            exchange.refresh(0);
            collect(&exchange, &links, 8, &mut seen);
            let mut rest = sender.join().unwrap();
            collect(&exchange, &links, 8, &mut seen);
            exchange.send(1, 0, 0, 0, &mut rest);
            collect(&exchange, &links, 8, &mut seen);
            assert_eq!((seen, exchange.uncollected(1, 0)), (vec![0, 1, 2, 3], 0));
        });
    }
}
