//! Holds the XDP program, in the real kernel, and the engine's classifier to each other and to a plain reading of the rules.

#[path = "../../../bench/testbed/src/packet/fragments.rs"]
mod fragmenter;
mod fragments;
#[path = "../../../bench/src/messages.rs"]
mod messages;
mod naive;
mod policing;
mod protocol_cases;
mod protocols;
#[path = "../../../userspace/engine/tests/engine/ram.rs"]
mod ram;
mod rig;
mod rules;
mod steering;
#[path = "../../../userspace/engine/tests/engine/wire.rs"]
mod wire;
