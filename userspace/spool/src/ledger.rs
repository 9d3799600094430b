//! The writes that have left the inbox and are not yet answered. Whoever takes one out of here answers it.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use floodway_engine::batch::Batch;

use crate::panics::lock;

/// How long a recall waits for a callback that the writer is in. Only one that blocks takes this long.
const CALLBACK_PATIENCE: Duration = Duration::from_secs(1);

type Inbox = ArrayQueue<(usize, Batch)>;

/// Rises in the order of submission.
pub type Ticket = u64;

/// A write that the writer has begun. The batch is shared, so that a recall can copy it while the disk has it.
#[derive(Clone)]
pub struct Job {
    pub ticket: Ticket,
    pub queue: usize,
    pub batch: Arc<Batch>,
}

impl Job {
    /// Copies the batch only if the writer is still using it.
    fn into_answer(self) -> (usize, Batch) {
        let copy = |shared: Arc<Batch>| {
            let mut copy = Batch::with_room();
            copy.summary = shared.summary;
            copy.body.extend_from_slice(&shared.body);
            copy
        };
        (self.queue, Arc::try_unwrap(self.batch).unwrap_or_else(copy))
    }
}

#[derive(Default)]
struct State {
    jobs: BTreeMap<Ticket, Job>,
    next_ticket: Ticket,
    /// The writer has claimed a batch and has not finished reporting it.
    answering: bool,
    recalled: bool,
}

#[derive(Default)]
pub struct Ledger {
    state: Mutex<State>,
    answered: Condvar,
}

/// Marks the writer as answering until it is dropped, by a panic too.
pub struct Answering<'a>(&'a Ledger);

impl Drop for Answering<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).answering = false;
        self.0.answered.notify_all();
    }
}

impl Ledger {
    /// Moves the next write here under the lock, so that a recall finds it in one place or the other.
    pub fn admit(&self, inbox: &Inbox) -> Option<Job> {
        let mut state = lock(&self.state);
        let (queue, batch) = inbox.pop()?;
        let job = Job { ticket: state.next_ticket, queue, batch: Arc::new(batch) };
        state.next_ticket += 1;
        state.jobs.insert(job.ticket, job.clone());
        Some(job)
    }

    /// Gives the writer a batch to answer for, unless it was recalled.
    pub fn claim(&self, ticket: Ticket) -> Option<(Batch, Answering<'_>)> {
        let mut state = lock(&self.state);
        let job = state.jobs.remove(&ticket)?;
        state.answering = true;
        drop(state);
        Some((job.into_answer().1, Answering(self)))
    }

    pub fn is_recalled(&self) -> bool {
        lock(&self.state).recalled
    }

    /// Takes every unanswered write, in the order of submission.
    pub fn recall(&self, inbox: &Inbox) -> Vec<(usize, Batch)> {
        let mut state = lock(&self.state);
        state.recalled = true;
        let begun = std::mem::take(&mut state.jobs);
        let waiting: Vec<_> = std::iter::from_fn(|| inbox.pop()).take(inbox.len()).collect();
        // An answer that is on its way must arrive first, or the caller would find a batch missing.
        drop(self.answered.wait_timeout_while(state, CALLBACK_PATIENCE, |state| state.answering));
        begun.into_values().map(Job::into_answer).chain(waiting).collect()
    }
}
