//! A DNS message's first question (RFC 1035, 4.1.2).

use super::{be16, hash_name};
use crate::rules::layout::{MAX_DNS_LABEL, MAX_DNS_NAME};

const HEADER: usize = 12;
const QUESTION_COUNT: usize = 4;
/// The name's final zero, the type and the class.
const QUESTION_TAIL: usize = 5;

/// No byte beyond so many matters.
pub(in crate::rules) const REACH: usize = HEADER + MAX_DNS_NAME + QUESTION_TAIL;

struct Question {
    /// Where its name's final zero is.
    name_end: usize,
    labels: usize,
}

/// The first name has nothing before it to point to, so a compression pointer makes it malformed.
#[inline(always)]
fn question(payload: &[u8]) -> Option<Question> {
    be16(payload, QUESTION_COUNT).filter(|&count| count > 0)?;
    let name = &payload[..payload.len().min(REACH).checked_sub(QUESTION_TAIL - 1)?];
    let mut at = HEADER;
    let mut labels = 0;
    loop {
        match usize::from(*name.get(at)?) {
            0 => return Some(Question { name_end: at, labels }),
            len @ ..=MAX_DNS_LABEL => at += 1 + len,
            _ => return None,
        }
        labels += 1;
    }
}

#[inline(always)]
pub(super) fn question_type(payload: &[u8]) -> Option<u64> {
    Some(be16(payload, question(payload)?.name_end + 1)? as u64)
}

/// A hash of the name's last `labels` labels.
#[inline(always)]
pub(super) fn zone(payload: &[u8], labels: usize) -> Option<u64> {
    let question = question(payload)?;
    let mut start = HEADER;
    for _ in 0..question.labels.checked_sub(labels)? {
        start += 1 + usize::from(payload[start]);
    }
    Some(hash_name(payload, start..question.name_end, true))
}

/// What [`zone`] gives for every name in the zone with these labels.
pub(in crate::rules) fn hash_zone(labels: &[Vec<u8>]) -> u64 {
    let name: Vec<u8> = labels.iter().flat_map(|label| [&[label.len() as u8], &label[..]].concat()).collect();
    hash_name(&name, 0..name.len(), true)
}
