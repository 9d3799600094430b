//! Wakes a thread that sleeps in `poll`.

use crate::{Error, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// An eventfd. It is readable from `wake` until `reset`.
#[derive(Clone)]
pub(crate) struct FdWaker(Arc<EventFd>);

impl FdWaker {
    pub(crate) fn new() -> Result<Self> {
        let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self(Arc::new(fd.map_err(Error::cannot("make an eventfd"))?)))
    }

    pub(crate) fn wake(&self) {
        // It fails only when it has been written 2^64 times already.
        let _ = self.0.write(1);
    }

    pub(crate) fn reset(&self) {
        // It fails only when nobody has woken it.
        let _ = self.0.read();
    }
}

impl AsFd for FdWaker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
