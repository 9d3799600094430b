//! The real worker loop and AF_XDP transport over rings in memory, where a NIC can do what a veth never does.
//!
//! Time is simulated, and delivery is judged by the frames that the backend's NIC sends. The models of drivers follow
//! their source code, and have not been compared with hardware.

mod buffer_sizes;
mod busy_polling;
mod held_frames;
mod rig;
mod rx_driver;
mod tx_driver;
mod tx_queue;
mod worker;
