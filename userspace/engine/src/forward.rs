//! Forwarding to servers by address: which server gets a message, whether a server lives, and where replies go.

mod activity;
mod balance;
mod flows;
mod liveness;
mod ports;

pub use activity::{PortEvent, ServerActivity};
pub use balance::{Balance, Balancer, Choice, GENTLE_START, Member, ServerState};
pub use flows::{Flow, FlowTable, ReplySource, SourceAddress};
pub use liveness::{Evidence, HoldDown, Liveness, LivenessVerdict, WATCHED_PORTS};
pub use ports::{PortAllocator, PortAssignment, PortSet, UNANSWERED_TIMEOUT};
