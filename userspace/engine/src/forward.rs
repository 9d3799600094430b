//! Forwarding to servers by address: which server gets a message, whether a server lives, and where replies go.

mod balance;
mod flows;
mod liveness;
mod ports;

pub use balance::{Balance, Balancer, Choice, GENTLE_START, Member, ServerState};
pub use flows::{Flow, FlowTable, ReplySource, ServerActivity, SourceAddress};
pub use liveness::{Evidence, HoldDown, Liveness, LivenessVerdict};
pub use ports::{PortAllocator, PortAssignment, PortSet, UNANSWERED_TIMEOUT};
