//! The packet socket that a load leaves through.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use anyhow::{Context, Result, ensure};
use libbpf_rs::libbpf_sys as bpf;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;

use crate::network::End;
use crate::process::output_of;
use crate::ring::{bind, packet_socket, set_packet_option};

pub struct Sender {
    socket: Socket,
    _queue_chooser: Option<OwnedFd>,
}

impl Sender {
    pub fn open(end: &End, queue: Option<u32>) -> Result<Self> {
        // With these on, the veth would hand over bursts unsplit and checksums unfinished.
        let offloads = ["tx", "off", "tx-udp-segmentation", "off"];
        output_of(end.namespace.command("ethtool").args(["--features", end.interface]).args(offloads))?;
        end.namespace.enter(|| {
            let socket = packet_socket()?;
            set_packet_option(&socket, libc::PACKET_VNET_HDR, &1_i32)?;
            // A queue downstream must not be able to block the sender, which would falsify load and latency.
            setsockopt(&socket, sockopt::SndBufForce, &(1 << 29))?;
            bind(&socket, end.interface, 0)?;
            let mut queue_chooser = None;
            if let Some(queue) = queue {
                ensure!(queue < end.link.queues, "no queue {queue}: the link has {}", end.link.queues);
                socket.set_mark(queue + 1)?;
                queue_chooser = Some(choose_queue_by_mark(end.interface).context("cannot aim a load at a queue")?);
            }
            Ok(Self { socket, _queue_chooser: queue_chooser })
        })
    }

    pub fn send(&self, headers: &[u8], payloads: &[u8]) -> Result<()> {
        match self.socket.send_vectored(&[IoSlice::new(headers), IoSlice::new(payloads)]) {
            // The interface counts what it drops, frame by frame.
            Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => Err(error).context("cannot send the load"),
            _ => Ok(()),
        }
    }
}

/// Until the returned link is closed, frames with mark n + 1 leave on queue n; unmarked ones go by their flow's hash.
/// A socket cannot ask for a queue, and tc's skbedit is missing from small kernels.
#[allow(unsafe_code)]
fn choose_queue_by_mark(interface: &str) -> Result<OwnedFd> {
    let instruction = |code: u32, destination, source, off, imm| bpf::bpf_insn {
        code: code as u8,
        _bitfield_1: bpf::bpf_insn::new_bitfield_1(destination, source),
        off,
        imm,
    };
    let (mark, queue_mapping, next_program) = (8, 12, -1);
    let code = [
        instruction(bpf::BPF_LDX | bpf::BPF_MEM | bpf::BPF_W, 2, 1, mark, 0),
        instruction(bpf::BPF_STX | bpf::BPF_MEM | bpf::BPF_W, 1, 2, queue_mapping, 0),
        instruction(bpf::BPF_ALU64 | bpf::BPF_MOV | bpf::BPF_K, 0, 0, 0, next_program),
        instruction(bpf::BPF_JMP | bpf::BPF_EXIT, 0, 0, 0, 0),
    ];
    let own = |descriptor: i32| match descriptor {
        ..0 => Err(io::Error::from_raw_os_error(-descriptor)),
        // SAFETY: the descriptor was just opened, and nothing else owns it.
        _ => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
    };
    let (kind, name, licence) = (bpf::BPF_PROG_TYPE_SCHED_CLS, c"queue_by_mark".as_ptr(), c"MIT".as_ptr());
    // SAFETY: the strings end in NUL, the count is that of `code`, and the options may be null.
    let program =
        own(unsafe { bpf::bpf_prog_load(kind, name, licence, code.as_ptr(), code.len() as _, ptr::null_mut()) })?;
    let index = if_nametoindex(interface)?.cast_signed();
    // SAFETY: the options may be null, and the rest are plain numbers.
    Ok(own(unsafe { bpf::bpf_link_create(program.as_raw_fd(), index, bpf::BPF_TCX_EGRESS, ptr::null()) })?)
}
