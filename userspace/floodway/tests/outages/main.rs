//! What is counted as delivered has arrived, whatever fails. Receivers are real sockets, and their counts decide.

mod bridged;
mod disk;
mod health;
mod local;
mod rig;
mod services;
mod soak;
mod stuck;
mod upgrade;
