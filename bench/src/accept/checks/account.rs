//! Over the whole run, floodway's account agrees with what was sent and with what was received.

use anyhow::Result;

use super::finding::Finding;
use crate::accept::rig::Rig;
use crate::accept::tally::Account;

pub fn check(rig: &mut Rig<'_>) -> Result<Finding> {
    // Each check has waited for its own messages.
    let tally = rig.tally()?.since(rig.at_start);
    let duplicates = rig.requests.duplicates() + rig.replies.duplicates();
    let Account { delivered, passed, dropped, queued, kernel_dropped, .. } = tally.account;

    let mut figures = format!(
        "{} sent, {} received; floodway counts {delivered} delivered, {passed} passed, {dropped} dropped",
        tally.sent, tally.received
    );
    let faults = [
        (tally.sent.saturating_sub(tally.seen()), "never reached XDP"),
        (tally.seen().saturating_sub(tally.sent), "more counted than sent"),
        (kernel_dropped, "dropped by the kernel"),
        (queued, "still queued"),
        (tally.forwarded().saturating_sub(tally.received), "forwarded but never received"),
        (tally.received.saturating_sub(tally.forwarded()), "received but not counted"),
        (duplicates, "received twice"),
    ];
    for (count, fault) in faults.iter().filter(|(count, _)| *count > 0) {
        figures += &format!("; {count} {fault}");
    }
    Ok(Finding::new(faults.iter().all(|(count, _)| *count == 0), figures))
}
