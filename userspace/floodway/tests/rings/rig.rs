//! A worker with two priorities between two NICs in memory, and numbered messages to offer it.

use floodway::Config;
use floodway::offline::{NicOptions, OfflineGateway, SimulatedNic};
use floodway_engine::{Direction, Envelope, NO_LINK, Packet, PerDirection};

pub const URGENT: u8 = b'!';
pub const BULK: u8 = b'.';
pub const REPLY_RING: u32 = 64;
pub const MILLISECOND: u64 = 1_000_000;
/// The length of a frame whose payload is only a kind and a number.
pub const SHORTEST: usize = 47;

pub struct Rig {
    pub gateway: OfflineGateway,
    pub now: u64,
    /// The numbers of the messages that the terminals' NIC took, and of those that the backend's sent, by priority.
    pub accepted: [Vec<u32>; 2],
    pub sent: [Vec<u32>; 2],
    next_number: u32,
}

fn frame(kind: u8, number: u32, len: usize) -> Vec<u8> {
    let envelope = Envelope { from: "192.0.2.1:9".parse().unwrap(), to: "192.0.2.2:514".parse().unwrap(), dscp: 0 };
    let payload = [&[kind][..], &number.to_be_bytes(), &vec![0; len - SHORTEST]].concat();
    let mut frame = Vec::new();
    envelope.wrap(&NO_LINK, 0, &payload, &mut frame);
    frame
}

/// A frame's kind and number.
pub fn read(frame: &[u8]) -> (u8, u32) {
    let (&kind, rest) = Packet::verified(frame).expect("it is intact").payload().split_first().unwrap();
    (kind, u32::from_be_bytes(*rest.first_chunk().unwrap()))
}

pub fn transmit(nic: &mut SimulatedNic, most: u32, sent: &mut [Vec<u32>; 2]) -> u32 {
    nic.transmit(most, |_, frame| {
        let (kind, number) = read(frame);
        sent[usize::from(kind == BULK)].push(number);
    })
}

impl Rig {
    pub fn new(ring: u32, pool: u32) -> Self {
        Self::with_nics(NicOptions::copy_mode(ring), NicOptions::copy_mode(REPLY_RING), pool)
    }

    pub fn with_nics(terminals: NicOptions, backends: NicOptions, pool: u32) -> Self {
        let config = Config::parse(&format!(
            "terminals = {{ interface = 'in', from = 'any' }}\npool = {{ frames = {pool} }}\n\
             backend = [{{ name = 'sink', udp_ports = [514], interface = 'out', rate = 'unlimited' }}]\n\
             priority = [{{ name = 'urgent' }}, {{ name = 'bulk' }}]\n\
             rule = [{{ name = 'alarm', priority = 'urgent', match = [{{ offset = 0, text = '!' }}] }}]"
        ));
        // SAFETY: no frame leaves its rig.
        #[allow(unsafe_code)]
        let gateway = unsafe {
            OfflineGateway::with_nics(&config.unwrap(), PerDirection { receive: terminals, transmit: backends })
        }
        .unwrap();
        Self { gateway, now: 1 << 60, accepted: Default::default(), sent: Default::default(), next_number: 0 }
    }

    /// Says how many the NIC took.
    pub fn offer(&mut self, kind: u8, count: u32) -> u32 {
        let taken = self.offer_keeping_fill_slots(kind, count);
        self.gateway.terminals.release_fill_slots();
        taken
    }

    pub fn offer_keeping_fill_slots(&mut self, kind: u8, count: u32) -> u32 {
        let mut taken = 0;
        while taken < count && self.offer_by(SimulatedNic::receive_keeping_fill_slot, kind, SHORTEST) {
            taken += 1;
        }
        taken
    }

    /// Has `receive` give the next message to the terminals' NIC, and says whether that took it.
    pub fn offer_by(&mut self, receive: impl FnOnce(&mut SimulatedNic, &[u8]) -> bool, kind: u8, len: usize) -> bool {
        let is_taken = receive(&mut self.gateway.terminals, &frame(kind, self.next_number, len));
        if is_taken {
            self.accepted[usize::from(kind == BULK)].push(self.next_number);
            self.next_number += 1;
        }
        is_taken
    }

    pub fn poll(&mut self) -> usize {
        self.poll_after(MILLISECOND / 10)
    }

    pub fn poll_after(&mut self, nanoseconds: u64) -> usize {
        self.now += nanoseconds;
        let now = self.now;
        self.gateway.worker.poll(now, || now).sent
    }

    pub fn transmit(&mut self, most: u32) -> u32 {
        transmit(&mut self.gateway.backends, most, &mut self.sent)
    }

    /// Lets both NICs work normally until nothing waits.
    pub fn drain(&mut self) {
        self.gateway.terminals.release_fill_slots();
        // A round that only takes completions makes room for the next.
        let mut idle_rounds = 0;
        while idle_rounds < 2 {
            self.transmit(u32::MAX);
            self.gateway.backends.complete();
            idle_rounds = if self.poll() > 0 { 0 } else { idle_rounds + 1 };
        }
    }

    pub fn account(&mut self, priority: usize) -> floodway_engine::Account {
        self.gateway.worker.pipeline.snapshots()[0].accounts[priority][Direction::Receive].clone()
    }

    /// Where every frame of the pool is: idle, in a fill or RX ring, or holding a message.
    pub fn frames(&mut self) -> u32 {
        let in_rings = self.gateway.worker.receive_counters().frames_lent;
        let pipeline = &mut self.gateway.worker.pipeline;
        let idle = pipeline.frames.idle();
        idle.cached + idle.shared + in_rings + pipeline.snapshots()[0].held
    }

    /// After a drain: all that a NIC took was sent once and in order, or counted as dropped.
    pub fn assert_account_matches_the_nics(&mut self) {
        for priority in 0..2 {
            let account = self.account(priority);
            assert!(account.balances() && account.queued == 0, "{account:?}");
            assert_eq!(account.offered, self.accepted[priority].len() as u64);
            assert_eq!(account.delivered, self.sent[priority].len() as u64);
            assert!(self.sent[priority].is_sorted_by(|a, b| a < b));
        }
    }
}
