//! A SIP message's Request-URI and headers (RFC 3261, 7). A line counts only if its end is there.

mod lines;

pub(in crate::rules) use lines::Lines;

use super::hash_name;
use crate::rules::layout::{MAX_BLANKS, SearchPattern};
use lines::LOWER_CASE;
use memchr::memchr;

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
    let is_it = |at: usize| is_header_with(payload, &lines.ends()[at..], name, compact, text);
    lines.any_next([name.text[0] | LOWER_CASE, compact], is_it) && is_sip(&payload[..lines.ends()[0].into()])
}

/// The same for the header in the line that follows the first of these `ends`.
#[inline(never)]
fn is_header_with(payload: &[u8], ends: &[u16], name: &SearchPattern, compact: u8, text: &SearchPattern) -> bool {
    let mut lines = ends.array_windows().map(|&[before, end]| &payload[usize::from(before) + 1..end.into()]);
    let Some(value) = lines.next().and_then(|line| value_of(line, name, compact)) else { return false };
    // A value goes on in each line that starts with a blank.
    text.is_in(value) || lines.take_while(|line| line.first().is_some_and(is_blank)).any(|more| text.is_in(more))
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

fn is_sip(first_line: &[u8]) -> bool {
    first_line.starts_with(b"SIP/2.0 ") || request(first_line).is_some()
}
