//! The spool through its public interface, on real files.

mod crash;
mod damage;
mod deletion;
mod disk;
mod fixture;
mod fuzz;
mod log;
mod model;
mod mount;
mod opening;
mod panics;
mod read_only;
mod recall;
mod rig;
mod room;
