//! Forwarding to servers by address, across routed network namespaces, to real servers and real sockets.

mod auto_rate;
mod balance;
mod floods;
mod mistakes;
#[path = "../offline/mod.rs"]
mod offline;
mod presets;
mod protocols;
mod replies;
mod rig;
mod routes;
mod rsyslog;
mod syslog;
