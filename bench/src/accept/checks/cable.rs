//! The cable carries traffic across a plain bridge, so that what fails later is floodway's doing.

use anyhow::Result;

use super::finding::Finding;
use crate::accept::rig::Rig;
use crate::accept::way::{Kind, SHORTEST_FRAME};

/// Of each size, in each direction.
const MESSAGES: usize = 64;

pub fn check(rig: &mut Rig<'_>) -> Result<Finding> {
    if !rig.markers.wait_for_link(rig.link_wait)? {
        let wait = humantime::format_duration(rig.link_wait);
        return Ok(Finding::fatal(format!("nothing crossed in {wait}, without floodway; is the cable plugged in?")));
    }
    let short = carry_both_ways(rig, SHORTEST_FRAME)?;
    let long = carry_both_ways(rig, rig.longest_frame())?;
    let sent = 2 * MESSAGES;
    let figures = format!("without floodway, {short} of {sent} short and {long} of {sent} full frames arrived");
    // If only full frames are lost, the check of sizes can still tell where the loss begins.
    Ok(if short == sent { Finding::new(long == sent, figures) } else { Finding::fatal(figures) })
}

fn carry_both_ways(rig: &mut Rig<'_>, frame_size: usize) -> Result<usize> {
    let requests = vec![rig.requests.message(Kind::Plain, frame_size); MESSAGES];
    let replies = vec![rig.replies.message(Kind::Plain, frame_size); MESSAGES];
    rig.carry(&requests, &replies)
}
