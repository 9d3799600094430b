//! UMEM, rings and sockets for Linux's AF_XDP.
//!
//! One [`Umem`] can serve sockets on several devices, and frames are named by their byte address in it, so a frame
//! received on one interface leaves on another without a copy. The crate loads no XDP program.
#![allow(unsafe_code)]

mod descriptor;
mod mapping;
mod ring;
mod simulated;
mod socket;
mod umem;

pub use descriptor::Descriptor;
pub use simulated::{SimulatedNic, SystemCalls};
pub use socket::{BindMode, KickResult, RingSizes, Socket, XskCounters};
pub use umem::{ChunkSize, FRAME_SIZE, HEADROOM, Pages, Umem};

/// Turns a system call's `-1` into its error.
fn check(result: libc::c_int) -> std::io::Result<libc::c_int> {
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}
