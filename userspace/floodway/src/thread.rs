//! What all of a gateway's threads have in common: how they start, are woken and end.

mod periodic;
mod shutdown;
mod waker;

pub(crate) use periodic::PeriodicThread;
pub(crate) use shutdown::Shutdown;
pub(crate) use waker::FdWaker;

use crate::{Error, Result};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// A panic under the lock has been reported already, and the gateway still needs the data to stop in order.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A runtime for one thread's asynchronous work.
pub(crate) fn runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::cannot("start a runtime"))
}

/// Waits for threads to end. One that takes longer than `timeout` is left behind.
pub(crate) fn wait_for_threads(threads: &[JoinHandle<()>], timeout: Duration) {
    let deadline = Instant::now() + timeout;
    while !threads.iter().all(JoinHandle::is_finished) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}
