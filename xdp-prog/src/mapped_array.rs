//! A BPF array, mapped into this process.

use memmap2::{MmapOptions, MmapRaw};
use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use zerocopy::FromBytes;

/// `T` is made of atomics, as XDP uses it at the same time.
pub(crate) struct MappedArray<T> {
    map: MmapRaw,
    item: PhantomData<T>,
}

impl<T: FromBytes + Sync> MappedArray<T> {
    pub(crate) fn new(map: &impl AsFd, items: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(items * size_of::<T>()).map_raw(map.as_fd().as_raw_fd())?;
        Ok(Self { map, item: PhantomData })
    }
}

impl<T: FromBytes + Sync> Deref for MappedArray<T> {
    type Target = [T];

    #[inline]
    #[allow(unsafe_code)]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / size_of::<T>()) }
    }
}
