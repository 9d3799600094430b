//! Drives workers, checks the bytes and the order of all that leaves, and audits frames and accounts.

use crate::fragmenter::Fragmenter;
use crate::ram::{self, Ram, arrive_in};
use floodway_engine::Direction::{self, Receive, Transmit};
use floodway_engine::rules::{Action, Condition, Key, Rule, Table};
use floodway_engine::settings::{
    Backend, EngineFeatures, Priority, Settings, Source, SweepPolicy, TieBreak, any_address,
};
use floodway_engine::{
    Account, BATCH, Engine, Frame, Inhibit, Layout, MAX_MESSAGE, MAX_PARTS, Packet, PerDirection, Pipeline, Rate,
    Reason, Snapshot, floor, join_fragments,
};
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

pub const MS: u64 = 1_000_000;
/// The frames that a worker may keep outside the engines.
pub const RESERVE: u32 = 512;

/// A message. All of its bytes follow from this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Note {
    pub id: u64,
    pub backend: usize,
    pub direction: Direction,
    pub priority: usize,
    /// 0 for an unnamed terminal, else its source's number.
    pub group: u8,
    pub terminal: u16,
    pub len: usize,
}

pub fn request(priority: usize) -> Note {
    Note { id: 0, backend: 0, direction: Receive, priority, group: 0, terminal: 0, len: 60 }
}

pub fn reply(priority: usize) -> Note {
    Note { direction: Transmit, ..request(priority) }
}

impl Note {
    pub fn address(self) -> Ipv4Addr {
        (10 << 24 | u32::from(self.group) << 16 | u32::from(self.terminal)).into()
    }

    pub fn flow(self) -> Self {
        Self { id: 0, len: 0, ..self }
    }

    pub fn bytes(self) -> Vec<u8> {
        let mut ends = [(self.address().octets(), 9), ([192, 0, 2, 1], 1000 + self.backend as u16)];
        ends.rotate_left(self.direction as usize);
        let mut payload = vec![self.id as u8; self.len - 42];
        let mut bytes = Vec::with_capacity(self.len);
        payload[0] = self.priority as u8;
        payload[1..9].copy_from_slice(&self.id.to_le_bytes());
        let ip = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(ends[0].0, ends[1].0, 64);
        ip.udp(ends[0].1, ends[1].1).write(&mut bytes, &payload).unwrap();
        bytes
    }

    /// A long one comes as a jumbo frame, in fragments, or in fragments that are jumbo frames, first or last first.
    pub fn frames(self) -> Vec<Vec<u8>> {
        let bytes = self.bytes();
        let mut frames = match self.id % 3 {
            _ if self.len <= MAX_MESSAGE => return vec![bytes],
            0 if self.len <= 9216 => return vec![bytes],
            1 => Fragmenter::new(&bytes, 0).every(1480),
            _ => Fragmenter::new(&bytes, 0).every(1776),
        };
        if self.id.is_multiple_of(2) {
            frames.reverse();
        }
        frames
    }

    /// Takes all of a message's frames.
    pub fn read(bytes: &[u8]) -> Self {
        let mut bytes = bytes.to_vec();
        join_fragments(&mut bytes, 0);
        let packet = Packet::parse(&bytes).unwrap();
        let payload = packet.payload();
        let direction = if packet.source_port() == 9 { Receive } else { Transmit };
        let IpAddr::V4(address) = packet.terminal(direction) else { panic!("notes are IPv4") };
        let note = Self {
            id: u64::from_le_bytes(*payload[1..].first_chunk().unwrap()),
            backend: usize::from(packet.backend_port(direction) - 1000),
            direction,
            priority: payload[0].into(),
            group: address.octets()[1],
            terminal: address.to_bits() as u16,
            len: bytes.len(),
        };
        assert_eq!(note.bytes(), bytes);
        note
    }
}

pub fn backend(number: u16, priorities: usize, frames: u32, rate: Rate) -> Backend {
    let name = number.to_string();
    let ports = vec![1000 + number];
    let inhibit = Inhibit::complete(&vec![PerDirection::default(); priorities], frames);
    Backend {
        name,
        ports,
        to: any_address(),
        bridged: true,
        rate,
        spread: false,
        frames,
        priorities: vec![Priority::default(); priorities],
        inhibit,
        features: EngineFeatures::default(),
    }
}

