//! The kernel's ends of a socket's four rings, played by the caller: a NIC for simulations and tests.

use crate::ring::{Consumer, Producer};
use crate::umem::{FRAME_SIZE, HEADROOM, Umem};
use std::sync::Arc;

/// It does nothing by itself, so the caller decides how fast packets come, leave and are completed.
pub struct SimulatedNic {
    umem: Arc<Umem>,
    fill: Consumer<u64>,
    rx: Producer<libc::xdp_desc>,
    tx: Consumer<libc::xdp_desc>,
    completion: Producer<u64>,
    /// Fill slots whose frames have been received into.
    used_fill_slots: u32,
    /// The addresses of packets that are sent and not completed.
    in_flight: Vec<u64>,
}

impl SimulatedNic {
    pub(crate) fn new(
        umem: Arc<Umem>,
        fill: Consumer<u64>,
        rx: Producer<libc::xdp_desc>,
        tx: Consumer<libc::xdp_desc>,
        completion: Producer<u64>,
    ) -> Self {
        Self { umem, fill, rx, tx, completion, used_fill_slots: 0, in_flight: Vec::new() }
    }

    /// Copies a packet into a frame of the fill ring. False if there is no frame or no room, and a NIC would drop it.
    #[inline]
    pub fn receive(&mut self, packet: &[u8]) -> bool {
        let is_received = self.receive_keeping_fill_slot(packet);
        self.release_fill_slots();
        is_received
    }

    /// The first half of [`receive`](Self::receive). The kernel, too, publishes a packet before it frees the slot.
    #[inline]
    pub fn receive_keeping_fill_slot(&mut self, packet: &[u8]) -> bool {
        let Some(address) = self.fill.peek(self.used_fill_slots).filter(|_| self.rx.room() > 0) else { return false };
        // SAFETY: a frame in the fill ring is the device's, as `Socket::fill` requires.
        let frame = unsafe { &mut *self.umem.frame(self.umem.chunk_size().index(address)) };
        frame[HEADROOM..][..packet.len()].copy_from_slice(packet);
        self.rx.push([descriptor(address, packet.len() as u32)].into_iter());
        self.used_fill_slots += 1;
        true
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
        self.rx.push(addresses.map(|address| descriptor(address, len(self.umem.chunk_size().index(address)))));
        self.fill.pop(count, drop)
    }

    /// Sends up to `most` packets of the TX ring, and says how many. `visit` takes a frame's index and its packet.
    #[inline]
    pub fn transmit(&mut self, most: u32, mut visit: impl FnMut(u32, &[u8])) -> u32 {
        let room = self.completion.room() - self.in_flight.len() as u32;
        self.tx.pop(most.min(room), |packet| {
            let index = self.umem.chunk_size().index(packet.addr);
            // SAFETY: nothing writes a frame until it is completed, as `Socket::transmit` requires.
            let frame = unsafe { &*self.umem.frame(index) };
            visit(index, &frame[packet.addr as usize % FRAME_SIZE..][..packet.len as usize]);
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
fn descriptor(frame_address: u64, len: u32) -> libc::xdp_desc {
    libc::xdp_desc { addr: frame_address + HEADROOM as u64, len, options: 0 }
}
