//! A flood over the rate limit makes XDP shed, and loses no urgent message.

use anyhow::Result;

use super::burst::Burst;
use super::finding::Finding;
use crate::accept::rig::Rig;
use crate::accept::tally::Tally;

/// How often floodway is restarted to suit a slow link.
const MOST_RESTARTS: usize = 2;
/// `pool.ring` may be no smaller.
const SMALLEST_RING: u32 = 256;
const LARGEST_RING: u32 = 8192;
/// The other checks would crawl below this.
const LOWEST_RATE: u64 = 200;

struct Flood {
    /// The part that met a stopped floodway.
    first: Burst,
    urgent_sent: u64,
    urgent_received: u64,
    tally: Tally,
}

pub fn check(rig: &mut Rig<'_>) -> Result<Finding> {
    let mut flood = Flood::run(rig)?;
    for _ in 0..MOST_RESTARTS {
        if flood.lost_urgent() || flood.was_heavy(rig) {
            break;
        }
        scale_down(rig, &flood.first)?;
        flood = Flood::run(rig)?;
    }

    let Flood { ref first, urgent_sent, urgent_received, tally } = flood;
    let mut figures = format!(
        "{urgent_received} of {urgent_sent} urgent arrived, {} of {} shed, at {}/s against a limit of {}/s",
        tally.account.shed,
        tally.sent,
        first.rate(),
        rig.setup.rate
    );
    if let Some(ring) = rig.setup.ring {
        figures += &format!("; the link is slow, so pool.ring = {ring} from here on");
    }
    if !flood.was_heavy(rig) {
        figures += "; that is no overload";
    }
    Ok(Finding::new(flood.was_heavy(rig) && !flood.lost_urgent(), figures))
}

impl Flood {
    /// One burst while floodway is stopped, and another while it works off the first.
    fn run(rig: &mut Rig<'_>) -> Result<Self> {
        let before = rig.tally()?;
        let urgent_before = rig.requests.urgent_received();
        let first = rig.while_frozen(Burst::send)?;
        let second = Burst::send(rig)?;
        let tally = rig.settle(before)?;
        let urgent_sent = first.urgent + second.urgent;
        Ok(Self { first, urgent_sent, urgent_received: rig.requests.urgent_received() - urgent_before, tally })
    }

    fn lost_urgent(&self) -> bool {
        self.urgent_received < self.urgent_sent
    }

    /// Whether it was over the rate limit, and overfilled the ring.
    fn was_heavy(&self, rig: &Rig<'_>) -> bool {
        self.first.rate() > rig.setup.rate && self.tally.account.shed > 0
    }
}

/// Restarts floodway with a ring and a rate limit that such a burst is far too much for.
fn scale_down(rig: &mut Rig<'_>, burst: &Burst) -> Result<()> {
    let ring = 1_u32 << (burst.sent / 2).max(1).ilog2();
    rig.stop_gateway()?;
    rig.setup.ring = Some(ring.clamp(SMALLEST_RING, LARGEST_RING));
    rig.setup.rate = (burst.rate() / 4).max(LOWEST_RATE).min(rig.setup.rate);
    rig.start_gateway()
}
