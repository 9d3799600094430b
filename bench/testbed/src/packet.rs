//! AF_PACKET: sockets that send whole frames, and the ring that receives them.

mod fragments;
mod queue_selector;
mod raw_socket;
mod ring;
mod socket;

pub use fragments::Fragmenter;
pub use queue_selector::choose_queue_by_mark;
pub use raw_socket::RawSocket;
pub use ring::{PacketRing, RingCounts};
pub use socket::{bind, packet_socket, set_packet_option};
