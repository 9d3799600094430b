//! The packet socket that a load leaves through.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use anyhow::{Context, Result, ensure};
use libbpf_rs::libbpf_sys as bpf;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;

use crate::batch::{Batch, Sender};
use crate::headers::Headers;
use crate::network::{End, Host};
use crate::process::output_of;
use crate::ring::{bind, packet_socket, set_packet_option};

/// With these on, a veth would hand over batches unsplit and checksums unfinished.
const OFFLOADS: [&str; 2] = ["tx-checksum-ip-generic", "tx-udp-segmentation"];

pub struct PacketSender {
    end: End,
    socket: Socket,
    headers: Headers,
    _queue_chooser: Option<OwnedFd>,
}

impl PacketSender {
    pub fn open(end: &End, to: Host, queue: Option<u32>) -> Result<Self> {
        let interface = end.interface;
        let off = OFFLOADS.map(|offload| [offload, "off"]);
        let ethtool = |arguments: &[&str]| output_of(end.namespace.command("ethtool").args(arguments));
        if end.is_ours {
            ethtool(&[&["--features", interface], off.as_flattened()].concat())?;
        } else if end.describe()?["linkinfo"]["info_kind"] == "veth" {
            let features = ethtool(&["--show-features", interface])?;
            ensure!(
                OFFLOADS.iter().all(|offload| features.contains(&format!("{offload}: off"))),
                "{interface} is a veth, which leaves frames unfinished; first run: ethtool -K {interface} {}",
                off.as_flattened().join(" ")
            );
        }
        end.namespace.enter(|| {
            let socket = packet_socket()?;
            set_packet_option(&socket, libc::PACKET_VNET_HDR, &1_i32)?;
            // On veth a queue downstream must not be able to block the sender, which would falsify load and latency.
            // On a NIC only the line's own speed blocks it, which is better than overflowing the qdisc.
            if end.is_ours {
                setsockopt(&socket, sockopt::SndBufForce, &(1 << 29))?;
            }
            bind(&socket, interface, 0)?;
            let mut queue_chooser = None;
            if let Some(queue) = queue {
                ensure!(queue < end.link.queues, "no queue {queue}: the link has {}", end.link.queues);
                socket.set_mark(queue + 1)?;
                queue_chooser = Some(choose_queue_by_mark(interface).context("cannot aim a load at a queue")?);
            }
            Ok(Self { end: end.clone(), socket, headers: Headers::new(end.host, to), _queue_chooser: queue_chooser })
        })
    }
}

impl Sender for PacketSender {
    fn send(&mut self, batch: &Batch) -> Result<()> {
        match self.socket.send_vectored(&[IoSlice::new(self.headers.of(batch)?), IoSlice::new(&batch.payloads)]) {
            // The interface counts what it drops, frame by frame.
            Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => Err(error).context("cannot send the load"),
            _ => Ok(()),
        }
    }

    fn dropped(&self) -> Result<u64> {
        self.end.describe()?["stats64"]["tx"]["dropped"].as_u64().context("`ip link` printed no drop count")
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
    let mark = 8;
    let queue_mapping = 12;
    let next_program = -1;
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
    let kind = bpf::BPF_PROG_TYPE_SCHED_CLS;
    let name = c"queue_by_mark".as_ptr();
    let licence = c"MIT".as_ptr();
    // SAFETY: the strings end in NUL, the count is that of `code`, and the options may be null.
    let program =
        own(unsafe { bpf::bpf_prog_load(kind, name, licence, code.as_ptr(), code.len() as _, ptr::null_mut()) })?;
    let index = if_nametoindex(interface)?.cast_signed();
    // SAFETY: the options may be null, and the rest are plain numbers.
    Ok(own(unsafe { bpf::bpf_link_create(program.as_raw_fd(), index, bpf::BPF_TCX_EGRESS, ptr::null()) })?)
}
