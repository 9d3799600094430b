//! A thread that looks at something again and again.

use super::threads::Ending;
use crate::Result;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Dropping it ends the thread.
pub(super) struct Watch {
    done: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    interrupt: Option<Box<dyn Fn() + Send + Sync>>,
}

impl Watch {
    /// `look` says how long to sleep until the next. Unparking the thread cuts that short.
    pub(super) fn start(
        name: &str,
        ending: &Ending,
        mut look: impl FnMut() -> Duration + Send + 'static,
    ) -> Result<Self> {
        let done = Arc::new(AtomicBool::new(false));
        let thread = ending.spawn(name, {
            let done = done.clone();
            move || {
                while !done.load(Relaxed) {
                    thread::park_timeout(look());
                }
            }
        })?;
        Ok(Self { done, thread: Some(thread), interrupt: None })
    }

    /// For a `look` that blocks. `interrupt` makes it return.
    pub(super) fn interrupted_by(mut self, interrupt: impl Fn() + Send + Sync + 'static) -> Self {
        self.interrupt = Some(Box::new(interrupt));
        self
    }

    fn wake(&self) {
        self.interrupt.iter().for_each(|interrupt| interrupt());
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.done.store(true, Relaxed);
        self.wake();
        // A panic has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
