//! The kernel's ends of a socket's four rings, played by the caller: a NIC for simulations and tests.

use crate::descriptor::Descriptor;
use crate::ring::{Consumer, Producer};
use crate::umem::{FRAME_SIZE, HEADROOM, Umem};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// How often a socket in memory would have made each system call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SystemCalls {
    pub poll: u32,
    pub sendto: u32,
    pub recvfrom: u32,
    pub napi_id_queries: u32,
}

/// What a socket in memory has in place of a descriptor.
#[derive(Default)]
pub(crate) struct SimulatedKernel {
    pub poll: AtomicU32,
    pub sendto: AtomicU32,
    pub recvfrom: AtomicU32,
    pub napi_id_queries: AtomicU32,
    pub has_napi_id: AtomicBool,
}

/// It does nothing by itself, so the caller decides how fast packets come, leave and are completed.
pub struct SimulatedNic {
    umem: Arc<Umem>,
    pub(crate) kernel: Arc<SimulatedKernel>,
    fill: Consumer<u64>,
    rx: Producer<libc::xdp_desc>,
    tx: Consumer<libc::xdp_desc>,
    completion: Producer<u64>,
    /// Fill slots whose frames have been received into.
    used_fill_slots: u32,
    /// The addresses of empty frames that have left the fill ring.
    held: VecDeque<u64>,
    /// The addresses of packets that are sent and not completed.
    in_flight: Vec<u64>,
    /// The start of a packet that is being sent from several frames.
    unfinished: Vec<u8>,
}

impl SimulatedNic {
    pub(crate) fn new(
        umem: Arc<Umem>,
        fill: Consumer<u64>,
        rx: Producer<libc::xdp_desc>,
        tx: Consumer<libc::xdp_desc>,
        completion: Producer<u64>,
    ) -> Self {
        let kernel = Arc::default();
        Self {
            umem,
            kernel,
            fill,
            rx,
            tx,
            completion,
            used_fill_slots: 0,
            held: VecDeque::new(),
            in_flight: Vec::new(),
            unfinished: Vec::new(),
        }
    }

    /// The socket's calls since this was last asked.
    pub fn take_calls(&mut self) -> SystemCalls {
        SystemCalls {
            poll: self.kernel.poll.swap(0, Relaxed),
            sendto: self.kernel.sendto.swap(0, Relaxed),
            recvfrom: self.kernel.recvfrom.swap(0, Relaxed),
            napi_id_queries: self.kernel.napi_id_queries.swap(0, Relaxed),
        }
    }

    /// Ties the socket to a NAPI instance.
    pub fn give_napi_id(&mut self) {
        self.kernel.has_napi_id.store(true, Relaxed);
    }

    /// Whether the driver waits to be asked before it looks at the fill ring again.
    pub fn set_needs_wake(&mut self, needs_wake: bool) {
        self.fill.set_needs_wakeup(needs_wake);
    }

    /// The same for the TX ring.
    pub fn set_needs_kick(&mut self, needs_kick: bool) {
        self.tx.set_needs_wakeup(needs_kick);
    }

    /// Copies a packet into as many frames of the fill ring as it takes. False if there are not enough, or there is no
    /// room, and a NIC would drop it.
    #[inline]
    pub fn receive(&mut self, packet: &[u8]) -> bool {
        let is_received = self.receive_keeping_fill_slot(packet);
        self.release_fill_slots();
        is_received
    }

    /// The first half of [`receive`](Self::receive). The kernel, too, publishes a packet before it frees the slot.
    #[inline]
    pub fn receive_keeping_fill_slot(&mut self, packet: &[u8]) -> bool {
        let buffers = packet.chunks(FRAME_SIZE - HEADROOM);
        let count = buffers.len() as u32;
        if self.fill.waiting() < self.used_fill_slots + count || self.rx.room() < count {
            return false;
        }
        for (buffer, number) in buffers.zip(1..) {
            let address = self.fill.peek(self.used_fill_slots).expect("that many wait");
            self.publish(address, buffer, number < count);
            self.used_fill_slots += 1;
        }
        true
    }

