//! How a gateway's threads start, and how any of them ends it.

use crate::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

/// Why the gateway should end: it was asked to, or something failed. The first word counts.
#[derive(Clone, Default)]
pub(crate) struct Ending(Arc<OnceLock<Result<()>>>);

impl Ending {
    pub(super) fn stop(&self) {
        let _ = self.0.set(Ok(()));
    }

    pub(super) fn fail(&self, cause: String) {
        let _ = self.0.set(Err(Error::Failure(cause)));
    }

    pub(super) fn has_come(&self) -> bool {
        self.0.get().is_some()
    }

    pub(super) fn wait(&self) {
        self.0.wait();
    }

    pub(super) fn outcome(&self) -> Result<()> {
        self.0.get().cloned().unwrap_or(Ok(()))
    }

    /// Does `work`, and ends the gateway if it panics. Says whether it went well.
    pub(super) fn guard(&self, what: &str, work: impl FnOnce()) -> bool {
        catch_unwind(AssertUnwindSafe(work)).inspect_err(|_| self.fail(format!("{what} panicked"))).is_ok()
    }

    /// Starts a thread whose panic ends the gateway.
    pub(super) fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        let ending = self.clone();
        let what = format!("the thread {name:?}");
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || _ = ending.guard(&what, work));
        thread.map_err(Error::cannot(format!("start the thread {name:?}")))
    }
}
