//! The type of a DHCPv4 message (RFC 2131 and 2132) or of a DHCPv6 one (RFC 8415).

use super::be16;
use crate::rules::layout::{DHCP_V6, MAX_ELEMENTS};

/// The cookie follows BOOTP's fixed fields.
const COOKIE_AT: usize = 236;
const COOKIE: &[u8] = &[99, 130, 83, 99];
const PAD: u8 = 0;
const MESSAGE_TYPE: u8 = 53;
const END: u8 = 255;

const RELAY_FORWARD: u8 = 12;
const RELAY_REPLY: u8 = 13;
const RELAY_HEADER: usize = 34;
const CLIENT_HEADER: usize = 4;
const OPTION_HEADER: usize = 4;
const RELAY_MESSAGE: usize = 9;

#[inline(always)]
pub(super) fn message_type(payload: &[u8], is_ipv6: bool) -> Option<u64> {
    if is_ipv6 { v6(payload).map(|kind| DHCP_V6 | u64::from(kind)) } else { v4(payload).map(u64::from) }
}

#[inline(always)]
fn v4(payload: &[u8]) -> Option<u8> {
    let mut options = payload.get(COOKIE_AT..)?.strip_prefix(COOKIE)?;
    for _ in 0..MAX_ELEMENTS {
        options = match *options {
            [MESSAGE_TYPE, 1, kind, ..] => return Some(kind),
            [MESSAGE_TYPE | END, ..] => return None,
            [PAD, ..] => &options[1..],
            [_, len, ..] => options.get(2 + usize::from(len)..)?,
            _ => return None,
        };
    }
    None
}

/// The innermost message's. It has no cookie, so only options that add up to its length show that it is one.
#[inline(always)]
fn v6(payload: &[u8]) -> Option<u8> {
    let is_relay = |kind: u8| kind == RELAY_FORWARD || kind == RELAY_REPLY;
    let open = |message| {
        let kind = *<[u8]>::first(message)?;
        Some((kind, message.get(if is_relay(kind) { RELAY_HEADER } else { CLIENT_HEADER }..)?))
    };
    let (mut kind, mut options) = open(payload)?;
    for _ in 0..MAX_ELEMENTS {
        let (option, rest) = options.split_at_checked(OPTION_HEADER + be16(options, 2)?)?;
        if is_relay(kind) && be16(option, 0)? == RELAY_MESSAGE {
            (kind, options) = open(&option[OPTION_HEADER..])?;
        } else if rest.is_empty() {
            return (!is_relay(kind)).then_some(kind);
        } else {
            options = rest;
        }
    }
    None
}
