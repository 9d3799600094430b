//! The frames that hold messages: who owns each, what is in it, and which are idle.

mod cache;
mod chain;
mod frame;
mod idle;
mod metadata;
mod parts;

pub use cache::{FrameCache, IdleFrames};
pub use frame::{Frame, Memory, Message};
pub use parts::{MessagePart, PartList};

pub(crate) use cache::{MAX_CACHED, Pool};
pub(crate) use chain::Chain;
pub(crate) use metadata::{FrameMetaTable, FrameMetaView, MessageSize};
