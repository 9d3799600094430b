//! Starting the spool's threads, and the order in which they end.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::folder::Slot;
use crate::reader::Reader;
use crate::spool::Shared;
use crate::writer::{Tail, Writer};

const HEALTH_CHECK: Duration = Duration::from_millis(250);

pub struct Threads {
    pub writer: Thread,
    pub reader: Thread,
    /// Gets one result, once both disk threads are done and the folder is let go.
    pub finished: Receiver<io::Result<()>>,
}

/// At the close the reader ends first, so that the writer syncs its last cursor; then the folder is let go.
pub fn start(shared: &Arc<Shared>, tails: Vec<Tail>, room: u64, prepared: bool) -> Threads {
    let (finish, finished) = mpsc::channel();
    let (alive, writer_gone) = mpsc::channel::<()>();
    let writer = spawn("spool-write", shared, move |shared| {
        let result = write(shared, Writer::new(shared, tails, room, prepared));
        shared.hold.replace(None);
        drop(alive);
        let _ = finish.send(result);
    });
    let last = writer.clone();
    let reader = spawn("spool-read", shared, move |shared| {
        shared.inboxes.panics.catch(|| Reader::run(shared));
        shared.health.rest(Slot::Reader);
        shared.reader_done.store(true, Release);
        last.unpark();
    });
    spawn("spool-health", shared, move |shared| {
        while writer_gone.recv_timeout(HEALTH_CHECK) == Err(RecvTimeoutError::Timeout) {
            shared.health.check();
        }
    });
    Threads { writer, reader, finished }
}

fn spawn(name: &str, shared: &Arc<Shared>, work: impl FnOnce(&Shared) + Send + 'static) -> Thread {
    let shared = Arc::clone(shared);
    let run = move || shared.inboxes.panics.catch(|| work(&shared));
    let thread = thread::Builder::new().name(name.into()).spawn(run);
    thread.expect("cannot start a thread for the spool").thread().clone()
}

fn write(shared: &Shared, mut writer: Writer<'_>) -> io::Result<()> {
    let panics = &shared.inboxes.panics;
    if let Some(result) = panics.catch(|| writer.run()) {
        return result;
    }
    // A recall will give back the unanswered batches, so they must not stay on disk too.
    panics.catch(|| writer.abandon());
    shared.health.rest(Slot::Writer);
    // The reader still writes cursors, so the folder stays held.
    while !shared.is_closing() {
        thread::park();
    }
    Ok(())
}
