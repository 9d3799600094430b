//! A short flood from one terminal, enough to overfill the RX ring of a floodway that is stopped.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::accept::rig::Rig;
use crate::accept::waiting::PATIENCE;
use crate::accept::way::{Kind, SHORTEST_FRAME};

/// Well below the second after which XDP takes a stopped worker for hung, and passes its traffic.
const LONGEST: Duration = Duration::from_millis(600);
/// Twice floodway's deepest default ring, so that a driver's whole ring is shed several times over.
const MOST_MESSAGES: usize = 32_768;
/// A marker follows each window, and the next waits for it. So a NIC's own ring, which drops blindly, never fills.
const WINDOW: usize = 64;
/// They must fit in the quarter of a ring that shedding keeps free for them.
const MOST_URGENT: usize = 64;

pub struct Burst {
    pub sent: u64,
    pub urgent: u64,
    pub elapsed: Duration,
}

impl Burst {
    pub fn send(rig: &mut Rig<'_>) -> Result<Self> {
        let most = rig.setup.ring.map_or(MOST_MESSAGES, |ring| 4 * ring as usize);
        let windows = most / WINDOW;
        let urgent_gap = windows.div_ceil(MOST_URGENT);
        let bulk = rig.requests.short_messages(WINDOW);
        let mut mixed = bulk.clone();
        mixed[WINDOW - 1] = rig.requests.message(Kind::Urgent, SHORTEST_FRAME);

        let start = Instant::now();
        let mut sent = 0;
        let mut urgent = 0;
        for window in (0..windows).take_while(|_| start.elapsed() < LONGEST) {
            let has_urgent = window % urgent_gap == 0;
            rig.requests.send(if has_urgent { &mixed } else { &bulk })?;
            sent += WINDOW as u64;
            urgent += u64::from(has_urgent);
            ensure!(rig.markers.reaches_backend(PATIENCE)?, "other traffic was lost, {sent} messages into a flood");
        }
        Ok(Self { sent, urgent, elapsed: start.elapsed() })
    }

    /// Messages a second.
    pub fn rate(&self) -> u64 {
        (self.sent as f64 / self.elapsed.as_secs_f64()) as u64
    }
}
