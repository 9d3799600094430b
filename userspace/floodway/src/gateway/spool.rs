//! Connects the engines to the spool.

use crate::memory::Pipeline;
use crate::thread::{PeriodicThread, Shutdown};
use crate::worker::Workers;
use crate::{Config, Error, Result};
use floodway_engine::Layout;
use floodway_engine::batch::SpoolReport;
use floodway_spool::{Listing, Spool};
use std::sync::Arc;
use std::time::Duration;

/// Opens the spool, gives what it holds to the engines, and has its reports sent to their owners.
pub(super) fn open(
    config: &Config,
    layout: &Layout,
    pipelines: &mut [Pipeline],
    workers: &Arc<Workers>,
) -> Result<Option<Spool>> {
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
        let workers = workers.clone();
        let addresses = addresses.clone();
        move |queue: usize, report: SpoolReport| {
            let (owner, backend, priority) = addresses[queue];
            workers.send(owner, move |worker| {
                worker.pipeline.engine(backend).expect("it is the owner").0.report(priority, report)
            });
        }
    };
    let (spool, found) = Spool::open(&config.spool_directory, config.spool_size, &named, report)
        .map_err(|error| Error::Failure(error.to_string()))?;

    for ((backlog, (owner, backend, priority)), queue) in found.backlogs.iter().zip(addresses).zip(&named) {
        pipelines[owner].engine(backend).expect("it is the owner").0.adopt(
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
pub(super) fn watch(spool: &Spool, shutdown: &Shutdown) -> Result<PeriodicThread> {
    let handle = spool.handle();
    let failure = shutdown.clone();
    PeriodicThread::start("spool-watch", shutdown, move || {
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
