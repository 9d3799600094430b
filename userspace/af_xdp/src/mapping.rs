//! An `mmap` that is undone on drop.

use std::io;
use std::os::fd::RawFd;

pub(crate) struct Mapping {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type never touches what is in it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn anonymous(len: usize, flags: libc::c_int) -> io::Result<Self> {
        Self::new(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags, -1, 0)
    }

    pub(crate) fn new(len: usize, flags: libc::c_int, fd: RawFd, offset: libc::off_t) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, fd, offset) };
        if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(Self { start: start.cast(), len }) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` gave, and whatever points into it keeps `self` alive.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}
