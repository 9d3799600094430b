//! A tc program that lets a socket choose the transmit queue of its frames.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{io, ptr};

use anyhow::Result;
use libbpf_rs::libbpf_sys as bpf;
use nix::net::if_::if_nametoindex;

/// Until the returned link is closed, frames with mark n + 1 leave on queue n; unmarked ones go by their flow's hash.
/// A socket cannot ask for a queue, and tc's skbedit is missing from small kernels.
#[allow(unsafe_code)]
pub fn choose_queue_by_mark(interface: &str) -> Result<OwnedFd> {
    let instruction = |code: u32, destination, source, off, imm| bpf::bpf_insn {
        code: code as u8,
        _bitfield_1: bpf::bpf_insn::new_bitfield_1(destination, source),
        off,
        imm,
    };
    // Offsets in `struct __sk_buff`.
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
