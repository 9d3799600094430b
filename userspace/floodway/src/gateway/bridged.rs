//! Whether a message for a backend behind a bridge can arrive.
//!
//! A thread listens on the backends' ports, and tells each engine's owner of ICMP errors and of MAC addresses. The
//! owner's gate holds what is refused, and readdresses what has waited so long that its MAC address may be out of date.

mod fdb;
mod gate;
mod monitor;
mod probes;
mod requests;

pub(super) use gate::BridgeGate;
pub(super) use monitor::Monitor;
pub(super) use requests::Requests;
