//! Whether a NetFlow v9 (RFC 3954) or IPFIX (RFC 7011) message has a template in any of its sets.

use super::be16;
use crate::rules::layout::MAX_ELEMENTS;

const SET_HEADER: usize = 4;

#[inline(always)]
pub(super) fn has_template(payload: &[u8]) -> bool {
    find_template(payload).is_some()
}

#[inline(always)]
fn find_template(payload: &[u8]) -> Option<()> {
    // The id after that of a template set is that of an options template set.
    let (header, template_id) = match be16(payload, 0)? {
        9 => (20, 0),
        10 if be16(payload, 2)? == payload.len() => (16, 2),
        _ => return None,
    };
    let mut sets = payload.get(header..)?;
    for _ in 0..MAX_ELEMENTS {
        let len = be16(sets, 2).filter(|&len| len >= SET_HEADER)?;
        let rest = sets.get(len..)?;
        if be16(sets, 0)? & !1 == template_id {
            return Some(());
        }
        sets = rest;
    }
    None
}
