//! A SIP message's Request-URI and headers (RFC 3261, 7). A line counts only if its end is there.

use super::hash_name;
use crate::rules::layout::{MAX_BLANKS, MAX_ELEMENTS, SearchPattern};
use memchr::{memchr, memchr_iter};
use wide::u8x32;

/// The bit in which ASCII's two cases differ.
const LOWER_CASE: u8 = 0x20;
const BLOCK: usize = 32;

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
#[inline(never)]
pub(in crate::rules) fn has_header(payload: &[u8], name: &SearchPattern, compact: u8, text: &SearchPattern) -> bool {
    let initials = [name.text[0] | LOWER_CASE, compact];
    for block in (0..payload.len()).step_by(BLOCK) {
        let mut line_ends = line_ends_before(initials, &payload[block..]);
        while line_ends != 0 {
            let line = &payload[block + line_ends.trailing_zeros() as usize + 1..];
            line_ends &= line_ends - 1;
            // The body follows the empty line.
            if matches!(line, [b'\n', ..] | [b'\r', b'\n', ..]) {
                return false;
            }
            if let Some(rest) = value_of(line, name, compact).and_then(|value| behind_line_with(text, value)) {
                return is_sip(payload) && has_few_lines(&payload[..payload.len() - rest.len()]);
            }
        }
    }
    false
}

/// A bit for each line feed in the first [`BLOCK`] bytes whose next line may be empty, or start with one of `initials`.
#[inline(always)]
fn line_ends_before(initials: [u8; 2], bytes: &[u8]) -> u32 {
    let mut padded;
    let window: &[u8; BLOCK + 1] = match bytes.first_chunk() {
        Some(window) => window,
        None => {
            std::hint::cold_path();
            padded = [0; BLOCK + 1];
            padded[..bytes.len()].copy_from_slice(bytes);
            &padded
        }
    };
    let [here, next] = [0, 1].map(|from| u8x32::from_array(*window[from..].first_chunk().expect("it is long enough")));
    let is = |bytes: u8x32, byte: u8| bytes.simd_eq(u8x32::splat(byte));
    let letters = next | u8x32::splat(LOWER_CASE);
    let is_control = next.min(u8x32::splat(b'\r')).simd_eq(next);
    (is(here, b'\n') & (is(letters, initials[0]) | is(letters, initials[1]) | is_control)).to_bitmask()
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

/// What follows the first line of a value that has the text. A value goes on in each line that starts with a blank.
fn behind_line_with<'a>(text: &SearchPattern, mut rest: &'a [u8]) -> Option<&'a [u8]> {
    loop {
        let end = memchr(b'\n', rest)?;
        let is_found = text.is_in(&rest[..end]);
        rest = &rest[end + 1..];
        if is_found {
            return Some(rest);
        }
        rest.first().filter(|byte| is_blank(byte))?;
    }
}

/// The limit is there for XDP, where each line costs a step.
fn has_few_lines(bytes: &[u8]) -> bool {
    bytes.len() <= 2 * MAX_ELEMENTS || memchr_iter(b'\n', bytes).count() <= MAX_ELEMENTS
}

fn is_sip(payload: &[u8]) -> bool {
    payload.starts_with(b"SIP/2.0 ") || memchr(b'\n', payload).is_some_and(|end| request(&payload[..end]).is_some())
}
