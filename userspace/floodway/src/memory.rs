//! The UMEM as the engine sees it.
#![allow(unsafe_code)]

use af_xdp::{ChunkSize, Descriptor, Umem};
use floodway_engine::rules::Tables;
use floodway_engine::settings::Settings;
use floodway_engine::{FRAME_SIZE, Frame, Layout, Memory, Message};
use std::sync::Arc;

/// A worker's classifier and engines, with their frames in a UMEM.
pub type Pipeline = floodway_engine::Pipeline<UmemView>;

/// One worker's access to the frames that it owns.
pub struct UmemView(Arc<Umem>);

impl Memory for UmemView {
    #[inline]
    fn frame<'a>(&'a self, frame: &'a Frame) -> &'a [u8; FRAME_SIZE] {
        // SAFETY: a frame has one handle, which is borrowed here, so neither the kernel nor another worker writes it.
        unsafe { &*self.0.frame(frame.index()) }
    }

    #[inline]
    fn frame_mut<'a>(&'a mut self, frame: &'a mut Frame) -> &'a mut [u8; FRAME_SIZE] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { &mut *self.0.frame(frame.index()) }
    }
}

impl UmemView {
    pub(crate) fn umem(&self) -> &Arc<Umem> {
        &self.0
    }

    /// Takes back the frame that the kernel put a packet in, and starts fetching its headers.
    ///
    /// # Safety
    /// As for [`Frame::reclaim`].
    #[inline]
    pub unsafe fn received(&self, packet: Descriptor) -> Message {
        self.0.prefetch(packet.address);
        Message {
            // SAFETY: the caller vouches for it.
            frame: unsafe { self.reclaim(packet.address) },
            start: (packet.address % FRAME_SIZE as u64) as u16,
            len: packet.len as u16,
        }
    }

    #[inline]
    pub(crate) fn prefetch(&self, message: &Message) {
        self.0.prefetch(self.0.chunk_size().address(message.frame.index()) + u64::from(message.start));
    }

    /// # Safety
    /// As for [`Frame::reclaim`].
    #[inline]
    pub(crate) unsafe fn reclaim(&self, address: u64) -> Frame {
        // SAFETY: the caller vouches for it.
        unsafe { Frame::reclaim(self.0.chunk_size().index(address)) }
    }

    /// Gives a message to a ring.
    #[inline]
    pub(crate) fn lend(&self, message: Message) -> Descriptor {
        let frame = self.0.chunk_size().address(message.frame.lend());
        Descriptor { address: frame + u64::from(message.start), len: message.len.into(), is_continued: false }
    }
}

/// Makes the UMEM for a layout, and a pipeline for each of its workers. Needs no privileges.
///
/// ```compile_fail,E0133
/// # fn forge(config: floodway::Config, layout: floodway_engine::Layout) {
/// floodway::memory::pipelines(&config.settings, &layout, &config.rules.compile().into());
/// # }
/// ```
///
/// # Safety
/// These pipelines and their views are given only frames of their own pool. A frame of another has the same index as
/// one of theirs, which may be in use.
pub unsafe fn pipelines(
    settings: &Settings,
    layout: &Layout,
    tables: &Arc<Tables>,
) -> crate::Result<(Arc<Umem>, Vec<Pipeline>)> {
    // SAFETY: the caller vouches for it.
    unsafe { pipelines_in_chunks(settings, layout, tables, ChunkSize::Small) }
}

/// # Safety
/// As for [`pipelines`].
pub(crate) unsafe fn pipelines_in_chunks(
    settings: &Settings,
    layout: &Layout,
    tables: &Arc<Tables>,
    chunk_size: ChunkSize,
) -> crate::Result<(Arc<Umem>, Vec<Pipeline>)> {
    let frames = layout.frames(settings);
    let umem = Umem::new(frames, chunk_size)
        .map_err(crate::Error::cannot(format!("get memory for {frames} frames (lower `pool.frames`)")))?;
    let umem = Arc::new(umem);
    Ok((umem.clone(), Pipeline::all(settings, layout, tables, || UmemView(umem.clone()))))
}
