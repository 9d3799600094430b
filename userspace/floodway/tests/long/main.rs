//! Fragments, jumbo frames and what cannot be ranked, on the real kernel.

#[cfg(feature = "nats")]
#[path = "../broker/mod.rs"]
mod broker;
mod floods;
mod others;
mod reassembly;
mod rig;
mod waiting;
