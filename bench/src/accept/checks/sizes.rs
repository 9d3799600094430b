//! A frame of every size up to the MTU is ranked and arrives intact, in each direction.

use std::ops::RangeInclusive;

use anyhow::Result;
use floodway_engine::MAX_MESSAGE;

use super::finding::{Finding, ranges};
use crate::accept::rig::Rig;
use crate::accept::way::{Kind, SHORTEST_FRAME, Way};

/// At a jumbo MTU a driver may split a longer frame over two buffers, and before Linux 6.6 floodway passes those.
const ALWAYS_IN_ONE_BUFFER: usize = 1514;

pub fn check(rig: &mut Rig<'_>) -> Result<Finding> {
    let longest = rig.longest_frame();
    let sizes = SHORTEST_FRAME..=longest;
    let before = rig.tally()?;
    send_each(&mut rig.requests, sizes.clone())?;
    send_each(&mut rig.replies, sizes.clone())?;
    let tally = rig.settle(before)?;

    let mut figures = format!("{SHORTEST_FRAME} to {longest} bytes, both ways: {}", tally.summary());
    let oversize = tally.account.oversize;
    if oversize > 0 {
        figures += &format!(", {oversize} passed as oversize");
    }
    let mut all_arrived = true;
    for (name, way) in [("requests", &rig.requests), ("replies", &rig.replies)] {
        let arrived = way.sizes_received();
        let lost: Vec<_> = sizes.clone().filter(|size| !arrived.contains(size)).collect();
        if !lost.is_empty() {
            all_arrived = false;
            figures += &format!("; lost {name} of {} bytes", ranges(lost));
        }
    }
    let may_pass = if longest > MAX_MESSAGE { 2 * (longest - ALWAYS_IN_ONE_BUFFER) as u64 } else { 0 };
    let all_ranked = tally.account.ranked + oversize.min(may_pass) == tally.sent;
    Ok(Finding::new(all_arrived && all_ranked, figures))
}

fn send_each(way: &mut Way, sizes: RangeInclusive<usize>) -> Result<()> {
    let messages: Vec<_> = sizes.map(|size| way.message(Kind::Sized, size)).collect();
    way.send_paced(&messages)
}
