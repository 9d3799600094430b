//! floodway's XDP program, embedded, and its loader.
//!
//! One [`Program`] serves every interface. Port 0 faces the terminals; RX queues are numbered through all ports.
//! The program's C source is in `bpf/`, and starts in `steer.bpf.c`.

mod forwarding;
mod fragment_table;
mod layout;
mod mapped_array;
mod policer;
mod program;
mod shared_state;
mod stations;

pub use forwarding::ForwardingMaps;
pub use layout::{MAX_PORTS, WINDOW_UNIT_BYTES};
pub use libbpf_rs::Error;
pub use policer::{BackendPolicer, WindowCounts};
pub use program::{AttachMode, Attachment, Program, XdpVerdict};
pub use shared_state::SharedState;
pub use stations::{Station, Stations};
