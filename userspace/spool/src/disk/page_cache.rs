//! Hints to the kernel's page cache, so that a backlog passes through it without filling it.

use std::fs::File;

use nix::fcntl::PosixFadviseAdvice::{self, POSIX_FADV_DONTNEED, POSIX_FADV_RANDOM, POSIX_FADV_WILLNEED};

/// The step in which the page cache is filled ahead of reads and emptied behind them.
const CHUNK: u64 = 2 << 20;

/// A length of 0 means to the end of the file.
fn advise(file: &File, offset: u64, len: u64, advice: PosixFadviseAdvice) {
    // Only a hint: nothing depends on it.
    let _ = nix::fcntl::posix_fadvise(file, offset as _, len as _, advice);
}

/// Drops the chunks that end between two offsets. Returns whether there were any.
pub fn drop_chunks(file: &File, from: u64, to: u64) -> bool {
    let from = from - from % CHUNK;
    let to = to - to % CHUNK;
    if from < to {
        advise(file, from, to - from, POSIX_FADV_DONTNEED);
    }
    from < to
}

pub fn drop_file(file: &File) {
    advise(file, 0, 0, POSIX_FADV_DONTNEED);
}

pub fn read_ahead(file: &File, from: u64) {
    advise(file, from, 2 * CHUNK, POSIX_FADV_WILLNEED);
}

pub fn disable_read_ahead(file: &File) {
    advise(file, 0, 0, POSIX_FADV_RANDOM);
}
