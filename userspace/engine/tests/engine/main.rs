//! Seeded tests of the engine through its public interface, on a simulated clock and disk.

mod allocation;
mod auto_rate;
mod disk;
mod fairness;
mod forward;
#[path = "../../../../bench/testbed/src/packet/fragments.rs"]
mod fragmenter;
mod fragments;
mod frames;
mod lanes;
mod model;
mod pace;
mod ram;
mod rig;
mod server_model;
mod simulation;
mod sweep;
mod sweep_random;
mod transactions;
mod wire;
mod workers;
