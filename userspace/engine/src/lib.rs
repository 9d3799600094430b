//! floodway's pool, chains, rules, thresholds, arbiter, pace, sweep policy and account.
//!
//! Nothing here does I/O, reads a clock or starts a thread. Frames and time (nanoseconds since 1970) are arguments,
//! so the gateway, `replay`, the simulations and the benchmark all drive the same [`Pipeline`].
//!
//! A module imports only from the rows below its own:
//!
//! | modules | job |
//! | --- | --- |
//! | `pipeline` | One worker's path: classify, hand off, admit, dequeue, complete. |
//! | `engine` | One backend's policy: admission, dequeuing, sweeping, expiry and closing. |
//! | `forward` | Choosing a server, judging its health, and the flows that its replies follow. |
//! | `reassembly` | IP fragments that wait for the rest of their datagram. |
//! | `sweep` | Batches, and the engine's side of the spool. |
//! | `queue`, `route`, `rules` | Where messages wait; their backend and source; their priority. |
//! | `pool` | Frames. |
//! | `account`, `class` | What became of each message, and where it belongs. |
//! | `auto_rate` | Learning a server's rate from its replies. |
//! | `packet`, `settings` | Headers, fragments and checksums; the configuration. |
//! | `direction`, `limits`, `message_buffer`, `set` | Small types and constants. |

mod account;
mod auto_rate;
mod class;
mod direction;
mod engine;
pub mod forward;
mod limits;
mod message_buffer;
mod packet;
mod pipeline;
mod pool;
mod queue;
mod reassembly;
mod route;
pub mod rules;
mod set;
pub mod settings;
mod sweep;

pub use account::{Account, Reason, Snapshot, SourceAccount, TopTerminal};
pub use auto_rate::{Outcome, PaceReport, PaceState, Ticket};
pub use direction::{Direction, PerDirection};
pub use engine::{Engine, Loss};
pub use limits::{
    BATCH, BUCKETS, FRAME_SIZE, HEADROOM, MAX_BACKENDS, MAX_JUMBO, MAX_MESSAGE, MAX_PARTS, MAX_PRIORITIES, MAX_SOURCES,
    MAX_WORKERS, REPLY_MAC, UNRANKED_PARTS,
};
pub use message_buffer::MessageBuffer;
pub use packet::{
    DatagramKey, Envelope, Fragment, LinkHeader, NO_LINK, NotADatagram, Packet, Transaction, ethernet_frames,
    finish_checksum, join_fragments,
};
pub use pipeline::{EarlyDrops, FirstFragmentFate, Layout, Pipeline, UnsteeredDatagrams};
pub use pool::{Frame, FrameCache, IdleFrames, Memory, Message, MessagePart, PartList};
pub use queue::{Gate, GateCandidate, GateVerdict, LANES, MAIN_LANE, Origin, PaidUntil, QUANTUM, UnrankedPace, floor};
pub use reassembly::{REASSEMBLY_FRAMES, REASSEMBLY_TIMEOUT};
pub use route::{PassReason, Router, SteerDecision};
pub use set::{BackendSet, BitSet, LaneSet, PrioritySet, WorkerSet};
pub use settings::{Inhibit, Rate, RateRange};
pub use sweep::batch;
