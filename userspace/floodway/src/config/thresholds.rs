//! Checks the inhibit thresholds that a config chooses, and fills in the others.

use super::file;
use crate::parse::{ParseError, ParseResult, ensure};
use floodway_engine::{Direction, Inhibit, PerDirection};
use toml::Spanned;

/// Every priority's thresholds, for a backend with a share of `frames`.
pub(super) fn resolve(
    priorities: &[Spanned<file::Priority>],
    frames: u32,
    backend: &str,
) -> ParseResult<Vec<PerDirection<Inhibit>>> {
    let mut chosen: Vec<PerDirection<Option<Inhibit>>> = Vec::new();
    for table in priorities.iter().map(Spanned::get_ref) {
        let written = PerDirection { receive: &table.receive_inhibit, transmit: &table.transmit_inhibit };
        let mut own = PerDirection { receive: None, transmit: None };
        for direction in Direction::BOTH {
            let Some(written) = written[direction] else { continue };
            let inhibit = in_frames(written, frames, backend)?;
            for (earlier, thresholds) in priorities.iter().zip(&chosen) {
                // Receive must stop no later than any earlier threshold, transmit than any earlier transmit one.
                let bounds = [thresholds.receive.filter(|_| direction == Direction::Receive), thresholds.transmit];
                if let Some(bound) = bounds.into_iter().flatten().find(|bound| bound.start > inhibit.start) {
                    let name = &earlier.get_ref().name.get_ref().0;
                    let message = format!(
                        "the more urgent {name:?} stops at {} idle frames; raise this `start` to at least that",
                        bound.start
                    );
                    return Err(ParseError::at(written, message));
                }
            }
            let receive = own.receive.map_or(u32::MAX, |receive: Inhibit| receive.start);
            let advice =
                format!("transmit may not stop before receive does; lower this `start` to {receive} frames or less");
            ensure(inhibit.start <= receive, written, advice)?;
            own[direction] = Some(inhibit);
        }
        chosen.push(own);
    }
    Ok(Inhibit::complete(&chosen, frames))
}

fn in_frames(written: &Spanned<file::Inhibit>, frames: u32, backend: &str) -> ParseResult<Inhibit> {
    let start = written.get_ref().start.of(frames);
    let release = written.get_ref().release.of(frames);
    ensure(release > start, written, format!("`release` ({release} idle frames) must be above `start` ({start})"))?;
    ensure(release <= frames, written, format!("the backend {backend:?} has only {frames} frames; lower `release`"))?;
    Ok(Inhibit { start, release })
}
