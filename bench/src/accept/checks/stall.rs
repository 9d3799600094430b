//! Traffic passes while floodway hangs with a full ring, and is steered again afterwards.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::burst::Burst;
use super::finding::Finding;
use super::queues::many_flows;
use crate::accept::rig::Rig;

/// XDP takes a worker for hung after a second without a heartbeat.
const UNTIL_HUNG: Duration = Duration::from_millis(1200);
/// A worker that runs again has given a heartbeat well within this.
const UNTIL_ALIVE: Duration = Duration::from_millis(100);
/// For a driver that does not tell.
const USUAL_RING: usize = 512;
/// Of each kind, besides those that go round the NIC's ring.
const MESSAGES: usize = 128;

struct Passage {
    sent: usize,
    arrived: usize,
}

pub fn check(rig: &mut Rig<'_>) -> Result<Finding> {
    let before = rig.tally()?;
    let during = rig.while_frozen(|rig| {
        let start = Instant::now();
        Burst::send(rig)?;
        std::thread::sleep(UNTIL_HUNG.saturating_sub(start.elapsed()));
        // Twice round the NIC's ring, so that a driver that gets no buffers back runs dry.
        carry_both_ways(rig, 2 * rig.nic.rx_ring.unwrap_or(USUAL_RING))
    })?;
    let shed = rig.settle(before)?.account.shed;
    std::thread::sleep(UNTIL_ALIVE);

    let before = rig.tally()?;
    carry_both_ways(rig, MESSAGES)?;
    let after = rig.settle(before)?;

    let Passage { sent, arrived } = during;
    let figures = format!("{shed} shed, then {arrived} of {sent} passed; afterwards {}", after.summary());
    Ok(Finding::new(arrived == sent && after.is_all_ranked(), figures))
}

/// So many requests to the queue that the burst filled, some to every queue, and some replies.
fn carry_both_ways(rig: &mut Rig<'_>, to_filled_queue: usize) -> Result<Passage> {
    let requests = [rig.requests.short_messages(to_filled_queue), many_flows(rig)].concat();
    let replies = rig.replies.short_messages(MESSAGES);
    let arrived = rig.carry(&requests, &replies)?;
    Ok(Passage { sent: requests.len() + replies.len(), arrived })
}
