//! Presets, each backend's own priorities and rules, and `floodway init`.

mod backends;
mod captures;
mod editing;
mod fields;
mod init;
#[path = "../../../../bench/src/messages.rs"]
mod messages;
#[path = "../offline/mod.rs"]
mod offline;
mod ranking;
