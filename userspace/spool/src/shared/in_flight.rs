//! The writes that the writer has begun and not yet reported. Whoever takes one out of here reports it.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use floodway_engine::batch::Batch;

use super::channels::QueuedWrite;
use crate::mutex::lock;

/// How long a recall waits for a callback that the writer is in. Only one that blocks takes this long.
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(1);

/// Rises in the order of submission.
pub type WriteId = u64;

/// A write that the writer has begun. The batch is shared, so that a recall can copy it while the disk has it.
#[derive(Clone)]
pub struct WriteJob {
    pub write_id: WriteId,
    pub queue: usize,
    pub batch: Arc<Batch>,
}

impl WriteJob {
    /// Copies the batch only if the writer is still using it.
    fn into_write(self) -> QueuedWrite {
        let copy = |shared: Arc<Batch>| {
            let mut copy = Batch::with_room();
            copy.summary = shared.summary;
            copy.body.extend_from_slice(&shared.body);
            copy
        };
        QueuedWrite { queue: self.queue, batch: Arc::try_unwrap(self.batch).unwrap_or_else(copy) }
    }
}

#[derive(Default)]
struct InFlightState {
    jobs: BTreeMap<WriteId, WriteJob>,
    next_id: WriteId,
    /// The writer has claimed a batch and has not finished reporting it.
    reporting: bool,
    recalled: bool,
}

#[derive(Default)]
pub struct InFlightWrites {
    state: Mutex<InFlightState>,
    reported: Condvar,
}

/// Marks the writer as reporting until it is dropped, by a panic too.
pub struct ReportGuard<'a>(&'a InFlightWrites);

impl Drop for ReportGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).reporting = false;
        self.0.reported.notify_all();
    }
}

impl InFlightWrites {
    /// Moves the next write here under the lock, so that a recall finds it in one place or the other.
    pub fn begin_next(&self, channel: &ArrayQueue<QueuedWrite>) -> Option<WriteJob> {
        let mut state = lock(&self.state);
        let QueuedWrite { queue, batch } = channel.pop()?;
        let job = WriteJob { write_id: state.next_id, queue, batch: Arc::new(batch) };
        state.next_id += 1;
        state.jobs.insert(job.write_id, job.clone());
        Some(job)
    }

    /// Gives the writer a batch to report, unless it was recalled.
    pub fn claim(&self, write_id: WriteId) -> Option<(Batch, ReportGuard<'_>)> {
        let mut state = lock(&self.state);
        let job = state.jobs.remove(&write_id)?;
        state.reporting = true;
        drop(state);
        Some((job.into_write().batch, ReportGuard(self)))
    }

    pub fn is_recalled(&self) -> bool {
        lock(&self.state).recalled
    }

    /// Takes every unreported write, in the order of submission.
    pub fn recall(&self, channel: &ArrayQueue<QueuedWrite>) -> Vec<QueuedWrite> {
        let mut state = lock(&self.state);
        state.recalled = true;
        let begun = std::mem::take(&mut state.jobs);
        let waiting: Vec<_> = std::iter::from_fn(|| channel.pop()).take(channel.len()).collect();
        // A report that is on its way must arrive first, or the caller would find a batch missing.
        drop(self.reported.wait_timeout_while(state, CALLBACK_TIMEOUT, |state| state.reporting));
        begun.into_values().map(WriteJob::into_write).chain(waiting).collect()
    }
}
