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

// Each group imports only from those below it.
mod doctor;
mod gateway;
pub mod offline;

pub mod handler;

mod control;

pub mod config;

mod backend;

mod xdp;

mod worker;

mod plan;

mod transport;

mod clock;
mod drivers;
mod error;
mod host;
pub mod memory;
mod parse;
mod preset;
pub mod stats;
mod thread;

pub use config::{Config, RuleEdit};
pub use control::{Control, Request, RuleHits};
pub use doctor::doctor;
pub use error::{Error, Result};
pub use gateway::{Gateway, keep_needed_capabilities};
pub use handler::{Handler, Message};
pub use host::{Finding, Verdict};
