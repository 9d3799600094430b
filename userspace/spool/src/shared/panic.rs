//! Catching a panic on one of the spool's threads, so that the gateway can learn of it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::OnceLock;
use std::thread;

use crate::Error;

struct Panic {
    thread: String,
    message: String,
}

/// Remembers the first panic, which is the likely cause of any others.
#[derive(Default)]
pub struct FirstPanic(OnceLock<Panic>);

impl FirstPanic {
    /// Gives `None` if the work panics.
    pub fn catch<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        catch_unwind(AssertUnwindSafe(work)).map_err(|payload| self.record(&*payload)).ok()
    }

    fn record(&self, payload: &(dyn Any + Send)) {
        let literal = payload.downcast_ref::<&str>().copied();
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = literal.or(formatted).unwrap_or("no message").into();
        let thread = thread::current().name().unwrap_or("unnamed").into();
        let _ = self.0.set(Panic { thread, message });
    }

    pub fn has_happened(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn error(&self, directory: &Path) -> Option<Error> {
        let Panic { thread, message } = self.0.get()?;
        Some(Error::Panicked { path: directory.into(), thread: thread.clone(), message: message.clone() })
    }
}