pub fn settings(priorities: usize, frames: u32, rate: Rate) -> Settings {
    Settings {
        from: any_address(),
        terminals_rate: Rate::Unlimited,
        backends: vec![backend(0, priorities, frames, rate)],
        sources: Vec::new(),
        tie_break: TieBreak::Weighted,
        hash_key: 7,
        sweep: SweepPolicy::default(),
    }
}

/// Sources for the groups from 1 on.
pub fn sources(weights: &[u32]) -> Vec<Source> {
    let source = |(group, &weight): (u32, &u32)| {
        let from = ipnet::Ipv4Net::new(((10 << 24) + (group << 16)).into(), 16).unwrap();
        Source { name: group.to_string(), from: vec![from.into()], weight }
    };
    (1..).zip(weights).map(source).collect()
}

/// Each priority's receive value, then its transmit value.
pub fn both_directions<T>(priorities: &[PerDirection<T>]) -> impl Iterator<Item = &T> {
    priorities.iter().flat_map(PerDirection::iter)
}

#[track_caller]
pub fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value / expected - 1.0).abs() <= tolerance, "{value} is not within {tolerance} of {expected}");
}

pub struct Rig {
    pub settings: Settings,
    pub layout: Layout,
    pub workers: Vec<Pipeline<Ram>>,
    pub now: u64,
    pub next_id: u64,
    /// The rig's own counts, to hold the accounts to.
    pub offered: u64,
    delivered: u64,
    last_of_flow: HashMap<Note, u64>,
}

impl Rig {
    pub fn new(settings: Settings) -> Self {
        Self::with_workers(settings, 1)
    }

    /// The first worker owns every engine.
    pub fn with_workers(settings: Settings, workers: usize) -> Self {
        let layout = Layout { reserves: vec![RESERVE; workers], hand_off: 2 * RESERVE, ..Layout::single(&settings, 0) };
        Self::with_layout(settings, layout)
    }

    pub fn with_layout(settings: Settings, layout: Layout) -> Self {
        let rule = |priority: usize| {
            let key = Key::Bytes { offset: 0, bytes: vec![priority as u8], mask: vec![0xff] };
            Rule {
                name: priority.to_string(),
                action: Action::Rank(priority),
                conditions: vec![Condition { key, not: false }],
            }
        };
        let table = Table::new(&Vec::from_iter((0..settings.backends[0].priorities.len()).map(rule)), 0);
        let workers = ram::workers(&settings, &layout, table);
        let now = 1_800_000_000_000 * MS;
        Self { settings, layout, workers, now, next_id: 1, offered: 0, delivered: 0, last_of_flow: HashMap::new() }
    }

    pub fn engine(&mut self) -> &mut Engine {
        self.workers[0].engine(0).unwrap().0
    }

    /// Gives the notes their ids, and receives each run of one direction as a batch.
    pub fn offer_all(&mut self, worker: usize, notes: &mut [Note]) {
        for run in notes.chunk_by_mut(|a, b| a.direction == b.direction) {
            let mut batch = Vec::new();
            for note in run.iter_mut() {
                note.id = self.next_id;
                self.next_id += 1;
                self.offered += 1;
                batch.extend(note.frames().iter().map(|frame| arrive_in(&mut self.workers, worker, frame)));
                // As an RX ring would, it keeps within the worker's reserve.
                if note.len > MAX_MESSAGE {
                    self.workers[worker].receive(note.direction, &mut batch, self.now);
                }
            }
            self.workers[worker].receive(run[0].direction, &mut batch, self.now);
        }
    }

    pub fn offer_at(&mut self, worker: usize, mut note: Note) -> Note {
        self.offer_all(worker, std::slice::from_mut(&mut note));
        note
    }

    pub fn offer(&mut self, count: usize, note: Note) {
        vec![note; count].chunks_mut(BATCH).for_each(|batch| self.offer_all(0, batch));
    }

    pub fn dequeue(&mut self, worker: usize, backend: usize, direction: Direction, room: usize) -> Vec<(Note, Frame)> {
        let mut out = Vec::new();
        self.workers[worker].dequeue(backend, direction, room, self.now, &mut out);
        assert!(out.len() <= room);
        let check = |message: floodway_engine::Message| {
            let mut bytes = Vec::new();
            self.workers[worker].frames.copy_frames(&message, &mut bytes);
            let note = Note::read(&bytes);
            assert_eq!((note.backend, note.direction), (backend, direction));
            let last = self.last_of_flow.insert(note.flow(), note.id);
            assert!(last < Some(note.id), "{note:?} leaves after {last:?}");
            (note, message.frame)
        };
        out.into_iter().map(check).collect()
    }

