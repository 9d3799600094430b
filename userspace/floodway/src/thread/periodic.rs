//! A thread that does the same work again and again.

use super::{FdWaker, Shutdown};
use crate::Result;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Dropping it ends the thread.
pub(crate) struct PeriodicThread {
    is_done: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    waker: Option<FdWaker>,
}

impl PeriodicThread {
    /// `work` says how long to sleep before the next time. Unparking the thread cuts that short.
    pub(crate) fn start(
        name: &str,
        shutdown: &Shutdown,
        work: impl FnMut() -> Duration + Send + 'static,
    ) -> Result<Self> {
        Self::start_with_waker(name, shutdown, None, work)
    }

    /// For `work` that blocks until `waker` is woken.
    pub(crate) fn start_with_waker(
        name: &str,
        shutdown: &Shutdown,
        waker: Option<FdWaker>,
        mut work: impl FnMut() -> Duration + Send + 'static,
    ) -> Result<Self> {
        let is_done = Arc::new(AtomicBool::new(false));
        let thread = shutdown.spawn(name, {
            let is_done = is_done.clone();
            move || {
                while !is_done.load(Relaxed) {
                    thread::park_timeout(work());
                }
            }
        })?;
        Ok(Self { is_done, thread: Some(thread), waker })
    }
}

impl Drop for PeriodicThread {
    fn drop(&mut self) {
        self.is_done.store(true, Relaxed);
        if let Some(waker) = &self.waker {
            waker.wake();
        }
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic has been reported already.
            let _ = thread.join();
        }
    }
}
