//! A RADIUS message's attributes (RFC 2865, 3 and 5).

use super::be16;
use crate::rules::layout::MAX_ELEMENTS;

const LENGTH_FIELD: usize = 2;
const HEADER: usize = 20;
/// An attribute's type and length.
const ATTRIBUTE_HEADER: usize = 2;

/// Whether some attribute of this type has a value that `is_wanted`.
/// A server discards a message whose attributes do not add up to its length, so such a message has none.
#[inline(always)]
pub(in crate::rules) fn has_attribute(payload: &[u8], attribute: u16, is_wanted: impl Fn(&[u8]) -> bool) -> bool {
    let Some(mut rest) = be16(payload, LENGTH_FIELD).and_then(|len| payload.get(HEADER..len)) else { return false };
    let mut is_found = false;
    for _ in 0..MAX_ELEMENTS {
        let &[kind, len, ..] = rest else { break };
        let Some(value) = rest.get(ATTRIBUTE_HEADER..len.into()) else { break };
        if u16::from(kind) == attribute {
            is_found = is_found || is_wanted(value);
        }
        rest = &rest[len.into()..];
    }
    is_found && rest.is_empty()
}
