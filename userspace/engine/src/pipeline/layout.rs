//! Which workers own which engines, and how large a pool that takes.

use super::fragment_exchange::RELAY_FRAMES;
use crate::engine::Engine;
use crate::limits::MAX_PARTS;
use crate::pool::MAX_CACHED;
use crate::reassembly::REASSEMBLY_FRAMES;
use crate::settings::Settings;

/// Which workers there are, and which of them own engines.
#[derive(Clone, Debug)]
pub struct Layout {
    /// For each worker, the most frames that it keeps outside the engines, as in its RX rings.
    pub reserves: Vec<u32>,
    /// The frames that a worker may always have on their way to the owner of one backend, in each direction. Beyond
    /// those, all backends together may have as many again as its reserve.
    pub hand_off: u32,
    /// For each backend, the workers that have an engine for it.
    pub owners: Vec<Vec<usize>>,
}

impl Layout {
    /// One worker that owns every engine.
    pub fn single(settings: &Settings, reserve: u32) -> Self {
        Self { reserves: vec![reserve], hand_off: 0, owners: vec![vec![0]; settings.backends.len()] }
    }

    /// The worker whose engine gets what `worker` receives for `backend`.
    pub fn owner(&self, backend: usize, worker: usize) -> usize {
        let owners = &self.owners[backend];
        if owners.contains(&worker) { worker } else { owners[worker % owners.len()] }
    }

    /// The frames that a worker's hand-offs share beyond their own.
    pub(super) fn spare(&self, worker: usize) -> u32 {
        if self.owners.iter().all(|owners| owners.contains(&worker)) { 0 } else { self.reserves[worker] }
    }

    /// How many frames it takes for every engine, ring and cache to be full at once.
    pub fn frames(&self, settings: &Settings) -> u32 {
        let workers = self.reserves.len();
        let mut frames = 0;
        for (backend, owners) in self.owners.iter().enumerate() {
            let engines = owners.len() as u32;
            let senders = (workers - owners.len()) as u32;
            frames += engines * Engine::most_held(settings, backend, engines);
            frames += senders * 2 * self.hand_off;
        }
        let fragments = REASSEMBLY_FRAMES + MAX_PARTS + if workers > 1 { RELAY_FRAMES } else { 0 };
        for (worker, reserve) in self.reserves.iter().enumerate() {
            frames += reserve + self.spare(worker) + fragments + MAX_CACHED;
        }
        frames
    }
}
