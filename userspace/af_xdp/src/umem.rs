//! The memory that holds frames.

use crate::mapping::Mapping;
use std::io;

/// The size of a frame: the least that the kernel takes.
pub const FRAME_SIZE: usize = 2048;
/// The kernel starts a received packet this far into its frame.
pub const HEADROOM: usize = 256;
const HUGE_PAGE: usize = 2 << 20;

/// The room that each frame takes in a [`Umem`]. Only its first [`FRAME_SIZE`] bytes are ever read here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChunkSize {
    Small = 11,
    /// For drivers that round their buffers down to whole KiB, and would receive only 1,024 bytes into a small one.
    Large = 12,
}

impl ChunkSize {
    #[inline]
    pub const fn bytes(self) -> usize {
        1 << self as u32
    }

    /// Where the frame with this index starts.
    #[inline]
    pub fn address(self, index: u32) -> u64 {
        u64::from(index) << self as u32
    }

    /// The frame that an address lies in.
    #[inline]
    pub fn index(self, address: u64) -> u32 {
        (address >> self as u32) as u32
    }
}

/// What backs a [`Umem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pages {
    /// Reserved huge pages (`vm.nr_hugepages`).
    Huge,
    /// Ordinary memory, which the kernel was asked to back with transparent huge pages.
    Transparent,
    /// Ordinary memory, on a kernel without transparent huge pages.
    Small,
}

/// Frames that userspace and the kernel share. Making one needs no privileges.
pub struct Umem {
    pub(crate) mapping: Mapping,
    pages: Pages,
    chunk_size: ChunkSize,
}

impl Umem {
    /// Room for at least `frames` frames, on the largest pages that can be had.
    pub fn new(frames: u32, chunk_size: ChunkSize) -> io::Result<Self> {
        let len = (frames as usize * chunk_size.bytes()).next_multiple_of(HUGE_PAGE);
        if let Ok(mapping) = Mapping::anonymous(len, libc::MAP_HUGETLB) {
            return Ok(Self { mapping, pages: Pages::Huge, chunk_size });
        }
        let mapping = Mapping::anonymous(len, 0)?;
        // SAFETY: advice on our own mapping changes none of its contents.
        let advised = unsafe { libc::madvise(mapping.start.cast(), len, libc::MADV_HUGEPAGE) } == 0;
        Ok(Self { mapping, pages: if advised { Pages::Transparent } else { Pages::Small }, chunk_size })
    }

    pub fn pages(&self) -> Pages {
        self.pages
    }

    #[inline]
    pub fn chunk_size(&self) -> ChunkSize {
        self.chunk_size
    }

    /// How many frames it has room for.
    pub fn frames(&self) -> usize {
        self.size() / self.chunk_size.bytes()
    }

    /// The size in bytes, all of which a socket locks in memory.
    pub fn size(&self) -> usize {
        self.mapping.len
    }

    /// The frame with this index. Only its owner may follow the pointer.
    ///
    /// # Panics
    /// If there is no such frame.
    #[inline]
    pub fn frame(&self, index: u32) -> *mut [u8; FRAME_SIZE] {
        let address = self.chunk_size.address(index) as usize;
        assert!(address < self.mapping.len);
        self.mapping.start.wrapping_add(address).cast()
    }

    /// Starts fetching the cache line at `address`.
    #[inline]
    pub fn prefetch(&self, address: u64) {
        let line = self.mapping.start.wrapping_add(address as usize);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing and cannot fault.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
