//! A kernel-bypass gateway that lets urgent messages through any flood, and accounts for every message.
//!
//! Load a [`Config`], start a [`Gateway`] with it, and steer it through its [`Control`].

pub mod config;
mod error;
mod gateway;
mod host;
pub mod memory;
pub mod remote;
pub mod stats;

pub use config::Config;
pub use error::{Error, Result};
pub use gateway::{Control, Gateway, RuleEdit, RuleHits};
