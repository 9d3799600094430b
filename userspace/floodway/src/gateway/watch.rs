//! The thread that looks at the host's interfaces.
//!
//! It asks, and does not wait to be told: the kernel announces no change of queue count, and a lost carrier late.

use super::Control;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Watch {
    done: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Watch {
    pub(super) fn start(control: Control) -> Self {
        let done = Arc::new(AtomicBool::new(false));
        let thread = thread::spawn({
            let done = done.clone();
            move || {
                while !done.load(Relaxed) {
                    control.follow_links();
                    // A worker that suspects a link cuts this short.
                    thread::park_timeout(INTERVAL);
                }
            }
        });
        Self { done, thread: Some(thread) }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.done.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic has been reported already.
            let _ = thread.join();
        }
    }
}
