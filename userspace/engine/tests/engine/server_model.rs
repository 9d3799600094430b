//! A server with a queue, workers and bad habits, on a simulated clock.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// Requests a second.
    pub capacity: f64,
    pub workers: usize,
    /// The requests that can wait. More are dropped.
    pub buffer: usize,
    /// How much the time for a request varies, from 0 (not at all) to 1 (exponentially).
    pub variation: f64,
    /// Seconds on the network, both ways.
    pub round_trip: f64,
    /// The part of the requests that take a thousand times as long, and whether they keep a worker meanwhile.
    pub slow: (f64, bool),
    /// It stops for the second time in every period of the first, in seconds.
    pub pauses: Option<(f64, f64)>,
    /// With so many waiting, each request takes twice as long.
    pub thrashes_at: f64,
    /// What a request that it ignores costs, as a part of a usual one.
    pub junk_cost: f64,
    /// It reads only this often, in seconds.
    pub batches: Option<f64>,
    /// It has a priority queue of its own.
    pub prefers_urgent: bool,
}

impl Habits {
    pub fn plain(capacity: f64) -> Self {
        Self {
            capacity,
            workers: 1,
            buffer: 20_000,
            variation: 0.3,
            round_trip: 0.0002,
            slow: (0.0, false),
            pauses: None,
            thrashes_at: f64::INFINITY,
            junk_cost: 1.0,
            batches: None,
            prefers_urgent: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    pub id: u32,
    pub terminal: u16,
    pub priority: u8,
    pub is_junk: bool,
    /// When its terminal sent it, in nanoseconds.
    pub sent_at: u64,
}

pub struct Server {
    pub habits: Habits,
    pub stalled_until: u64,
    random: fastrand::Rng,
    /// With the time when each came.
    queue: VecDeque<(u64, Request)>,
    /// When each worker is free.
    workers: BinaryHeap<Reverse<u64>>,
    replies: BinaryHeap<Reverse<(u64, Request)>>,
}

pub fn nanos(seconds: f64) -> u64 {
    (seconds * 1e9) as u64
}

impl Server {
    pub fn new(habits: Habits, seed: u64) -> Self {
        Self {
            habits,
            stalled_until: 0,
            random: fastrand::Rng::with_seed(seed),
            queue: VecDeque::new(),
            workers: vec![Reverse(0); habits.workers].into(),
            replies: BinaryHeap::new(),
        }
    }

    /// Says whether it had room.
    pub fn receive(&mut self, request: Request, now: u64) -> bool {
        self.work(now);
        if self.habits.prefers_urgent && request.priority == 0 {
            self.queue.push_front((now, request));
        } else {
            self.queue.push_back((now, request));
        }
        self.work(now);
        self.queue.len() <= self.habits.buffer || self.queue.pop_back().is_none()
    }

    /// The first time, from `time` on, at which it would start on a request that `came` then.
    fn awake(&self, time: u64, came: u64) -> u64 {
        let read = self.habits.batches.map_or(came, |period| came.next_multiple_of(nanos(period)));
        let time = time.max(read).max(self.stalled_until);
        self.habits.pauses.map_or(time, |(period, pause)| time.max(time - time % nanos(period) + nanos(pause)))
    }

    fn work(&mut self, now: u64) {
        let Habits { capacity, workers, variation, slow: (slow_part, keeps_worker), .. } = self.habits;
        while let Some(&(came, request)) = self.queue.front()
            && let start = self.awake(self.workers.peek().unwrap().0, came)
            && start <= now
        {
            self.queue.pop_front();
            let usual = workers as f64 / capacity / if keeps_worker { 1.0 + 999.0 * slow_part } else { 1.0 };
            let mut time = usual * (1.0 - variation - variation * (1.0 - self.random.f64()).ln());
            time *= 1.0 + self.queue.len() as f64 / self.habits.thrashes_at;
            time *= if request.is_junk { self.habits.junk_cost } else { 1.0 };
            let extra = if self.random.f64() < slow_part { 999.0 * usual } else { 0.0 };
            *self.workers.peek_mut().unwrap() = Reverse(start + nanos(time + if keeps_worker { extra } else { 0.0 }));
            if !request.is_junk {
                self.replies.push(Reverse((start + nanos(time + extra + self.habits.round_trip), request)));
            }
        }
    }

    /// A request whose reply has arrived by `now`.
    pub fn answered(&mut self, now: u64) -> Option<Request> {
        self.work(now);
        self.replies.peek().filter(|reply| reply.0.0 <= now)?;
        self.replies.pop().map(|reply| reply.0.1)
    }
}
