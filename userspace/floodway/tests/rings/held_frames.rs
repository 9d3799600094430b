//! Zero-copy drivers that hold a whole hardware ring of the frames that they are lent.

use crate::rig::{REPLY_RING, Rig};
use crate::rx_driver::{Refill, RxDriver, Traffic};
use floodway::offline::{NicOptions, driver_frames};

/// What arrives between two runs of a driver: 50 µs of deferred interrupts at 10 million packets a second.
const BURST: u32 = 512;

#[derive(Clone, Copy, Debug)]
struct Case {
    refill: Refill,
    hardware_ring: u32,
    ring: u32,
}

const CASES: [Case; 5] = [
    Case { refill: Refill::Mlx5, hardware_ring: 8192, ring: 16_384 },
    Case { refill: Refill::Mlx5, hardware_ring: 8192, ring: 4096 },
    Case { refill: Refill::Mlx5, hardware_ring: 4096, ring: 4096 },
    Case { refill: Refill::Mlx5, hardware_ring: 4096, ring: 1024 },
    Case { refill: Refill::Ice, hardware_ring: 2048, ring: 1024 },
];

/// Which frames a driver may keep for itself.
#[derive(Clone, Copy)]
enum Lending {
    ItsRingOnTop,
    AnEighthOfOurs,
}

struct Model {
    rig: Rig,
    driver: RxDriver,
    random: fastrand::Rng,
}

impl Model {
    fn new(case: Case, lending: Lending) -> Self {
        let (ring, driver_frames) = match lending {
            Lending::ItsRingOnTop => (case.ring, driver_frames(case.hardware_ring)),
            Lending::AnEighthOfOurs => (case.ring - case.ring / 8, case.ring / 8),
        };
        let terminals = NicOptions { zero_copy: true, driver_frames, ..NicOptions::copy_mode(ring) };
        let mut rig = Rig::with_nics(terminals, NicOptions::copy_mode(REPLY_RING), 8192);
        let driver = RxDriver::new(case.refill, case.hardware_ring, case.ring / 4, &mut rig);
        Self { rig, driver, random: fastrand::Rng::with_seed(1) }
    }

    /// Each burst has one urgent message, anywhere in it. An eighth of the rest is passed.
    fn flood(&mut self, bursts: u32) {
        for _ in 0..bursts {
            let urgent = self.random.u32(..BURST);
            for at in 0..BURST {
                let lesser = if self.random.u8(..8) == 0 { Traffic::Other } else { Traffic::Bulk };
                self.driver.arrive(if at == urgent { Traffic::Urgent } else { lesser });
            }
            self.driver.run(&mut self.rig);
        }
    }

    fn bursts_of(&mut self, traffic: Traffic, bursts: u32) {
        for _ in 0..bursts {
            (0..BURST).for_each(|_| self.driver.arrive(traffic));
            self.driver.run(&mut self.rig);
        }
    }

    /// The worker gets a round for twice as many packets as it can take in one, so XDP must shed.
    fn outrun_the_worker(&mut self) {
        for _ in 0..8 {
            self.flood(16);
            self.rig.poll();
            self.rig.transmit(u32::MAX);
            self.rig.gateway.backends.complete();
            self.driver.run(&mut self.rig);
        }
    }

    /// The worker catches up and has a tick, and the driver may run.
    fn rest(&mut self) {
        for _ in 0..200 {
            self.rig.poll();
            self.driver.run(&mut self.rig);
        }
        self.rig.drain();
    }

    /// A flood, with a stall of the worker in the middle.
    fn run_flood(case: Case, lending: Lending) -> Self {
        let mut model = Self::new(case, lending);
        model.outrun_the_worker();
        model.flood(200);
        model.outrun_the_worker();
        model.rest();
        model
    }

    /// Whether an urgent message gets through after a spell in which everything was passed.
    fn hears_after_passing(case: Case, lending: Lending) -> bool {
        let mut model = Self::new(case, lending);
        model.bursts_of(Traffic::Other, 64);
        model.rest();
        model.driver.arrive(Traffic::Urgent);
        model.rest();
        model.rig.sent[0].len() == 1
    }
}

#[test]
fn through_a_flood_and_a_stall_the_nic_drops_nothing_and_every_urgent_message_arrives() {
    for case in CASES {
        let Model { mut rig, driver, .. } = Model::run_flood(case, Lending::ItsRingOnTop);
        let [urgent, bulk, other] = [Traffic::Urgent, Traffic::Bulk, Traffic::Other].map(|it| driver.counts(it));
        println!("{case:?}: {urgent:?}, {bulk:?}, {other:?}");
        assert_eq!(rig.sent[0].len() as u32, urgent.offered, "{case:?}");
        assert!(bulk.shed > bulk.offered / 2, "{case:?}");
        assert_eq!(bulk.dropped_blindly, 0, "{case:?}");
        assert_eq!(other.passed, other.offered, "{case:?}");
        rig.assert_account_matches_the_nics();
    }
}

#[test]
fn with_only_an_eighth_of_the_ring_the_nic_would_drop_urgent_messages() {
    for case in CASES {
        let urgent = Model::run_flood(case, Lending::AnEighthOfOurs).driver.counts(Traffic::Urgent);
        println!("{case:?}: {urgent:?}");
        assert!(urgent.dropped_blindly > 0, "{case:?}");
    }
}

#[test]
fn other_traffic_passes_while_a_hung_worker_has_no_room_left() {
    for case in CASES {
        let mut model = Model::new(case, Lending::ItsRingOnTop);
        model.bursts_of(Traffic::Urgent, 64);
        model.bursts_of(Traffic::Other, 64);
        assert_eq!(model.rig.accepted[0].len() as u32, case.ring, "the driver's frames are not granted: {case:?}");
        assert_eq!(model.driver.counts(Traffic::Urgent).dropped_blindly, 0, "{case:?}");
        assert_eq!(model.driver.counts(Traffic::Other).passed, 64 * BURST, "{case:?}");
    }
}

#[test]
fn passed_traffic_never_leaves_a_queue_deaf() {
    for case in CASES {
        assert!(Model::hears_after_passing(case, Lending::ItsRingOnTop), "{case:?}");
    }
}

#[test]
fn with_fewer_frames_than_its_ring_mlx5_would_go_deaf_for_good() {
    for (hardware_ring, ring) in [(4096, 1024), (8192, 4096)] {
        let case = Case { refill: Refill::Mlx5, hardware_ring, ring };
        assert!(!Model::hears_after_passing(case, Lending::AnEighthOfOurs), "{case:?}");
    }
}
