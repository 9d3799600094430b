//! Starting the spool's threads, and the order in which they end.

mod deletion;
mod reader;
mod relock;
mod writer;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::disk::folder::DiskThread;
use crate::shared::SpoolState;
use reader::DiskReader;
use writer::DiskWriter;

pub use writer::QueueFiles;

const HEALTH_CHECK: Duration = Duration::from_millis(250);

pub struct SpoolThreads {
    pub writer: Thread,
    pub reader: Thread,
    /// Gets one result, once both disk threads are done and the folder is unlocked.
    pub finished: Receiver<io::Result<()>>,
}

/// At the close the reader ends first, so that the writer syncs its last cursor; then the folder is unlocked.
pub fn start(shared: &Arc<SpoolState>, queues: Vec<QueueFiles>, capacity: u64, prepared: bool) -> SpoolThreads {
    let (finish, finished) = mpsc::channel();
    let (alive, writer_gone) = mpsc::channel::<()>();
    let writer = spawn("spool-write", shared, move |shared| {
        let result = write(shared, DiskWriter::new(shared, queues, capacity, prepared));
        shared.directory.set_lock(None);
        drop(alive);
        let _ = finish.send(result);
    });
    let writer_thread = writer.clone();
    let reader = spawn("spool-read", shared, move |shared| {
        shared.channels.first_panic.catch(|| DiskReader::run(shared));
        shared.health.end_step(DiskThread::Reader);
        shared.reader_done.store(true, Release);
        writer_thread.unpark();
    });
    spawn("spool-health", shared, move |shared| {
        while writer_gone.recv_timeout(HEALTH_CHECK) == Err(RecvTimeoutError::Timeout) {
            shared.health.check();
        }
    });
    SpoolThreads { writer, reader, finished }
}

fn spawn(name: &str, shared: &Arc<SpoolState>, work: impl FnOnce(&SpoolState) + Send + 'static) -> Thread {
    let shared = Arc::clone(shared);
    let run = move || shared.channels.first_panic.catch(|| work(&shared));
    let thread = thread::Builder::new().name(name.into()).spawn(run);
    thread.expect("cannot start a thread for the spool").thread().clone()
}

fn write(shared: &SpoolState, mut writer: DiskWriter<'_>) -> io::Result<()> {
    let first_panic = &shared.channels.first_panic;
    if let Some(result) = first_panic.catch(|| writer.run()) {
        return result;
    }
    // A recall will give back the unanswered batches, so they must not stay on disk too.
    first_panic.catch(|| writer.abandon());
    shared.health.end_step(DiskThread::Writer);
    // The reader still writes cursors, so the folder stays locked.
    while !shared.is_closing() {
        thread::park();
    }
    Ok(())
}
