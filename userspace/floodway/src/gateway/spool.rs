//! Connects the engines to the spool.

use super::crew::Crew;
use super::threads::Ending;
use super::watch::Watch;
use crate::memory::Core;
use crate::{Config, Error, Result};
use floodway_engine::batch::{Report, Request};
use floodway_engine::{Engine, Layout};
use floodway_spool::{Handle, Listing, Spool};
use std::sync::Arc;
use std::time::Duration;

/// Opens the spool, gives what it holds to the engines, and has its reports sent to their owners.
pub(super) fn open(config: &Config, layout: &Layout, cores: &mut [Core], crew: &Arc<Crew>) -> Result<Option<Spool>> {
    let (queues, named) = config.spool_queues();
    if queues.is_empty() {
        // There may be no such folder, or it may be another gateway's.
        warn_of(&floodway_spool::list(&config.spool_directory).unwrap_or_default());
        return Ok(None);
    }
    // A backend that sweeps has one engine.
    let addresses: Vec<_> =
        queues.iter().map(|&(backend, priority)| (layout.owners[backend][0], backend, priority)).collect();
    let report = {
        let crew = crew.clone();
        let addresses = addresses.clone();
        move |queue: usize, report: Report| {
            let (owner, backend, priority) = addresses[queue];
            crew.tell(owner, move |worker| {
                worker.core.engine(backend).expect("it is the owner").0.report(priority, report)
            });
        }
    };
    let (spool, found) = Spool::open(&config.spool_directory, config.spool_size, &named, report)
        .map_err(|error| Error::Failure(error.to_string()))?;

    for ((backlog, (owner, backend, priority)), queue) in found.backlogs.iter().zip(addresses).zip(&named) {
        cores[owner].engine(backend).expect("it is the owner").0.adopt(
            priority,
            &backlog.batches,
            backlog.next_id,
            backlog.lost,
        );
        let messages: u64 = backlog.batches.iter().map(|batch| u64::from(batch.messages - batch.taken)).sum();
        if messages > 0 {
            tracing::info!(
                "the spool holds {messages} {:?} messages for {:?}, which go first",
                queue.priority,
                queue.backend
            );
        }
    }
    found.damage.iter().for_each(|damage| tracing::warn!("{damage}"));
    warn_of(&found.unconfigured);
    Ok(Some(spool))
}

/// Ends the gateway if one of the spool's threads panics.
pub(super) fn watch(spool: &Spool, ending: &Ending) -> Result<Watch> {
    let handle = spool.handle();
    let failure = ending.clone();
    Watch::start("spool-watch", ending, move || {
        if handle.has_panicked() {
            failure.fail("a thread of the spool panicked".into());
        }
        Duration::from_millis(250)
    })
}

fn warn_of(unconfigured: &[Listing]) {
    for kept in unconfigured.iter().filter(|kept| kept.messages > 0) {
        let messages = kept.messages;
        let priority = &kept.priority;
        let backend = &kept.backend;
        tracing::warn!(
            "the spool keeps {messages} {priority:?} messages for {backend:?}, which this config does not sweep; configure both again to deliver them, or use `floodway spool export`"
        );
    }
}

/// Where a worker hands in its engines' requests.
#[derive(Clone)]
pub(super) struct Desk {
    handle: Handle,
    queues: Vec<(usize, usize)>,
}

impl Desk {
    pub(super) fn new(config: &Config, spool: &Spool) -> Self {
        Self { handle: spool.handle(), queues: config.spool_queues().0 }
    }

    #[inline]
    pub(super) fn submit(&self, engine: &mut Engine) {
        while let Some((priority, request)) = engine.next_request() {
            let queue = self.queues.binary_search(&(engine.backend(), priority)).expect("only sweeping priorities ask");
            let refused: Result<(), Request> = self.handle.submit(queue, request);
            assert!(refused.is_ok(), "the spool has room for all of an engine's buffers, and outlives the workers");
        }
    }
}