    /// Whether the note, or a later one of its flow, has left.
    pub fn has_sent(&self, note: Note) -> bool {
        self.last_of_flow.get(&note.flow()) >= Some(&note.id)
    }

    pub fn complete(&mut self, worker: usize, frames: impl IntoIterator<Item = Frame>, outcome: Result<(), Reason>) {
        let counted = frames.into_iter().inspect(|_| self.delivered += u64::from(outcome.is_ok()));
        let worker = &mut self.workers[worker];
        if worker.holds_long() {
            counted.for_each(|frame| worker.complete(frame, outcome));
        } else {
            worker.complete_all(counted, outcome);
        }
    }

    pub fn deliver_at(&mut self, worker: usize, backend: usize, direction: Direction, room: usize) -> Vec<Note> {
        let (notes, frames): (_, Vec<_>) = self.dequeue(worker, backend, direction, room).into_iter().unzip();
        self.complete(worker, frames, Ok(()));
        notes
    }

    /// All that the pace lets go to the first backend now, a batch at a time.
    pub fn deliver(&mut self) -> Vec<Note> {
        let batches = std::iter::repeat_with(|| self.deliver_at(0, 0, Receive, BATCH));
        batches.take_while(|batch| !batch.is_empty()).flatten().collect()
    }

    /// Puts changes to `settings` in force.
    pub fn retune(&mut self) {
        self.workers[0].each_engine(|engine, _| engine.retune(&self.settings));
    }

    pub fn discard(&mut self, first: usize) -> u64 {
        let (engine, frames) = self.workers[0].engine(0).unwrap();
        engine.discard(first, frames)
    }

    /// Checks that every frame and every message is in exactly one place. A snapshot makes the engine sort what waits,
    /// so some runs of a test should audit only seldom.
    pub fn audit(&mut self) -> Vec<Snapshot> {
        let snapshots: Vec<Snapshot> = self.workers.iter_mut().flat_map(Pipeline::snapshots).collect();
        let accounts = || snapshots.iter().flat_map(|snapshot| both_directions(&snapshot.accounts));
        assert!(accounts().all(Account::balances), "an account does not balance");
        let handed_off: u32 = self.workers.iter().map(Pipeline::handed_off).sum();
        let early = self.workers.iter().flat_map(Pipeline::early_drops).flat_map(|it| [it.receive, it.transmit]);
        let shed: u64 = early.map(|drops| drops.shed.iter().sum::<u64>() + drops.blocked).sum();
        assert_eq!(accounts().map(|account| account.offered).sum::<u64>() + u64::from(handed_off) + shed, self.offered);
        assert_eq!(accounts().map(|account| account.delivered).sum::<u64>(), self.delivered);

        for Snapshot { frames, idle, held, accounts, .. } in &snapshots {
            assert_eq!(*idle, frames.saturating_sub(*held));
            let floors = 3 * accounts.len() as u32 * floor(*frames, accounts.len());
            // A long message may return from the spool at each priority.
            let floors = floors
                + if self.workers.iter().any(Pipeline::holds_long) { accounts.len() as u32 * MAX_PARTS } else { 0 };
            assert!(*held <= frames + floors, "an engine of {frames} frames holds {held}");
        }
        let held: u32 = snapshots.iter().map(|snapshot| snapshot.held).sum();
        let held = held + self.workers.iter().map(Pipeline::incomplete_frames).sum::<u32>();
        let cached: u32 = self.workers.iter().map(|worker| worker.frames.idle().cached).sum();
        assert_eq!(
            held + handed_off + cached + self.workers[0].frames.idle().shared,
            self.layout.frames(&self.settings)
        );
        snapshots
    }

    /// The first backend's receive account of a priority.
    pub fn account(&mut self, priority: usize) -> Account {
        self.audit()[0].accounts[priority].receive.clone()
    }

    pub fn dropped(&mut self, priority: usize) -> u64 {
        self.account(priority).dropped.iter().sum()
    }

    /// Checks that the pool has each of its frames, once.
    pub fn finish(mut self) {
        self.audit();
        let frames = self.workers.iter_mut().flat_map(|worker| std::iter::from_fn(|| worker.frames.take()));
        let mut indices: Vec<u32> = frames.map(Frame::lend).collect();
        indices.sort_unstable();
        assert!(indices.into_iter().eq(0..self.layout.frames(&self.settings)), "frames are lost or doubled");
    }
}
