//! What DNS clients ask, and which answers they accept.

use std::net::SocketAddr;

use fastrand::Rng;

use crate::compare::dns::query;
use crate::compare::storm::clients::Protocol;

/// Fewer than unbound lets wait, so that all can be asked for at once.
const POPULAR_NAMES: u16 = 100;

pub enum Queries {
    /// Names that stay in the cache.
    Popular,
    /// A new name each time, which only the upstream knows.
    Random,
}

pub fn every_popular_name() -> Vec<Vec<u8>> {
    (0..POPULAR_NAMES).map(|name| query_for(name.into(), name)).collect()
}

/// The same `name` makes the same question.
fn query_for(name: u64, identifier: u16) -> Vec<u8> {
    let mut query = query(&mut Rng::with_seed(name));
    query[..2].copy_from_slice(&identifier.to_be_bytes());
    query
}

impl Protocol for Queries {
    fn request(&mut self, _from: SocketAddr, sequence: u32) -> Vec<u8> {
        let name = match self {
            Self::Popular => fastrand::u16(..POPULAR_NAMES).into(),
            Self::Random => fastrand::u64(..),
        };
        query_for(name, sequence as u16)
    }

    fn identifier(message: &[u8]) -> Option<u32> {
        Some(u16::from_be_bytes(*message.first_chunk()?).into())
    }

    /// NOERROR, with one record.
    fn is_success(_request: &[u8], answer: &[u8]) -> bool {
        matches!(answer, [_, _, _, flags, 0, 1, 0, 1, ..] if flags & 0x0f == 0)
    }
}
