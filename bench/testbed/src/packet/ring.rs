//! The TPACKET_V3 ring that a sink reads.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::c_void;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::Result;
use libc::{tpacket_block_desc, tpacket3_hdr};
use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use socket2::Socket;

use super::socket::{bind, packet_socket, set_packet_option};

const BLOCK_SIZE: usize = 128 << 10;
const BLOCKS: usize = 1024;
const RING_SIZE: NonZeroUsize = NonZeroUsize::new(BLOCK_SIZE * BLOCKS).unwrap();
/// The kernel hands over a block that is not full after about this long.
const BLOCK_TIMEOUT: Duration = Duration::from_millis(8);

/// The frame as it was on the wire. The kernel reports its outer tag apart.
fn with_tag<'a>(frame: &'a [u8], header: &tpacket3_hdr) -> Cow<'a, [u8]> {
    if header.tp_status & libc::TP_STATUS_VLAN_VALID == 0 {
        return frame.into();
    }
    let tag = [header.hv1.tp_vlan_tpid, header.hv1.tp_vlan_tci as u16].map(u16::to_be_bytes);
    [&frame[..12], tag.as_flattened(), &frame[12..]].concat().into()
}

/// The frames that the kernel has put in the ring so far, and those that found it full.
#[derive(Clone, Copy, Default)]
pub struct RingCounts {
    pub written: u64,
    pub dropped: u64,
}

pub struct PacketRing {
    socket: Socket,
    memory: NonNull<c_void>,
    next_block: usize,
    frames_read: u64,
    counts: RingCounts,
}

// SAFETY: the mapping belongs to the ring, not to a thread.
unsafe impl Send for PacketRing {}

impl PacketRing {
    /// Takes every frame that arrives on `interface`.
    pub fn open(interface: &str) -> Result<Self> {
        let socket = packet_socket()?;
        let layout = libc::tpacket_req3 {
            tp_block_size: BLOCK_SIZE as u32,
            tp_block_nr: BLOCKS as u32,
            tp_frame_size: BLOCK_SIZE as u32,
            tp_frame_nr: BLOCKS as u32,
            tp_retire_blk_tov: BLOCK_TIMEOUT.as_millis() as u32,
            tp_sizeof_priv: 0,
            tp_feature_req_word: 0,
        };
        set_packet_option(&socket, libc::PACKET_VERSION, &(libc::tpacket_versions::TPACKET_V3 as i32))?;
        set_packet_option(&socket, libc::PACKET_IGNORE_OUTGOING, &1_i32)?;
        set_packet_option(&socket, libc::PACKET_RX_RING, &layout)?;
        bind(&socket, interface, libc::ETH_P_ALL as u16)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks a free address.
        let memory = unsafe { mmap(None, RING_SIZE, access, MapFlags::MAP_SHARED, &socket, 0) }?;
        Ok(Self { socket, memory, next_block: 0, frames_read: 0, counts: RingCounts::default() })
    }

    /// Also takes frames for other hosts, until it is dropped.
    pub fn set_promiscuous(&self, interface: &str) -> Result<()> {
        let mr_ifindex = if_nametoindex(interface)?.cast_signed();
        let mr_type = libc::PACKET_MR_PROMISC as u16;
        let membership = libc::packet_mreq { mr_ifindex, mr_type, mr_alen: 0, mr_address: [0; 8] };
        set_packet_option(&self.socket, libc::PACKET_ADD_MEMBERSHIP, &membership)
    }

    /// Visits the frames of the next block with their times of arrival. False if the kernel still holds that block.
    pub fn read_block(&mut self, mut visit: impl FnMut(&[u8], u64)) -> bool {
        // SAFETY: the block lies in the mapping, and its status is an aligned word that both sides use atomically.
        let (block, status) = unsafe {
            let block = self.memory.cast::<u8>().add(self.next_block * BLOCK_SIZE);
            let status = block.add(offset_of!(tpacket_block_desc, hdr.bh1.block_status));
            (block, AtomicU32::from_ptr(status.cast().as_ptr()))
        };
        if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
            return false;
        }
        // SAFETY: the block is ours until its status is reset, and the kernel's offsets are aligned and stay in it.
        unsafe {
            let contents = block.cast::<tpacket_block_desc>().read().hdr.bh1;
            let mut entry = block.add(contents.offset_to_first_pkt as usize);
            for _ in 0..contents.num_pkts {
                let header = entry.cast::<tpacket3_hdr>().as_ref();
                let frame = NonNull::slice_from_raw_parts(entry.add(header.tp_mac.into()), header.tp_snaplen as usize);
                let arrived = u64::from(header.tp_sec) * 1_000_000_000 + u64::from(header.tp_nsec);
                visit(&with_tag(frame.as_ref(), header), arrived);
                entry = entry.add(header.tp_next_offset as usize);
            }
            self.frames_read += u64::from(contents.num_pkts);
        }
        status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
        self.next_block = (self.next_block + 1) % BLOCKS;
        true
    }

    pub fn frames_read(&self) -> u64 {
        self.frames_read
    }

    pub fn counts(&mut self) -> Result<RingCounts> {
        let mut stats = libc::tpacket_stats_v3 { tp_packets: 0, tp_drops: 0, tp_freeze_q_cnt: 0 };
        let socket = self.socket.as_raw_fd();
        let mut size = size_of_val(&stats) as libc::socklen_t;
        // SAFETY: the kernel writes at most `size` bytes to `news`.
        Errno::result(unsafe {
            libc::getsockopt(socket, libc::SOL_PACKET, libc::PACKET_STATISTICS, (&raw mut stats).cast(), &mut size)
        })?;
        self.counts.written += u64::from(stats.tp_packets - stats.tp_drops);
        self.counts.dropped += u64::from(stats.tp_drops);
        Ok(self.counts)
    }
}

impl Drop for PacketRing {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no frame is borrowed beyond `read_block`.
        let _ = unsafe { munmap(self.memory, RING_SIZE.get()) };
    }
}