    /// Takes up to `most` frames out of the fill ring, as a zero-copy driver does ahead of time, and says how many.
    pub fn hold_frames(&mut self, most: u32) -> u32 {
        self.release_fill_slots();
        self.fill.pop(most, |address| self.held.push_back(address))
    }

    /// Copies a packet into a [held](Self::hold_frames) frame. False if there is no such frame or no room.
    pub fn receive_in_held_frame(&mut self, packet: &[u8]) -> bool {
        if self.rx.room() == 0 {
            return false;
        }
        let Some(address) = self.held.pop_front() else { return false };
        self.publish(address, packet, false);
        true
    }

    /// `address` has come from the fill ring, and is not used again.
    #[inline]
    fn publish(&mut self, address: u64, packet: &[u8], is_continued: bool) {
        // SAFETY: a frame of the fill ring is the device's until it is received, as `Socket::fill` requires.
        let frame = unsafe { &mut *self.umem.frame(self.umem.chunk_size().index(address)) };
        frame[HEADROOM..][..packet.len()].copy_from_slice(packet);
        self.rx.push([descriptor(address, packet.len() as u32, is_continued)].into_iter());
    }

    #[inline]
    pub fn release_fill_slots(&mut self) {
        self.fill.pop(std::mem::take(&mut self.used_fill_slots), drop);
    }

    /// Receives up to `most` packets that are in their frames already, as after DMA, and says how many.
    /// `len` takes a frame's index.
    #[inline]
    pub fn receive_in_place(&mut self, most: u32, len: impl Fn(u32) -> u32) -> u32 {
        self.release_fill_slots();
        let count = most.min(self.fill.waiting()).min(self.rx.room());
        let addresses = (0..count).map(|skipped| self.fill.peek(skipped).expect("that many wait"));
        self.rx.push(addresses.map(|address| descriptor(address, len(self.umem.chunk_size().index(address)), false)));
        self.fill.pop(count, drop)
    }

    /// Sends up to `most` descriptors of the TX ring, and says how many. `visit` takes each whole packet, with the index
    /// of its last frame.
    #[inline]
    pub fn transmit(&mut self, most: u32, mut visit: impl FnMut(u32, &[u8])) -> u32 {
        let room = self.completion.room() - self.in_flight.len() as u32;
        self.tx.pop(most.min(room), |packet| {
            let index = self.umem.chunk_size().index(packet.addr);
            // SAFETY: nothing writes a frame until it is completed, as `Socket::transmit` requires.
            let frame = unsafe { &*self.umem.frame(index) };
            let bytes = &frame[packet.addr as usize % FRAME_SIZE..][..packet.len as usize];
            if Descriptor::from(packet).is_continued {
                self.unfinished.extend_from_slice(bytes);
            } else if self.unfinished.is_empty() {
                visit(index, bytes);
            } else {
                self.unfinished.extend_from_slice(bytes);
                visit(index, &self.unfinished);
                self.unfinished.clear();
            }
            self.in_flight.push(packet.addr);
        })
    }

    /// Completes all that was sent.
    #[inline]
    pub fn complete(&mut self) {
        self.completion.push(self.in_flight.drain(..));
    }

    /// Asks `is_done` once for each packet that was sent, oldest first, and completes only those.
    pub fn complete_some(&mut self, mut is_done: impl FnMut() -> bool) {
        for address in self.in_flight.extract_if(.., |_| is_done()) {
            self.completion.push([address].into_iter());
        }
    }
}

#[inline]
fn descriptor(frame_address: u64, len: u32, is_continued: bool) -> libc::xdp_desc {
    Descriptor { address: frame_address + HEADROOM as u64, len, is_continued }.into()
}
