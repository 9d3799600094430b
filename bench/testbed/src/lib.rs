//! Private networks, a load generator and a sink for floodway's tests and benchmarks.
//!
//! ```no_run
//! use floodway_testbed::{TrafficClass, Load, Sink, Testbed};
//!
//! let testbed = Testbed::new()?;
//! let sink = Sink::start(&testbed.backend)?;
//! let mix = [TrafficClass::new(0, "ALARM"), TrafficClass { weight: 99, ..TrafficClass::new(1, "status") }];
//! let sent = Load { rate: Some(100_000), count: 50_000, ..Load::new(mix) }.run(&testbed.terminals)?;
//! sink.wait_for(sent.total())?;
//! assert_eq!(sink.finish()?.class(0).received, sent.class(0));
//! # anyhow::Ok(())
//! ```

mod gateway;
mod load;
mod network;
mod packet;
mod process;
mod sink;
mod stamp;
mod task;

pub use gateway::{FlowCounts, GatewayProcess, StatsSnapshot};
pub use load::{Load, SendReport, TrafficClass, UdpClient};
pub use network::{
    BACKEND, BRIDGE, Endpoint, GATEWAY, Host, LinkOptions, Namespace, NicPair, SERVERS_ROUTER, TERMINAL, TO_BACKEND,
    TO_TERMINALS, Testbed,
};
pub use packet::{Fragmenter, RawSocket};
pub use process::{Process, output_of};
pub use sink::{ArrivalStats, Latencies, ListeningSocket, ReadPattern, Sink, SinkReport, UdpService};
pub use stamp::{STAMP_SIZE, Stamp};
pub use task::{Task, pin, setting, wait_until};
