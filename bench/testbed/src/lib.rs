//! Private networks, a load generator and a sink for floodway's tests and benchmarks.
//!
//! ```no_run
//! use floodway_testbed::{Class, Load, Sink, Testbed};
//!
//! let testbed = Testbed::new()?;
//! let sink = Sink::start(&testbed.backend)?;
//! let mix = [Class::new(0, "ALARM"), Class { weight: 99, ..Class::new(1, "status") }];
//! let sent = Load { rate: Some(100_000), count: 50_000, ..Load::new(mix) }.run(&testbed.terminals)?;
//! sink.wait_for(sent.total())?;
//! assert_eq!(sink.finish()?.class(0).received, sent.class(0));
//! # anyhow::Ok(())
//! ```

mod account;
mod batch;
mod client;
mod frames;
mod gateway;
mod guest;
mod headers;
mod load;
mod namespace;
mod network;
mod process;
mod ring;
mod sender;
mod service;
mod sink;
mod stamp;
mod tally;
mod tap;
mod task;

pub use account::{Account, Flow};
pub use client::Client;
pub use gateway::Gateway;
pub use guest::Cable;
pub use load::{Class, Load, Sent};
pub use namespace::Namespace;
pub use network::{BACKEND, BRIDGE, End, GATEWAY, Host, Link, TERMINAL, TO_BACKEND, TO_TERMINALS, Testbed};
pub use process::{Process, output_of};
pub use service::{Habit, Listener, Service};
pub use sink::Sink;
pub use stamp::STAMP_SIZE;
pub use tally::{Arrivals, Latencies, Received};
pub use tap::Tap;
pub use task::{Task, pin, setting, wait_until};
