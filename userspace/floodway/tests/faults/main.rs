//! The gateway on awkward frames and failing links, across restarts, and (under `scripts/vm`) on real drivers.

mod frames;
mod guest;
mod links;
mod restarts;
mod rig;
mod soak;
