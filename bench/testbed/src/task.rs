//! Threads that can be pinned and stopped, and waiting with a deadline.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use core_affinity::CoreId;

/// Long enough for a loaded machine; only a failure waits this long.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);

/// Polls until `done` holds. After 20 seconds it fails with "timed out waiting for `what`".
pub fn wait_until(what: &str, done: impl FnMut() -> bool) -> Result<()> {
    wait_up_to(TIMEOUT, what, done)
}

pub(crate) fn wait_up_to(timeout: Duration, what: &str, mut done: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !done() {
        ensure!(start.elapsed() < timeout, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// A number from the environment, like a test's length or seed.
pub fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name)
        .map_or(Ok(default), |text| text.parse().with_context(|| format!("{name} must be a whole number")))
}

/// Pins the calling thread.
pub fn pin(cpu: usize) -> Result<()> {
    ensure!(
        cpu < libc::CPU_SETSIZE as usize && core_affinity::set_for_current(CoreId { id: cpu }),
        "cannot run on CPU {cpu}: choose one that `taskset --cpu-list --pid $$` lists"
    );
    Ok(())
}

/// Work on a thread of its own. Dropping it stops the work.
pub struct Task<T> {
    thread: Option<JoinHandle<Result<T>>>,
    stop: Arc<AtomicBool>,
}

impl<T: Send + 'static> Task<T> {
    /// `work` should return soon after its argument turns true.
    pub fn spawn(cpu: Option<usize>, work: impl FnOnce(&AtomicBool) -> Result<T> + Send + 'static) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            cpu.map_or(Ok(()), pin)?;
            work(&stopped)
        });
        Self { thread: Some(thread), stop }
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits for the work to end by itself.
    pub fn wait(mut self) -> Result<T> {
        let thread = self.thread.take().expect("only waiting and dropping take the thread");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Ends the work early.
    pub fn stop(self) -> Result<T> {
        self.stop.store(true, Ordering::Relaxed);
        self.wait()
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
