//! A thread that looks at something again and again.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Dropping it ends the thread.
pub(super) struct Watch {
    done: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Watch {
    /// `look` says how long to sleep until the next. Unparking the thread cuts that short.
    pub(super) fn start(name: &str, mut look: impl FnMut() -> Duration + Send + 'static) -> Self {
        let done = Arc::new(AtomicBool::new(false));
        let thread = thread::Builder::new().name(name.into()).spawn({
            let done = done.clone();
            move || {
                while !done.load(Relaxed) {
                    thread::park_timeout(look());
                }
            }
        });
        Self { done, thread: Some(thread.expect("the process can start a thread")) }
    }

    pub(super) fn wake(&self) {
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
