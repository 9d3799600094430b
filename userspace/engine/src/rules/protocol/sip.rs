//! A SIP message's Request-URI and headers (RFC 3261, 7). A line counts only if its end is there.

mod lines;

pub(in crate::rules) use lines::{Initials, Lines};

use super::hash_name;
use crate::rules::layout::{MAX_BLANKS, MAX_ELEMENTS, SearchPattern};
use lines::LOWER_CASE;
use memchr::{memchr, memchr_iter};

/// IANA's list of them.
const COMPACT_FORMS: [(u8, &str); 19] = [
    (b'a', "Accept-Contact"),
    (b'b', "Referred-By"),
    (b'c', "Content-Type"),
    (b'd', "Request-Disposition"),
    (b'e', "Content-Encoding"),
    (b'f', "From"),
    (b'i', "Call-ID"),
    (b'j', "Reject-Contact"),
    (b'k', "Supported"),
    (b'l', "Content-Length"),
    (b'm', "Contact"),
    (b'o', "Event"),
    (b'r', "Refer-To"),
    (b's', "Subject"),
    (b't', "To"),
    (b'u', "Allow-Events"),
    (b'v', "Via"),
    (b'x', "Session-Expires"),
    (b'y', "Identity"),
];

/// Given either form of a header's name: the long one, and the compact one in lower case, or 0.
pub(in crate::rules) fn both_forms(name: &[u8]) -> (&[u8], u8) {
    let forms = COMPACT_FORMS.iter().map(|&(compact, long)| (long.as_bytes(), compact));
    let is_named =
        |&(long, compact): &(&[u8], u8)| name.eq_ignore_ascii_case(long) || name.eq_ignore_ascii_case(&[compact]);
    forms.into_iter().find(is_named).unwrap_or((name, 0))
}

/// The method and the URI of a first line, which may still have its carriage return.
#[inline(always)]
fn request(line: &[u8]) -> Option<&[u8]> {
    line.strip_suffix(b"\r").unwrap_or(line).strip_suffix(b" SIP/2.0")
}

/// A hash of the user or the number in the Request-URI, without its parameters and its password.
#[inline(always)]
pub(super) fn user(payload: &[u8]) -> Option<u64> {
    let request = request(&payload[..memchr(b'\n', payload)?])?;
    let uri = request.iter().position(|&byte| byte == b' ')? + 1;
    let behind = |scheme: &[u8]| {
        let end = uri + scheme.len();
        request.get(uri..end)?.eq_ignore_ascii_case(scheme).then_some(end)
    };
    let (start, needs_host) = match behind(b"sip:").or_else(|| behind(b"sips:")) {
        Some(start) => (start, true),
        None => (behind(b"tel:")?, false),
    };
    let len = request[start..].iter().position(|byte| matches!(byte, b'@' | b';' | b':'));
    let end = len.map_or(request.len(), |len| start + len);
    // Without an `@`, what follows `sip:` is the host.
    (!needs_host || request[end..].contains(&b'@')).then(|| hash_name(payload, start..end, false))
}

/// What [`user`] gives for this one.
pub(in crate::rules) fn hash_user(user: &[u8]) -> u64 {
    hash_name(user, 0..user.len(), false)
}

/// Whether a header with this `name`, or this `compact` one, has `text` in a line of its value.
#[inline(always)]
pub(in crate::rules) fn has_header(
    payload: &[u8],
    lines: &Lines,
    name: &SearchPattern,
    compact: u8,
    text: &SearchPattern,
) -> bool {
    let initials = [name.text[0] | LOWER_CASE, compact];
    let may_be_it = |&start: &usize| initials.contains(&(payload[start] | LOWER_CASE));
    lines.starts().filter(may_be_it).any(|start| is_header_with(payload, start, name, compact, text))
}

/// The same for the header that starts at `start`.
#[inline(never)]
fn is_header_with(payload: &[u8], start: usize, name: &SearchPattern, compact: u8, text: &SearchPattern) -> bool {
    let Some(mut rest) = value_of(&payload[start..], name, compact) else { return false };
    while let Some(end) = memchr(b'\n', rest) {
        let is_found = text.is_in(&rest[..end]);
        rest = &rest[end + 1..];
        if is_found {
            return is_sip(payload) && has_few_lines(&payload[..payload.len() - rest.len()]);
        }
        // A value goes on in each line that starts with a blank.
        if !rest.first().is_some_and(is_blank) {
            break;
        }
    }
    false
}

/// The limit is there for XDP, where each line costs a step.
fn has_few_lines(bytes: &[u8]) -> bool {
    bytes.len() <= 2 * MAX_ELEMENTS || memchr_iter(b'\n', bytes).count() <= MAX_ELEMENTS
}

/// All that follows the colon, if the line has this header.
#[inline(always)]
fn value_of<'a>(line: &'a [u8], name: &SearchPattern, compact: u8) -> Option<&'a [u8]> {
    let behind_colon = |name_len: usize| {
        let blanks = line[name_len..].iter().take(MAX_BLANKS).take_while(|byte| is_blank(byte)).count();
        line[name_len + blanks..].strip_prefix(b":")
    };
    let long = if name.is_prefix_of(line) { behind_colon(name.len()) } else { None };
    long.or_else(|| if line.first()? | LOWER_CASE == compact { behind_colon(1) } else { None })
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn is_sip(payload: &[u8]) -> bool {
    payload.starts_with(b"SIP/2.0 ") || memchr(b'\n', payload).is_some_and(|end| request(&payload[..end]).is_some())
}
