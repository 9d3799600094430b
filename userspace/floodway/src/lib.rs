//! A kernel-bypass gateway that lets urgent messages through any flood, and accounts for every message.
//!
//! Load a [`Config`], start a [`Gateway`] with it, and steer it through its [`Control`]. An application can be the
//! backend itself, as a [`Handler`]:
//!
//! ```no_run
//! use floodway::{Config, Gateway, Message};
//!
//! let config = Config::builder().listen("127.0.0.1:7".parse()?).handler("echo").priority("all").build()?;
//! Gateway::with_handler(config, |message: Message| _ = message.reply(message.payload()))?.wait()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod config;
mod error;
mod gateway;
pub mod handler;
mod host;
pub mod memory;
#[cfg(feature = "nats")]
mod nats;
pub mod remote;
pub mod stats;

pub use config::Config;
pub use error::{Error, Result};
pub use gateway::{Control, Finding, Gateway, RuleEdit, RuleHits, Verdict, doctor};
pub use handler::{Handler, Message};
pub use host::keep_needed_capabilities;
