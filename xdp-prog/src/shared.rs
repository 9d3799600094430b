//! The memory that XDP and userspace both use. `steer.bpf.c` has the same structures.

use floodway_engine::{MAX_BACKENDS, MAX_PRIORITIES, MAX_WORKERS};
use memmap2::{MmapOptions, MmapRaw};
use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use zerocopy::FromBytes;

/// The terminals' interface, and one for each backend.
pub const MAX_PORTS: usize = 1 + MAX_BACKENDS;

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Port {
    pub ifindex: AtomicU32,
    pub first_queue: AtomicU32,
    pub queues: AtomicU32,
    /// The set of backends whose traffic is steered here.
    pub backends: AtomicU32,
}

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Shared {
    pub priorities: AtomicU32,
    pub any_from: AtomicU32,
    /// Sets of backends: those that take any address, those behind a bridge, and those that the kernel cannot reach.
    pub any_to: AtomicU32,
    pub bridged: AtomicU32,
    pub fail_closed: AtomicU32,
    /// The bridge has ports that are not floodway's.
    pub has_other_ports: AtomicU32,
    pub ports: [Port; MAX_PORTS],
    /// By direction, then backend: the MTU of the way out.
    pub mtu: [[AtomicU32; MAX_BACKENDS]; 2],
    /// When each worker last showed life, by `CLOCK_MONOTONIC`.
    pub pulse: [AtomicU64; MAX_WORKERS],
    pub backends_of_port: [AtomicU16; 1 << 16],
}

/// One RX queue. Its room is `limit - steered`, and each side writes only its own cache line.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Queue {
    /// Frames ever lent for reception, plus packets that were steered but never took one.
    pub limit: AtomicU32,
    pub shed_below: AtomicU32,
    pub worker: AtomicU8,
    /// By backend, the worker that the messages end up with.
    pub owner: [AtomicU8; MAX_BACKENDS],
    spare: [AtomicU8; 39],
    pub steered: AtomicU32,
    pub passed: [AtomicU64; 7],
    pub shed: [[AtomicU64; MAX_PRIORITIES]; MAX_BACKENDS],
}

/// A BPF array, mapped into this process. `T` is made of atomics, as XDP uses it at the same time.
pub(crate) struct Mapped<T> {
    map: MmapRaw,
    item: PhantomData<T>,
}

impl<T: FromBytes + Sync> Mapped<T> {
    pub(crate) fn new(map: &impl AsFd, items: usize) -> io::Result<Self> {
        Ok(Self {
            map: MmapOptions::new().len(items * size_of::<T>()).map_raw(map.as_fd().as_raw_fd())?,
            item: PhantomData,
        })
    }
}

impl<T: FromBytes + Sync> Deref for Mapped<T> {
    type Target = [T];

    #[inline]
    #[allow(unsafe_code)]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / size_of::<T>()) }
    }
}
