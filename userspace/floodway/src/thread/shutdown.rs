//! The signal by which any thread ends the gateway, a panic included.

use crate::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

/// Why the gateway should end: it was asked to, or something failed. The first cause counts.
#[derive(Clone, Default)]
pub(crate) struct Shutdown(Arc<OnceLock<Result<()>>>);

impl Shutdown {
    pub(crate) fn stop(&self) {
        let _ = self.0.set(Ok(()));
    }

    pub(crate) fn fail(&self, cause: String) {
        let _ = self.0.set(Err(Error::Failure(cause)));
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.0.get().is_some()
    }

    pub(crate) fn wait(&self) {
        self.0.wait();
    }

    pub(crate) fn outcome(&self) -> Result<()> {
        self.0.get().cloned().unwrap_or(Ok(()))
    }

    /// Does `work`, and ends the gateway if it panics. Says whether it went well.
    pub(crate) fn catch_panic(&self, what: &str, work: impl FnOnce()) -> bool {
        catch_unwind(AssertUnwindSafe(work)).inspect_err(|_| self.fail(format!("{what} panicked"))).is_ok()
    }

    /// Starts a thread whose panic ends the gateway.
    pub(crate) fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        let shutdown = self.clone();
        let what = format!("the thread {name:?}");
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || _ = shutdown.catch_panic(&what, work));
        thread.map_err(Error::cannot(format!("start the thread {name:?}")))
    }
}
