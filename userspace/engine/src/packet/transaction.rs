//! What a request has in common with its reply, in the protocols that say.

use super::Packet;
use crate::direction::Direction;
use memchr::memmem;
use std::net::IpAddr;

const COAP_PORT: u16 = 5683;
const DHCP_PORT: u16 = 67;
const DHCP6_PORT: u16 = 547;
/// How far into a SIP message its first `branch` is looked for.
const SIP_REACH: usize = 768;
/// The message types that end an exchange. Some others, like a Context Response, may be acknowledged in turn.
const GTPV2_RESPONSES: &[u8] = &[
    2, 3, 33, 35, 37, 39, 41, 65, 67, 69, 96, 98, 100, 102, 104, 129, 132, 134, 136, 138, 140, 150, 154, 156, 159, 161,
    163, 165, 167, 169, 171, 177, 180, 201, 212,
];
const PFCP_RESPONSES: &[u8] = &[2, 4, 6, 8, 10, 11, 13, 15, 17, 51, 53, 55, 57];

/// Equal for a request and its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transaction {
    pub terminal: IpAddr,
    /// None in SIP and DHCP, whose responses may go to another.
    pub terminal_port: Option<u16>,
    pub backend_port: u16,
    /// None in an unknown protocol. Any reply to the terminal's socket may then be the one.
    pub id: Option<u64>,
}

/// What a payload says of itself.
struct Header {
    id: u64,
    /// It is a response or an acknowledgement, which nobody answers.
    is_final: bool,
}

impl Packet<'_> {
    /// None for a request that its protocol never answers.
    #[inline]
    pub fn transaction(&self, direction: Direction) -> Option<Transaction> {
        let payload = self.payload();
        let len = self.declared_len();
        let backend_port = self.backend_port(direction);
        // The surest signs first. DHCP and CoAP have none but their ports.
        let portless = match backend_port {
            DHCP_PORT => dhcp(payload),
            DHCP6_PORT => dhcp6(payload),
            _ => sip(payload),
        };
        let terminal_port = portless.is_none().then(|| self.backend_port(direction.opposite()));
        let header = portless
            .or_else(|| radius(payload, len))
            .or_else(|| gtpv2_or_pfcp(payload, len))
            .or_else(|| coap(payload).filter(|_| backend_port == COAP_PORT))
            .or_else(|| dns(payload));
        if direction == Direction::Receive && header.as_ref().is_some_and(|header| header.is_final) {
            return None;
        }
        Some(Transaction {
            terminal: self.terminal(direction),
            terminal_port,
            backend_port,
            id: header.map(|header| header.id),
        })
    }
}

/// An id of up to seven bytes keeps them all, and a longer one is hashed.
#[inline]
fn number(id: &[u8]) -> u64 {
    id.iter().fold(0, |number, &byte| number.wrapping_mul(257).wrapping_add(byte.into()))
}

/// The branch of the topmost Via, which follows a fixed cookie (RFC 3261, 8.1.1.7).
#[inline]
fn sip(payload: &[u8]) -> Option<Header> {
    const COOKIE: &[u8] = b"z9hG4bK";
    payload.first_chunk::<3>().filter(|start| start.iter().all(u8::is_ascii_uppercase))?;
    let start = &payload[..payload.len().min(SIP_REACH)];
    let rest = &start[memmem::find(start, COOKIE)? + COOKIE.len()..];
    let id = rest.split(|byte| b";, \t\r\n".contains(byte)).next()?;
    Some(Header { id: number(id), is_final: payload.starts_with(b"SIP/") || payload.starts_with(b"ACK ") })
}

/// The transaction id (RFC 2131, 2).
#[inline]
fn dhcp(payload: &[u8]) -> Option<Header> {
    const BOOT_REPLY: u8 = 2;
    Some(Header { id: number(payload.get(4..8)?), is_final: payload[0] == BOOT_REPLY })
}

/// The client's address in a relay's message, and else the transaction id (RFC 8415, 8 and 9).
#[inline]
fn dhcp6(payload: &[u8]) -> Option<Header> {
    const RELAY_FORWARD: u8 = 12;
    const RELAY_REPLY: u8 = 13;
    let kind = *payload.first()?;
    let id = payload.get(if matches!(kind, RELAY_FORWARD | RELAY_REPLY) { 18..34 } else { 1..4 })?;
    Some(Header { id: number(id), is_final: kind == RELAY_REPLY })
}

#[inline]
fn length_field(payload: &[u8]) -> Option<usize> {
    Some(u16::from_be_bytes(*payload.get(2..)?.first_chunk()?).into())
}

#[inline]
fn radius(payload: &[u8], len: usize) -> Option<Header> {
    (length_field(payload)? == len && len >= 20).then(|| {
        // Accept, Reject, Accounting-Response and Challenge; then the ACKs and NAKs of RFC 5176.
        Header { id: payload[1].into(), is_final: matches!(payload[0], 2 | 3 | 5 | 11 | 41 | 42 | 44 | 45) }
    })
}

/// The sequence number, which follows a session's id if a flag says that there is one. Another flag says
/// that a second message shares the datagram.
#[inline]
fn gtpv2_or_pfcp(payload: &[u8], len: usize) -> Option<Header> {
    let flags = *payload.first()?;
    let (at, is_followed, responses) = match flags >> 5 {
        2 => (if flags & 0x08 != 0 { 8 } else { 4 }, flags & 0x10 != 0, GTPV2_RESPONSES),
        1 => (if flags & 0x01 != 0 { 12 } else { 4 }, flags & 0x04 != 0, PFCP_RESPONSES),
        _ => return None,
    };
    let mut end = length_field(payload)? + 4;
    if is_followed {
        end += length_field(payload.get(end..)?)? + 4;
    }
    let id = payload.get(at..at + 3).filter(|_| end == len)?;
    Some(Header { id: number(id), is_final: responses.contains(&payload[1]) })
}

/// The message id of a confirmable message, and else the token (RFC 7252, 4 and 5.3.2).
#[inline]
fn coap(payload: &[u8]) -> Option<Header> {
    const NON_CONFIRMABLE: u8 = 1;
    let first = *payload.first().filter(|&first| first >> 6 == 1)?;
    let kind = first >> 4 & 3;
    let id = payload.get(if kind == NON_CONFIRMABLE { 4..4 + usize::from(first & 15) } else { 2..4 })?;
    Some(Header { id: number(id), is_final: kind > NON_CONFIRMABLE })
}

#[inline]
fn dns(payload: &[u8]) -> Option<Header> {
    let header = payload.first_chunk::<12>()?;
    let has_one_question = header[4..6] == [0, 1];
    has_one_question.then(|| Header { id: number(&header[..2]), is_final: header[2] & 0x80 != 0 })
}
