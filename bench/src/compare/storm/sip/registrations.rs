//! What a phone sends to register (RFC 3261), and which answers it accepts.

use std::net::SocketAddr;

use floodway_testbed::BACKEND;

use crate::compare::storm::clients::Protocol;

pub struct Registrations;

/// `rport` brings the answer to the port that sent it, whichever the contact has.
pub fn register(user: &str, contact: SocketAddr, sequence: u32) -> Vec<u8> {
    let domain = BACKEND.v4;
    let request = format!(
        "REGISTER sip:{domain} SIP/2.0\r\n\
         Via: SIP/2.0/UDP {contact};rport;branch=z9hG4bK-{user}-{sequence}\r\n\
         Max-Forwards: 70\r\n\
         From: <sip:{user}@{domain}>;tag={sequence}\r\n\
         To: <sip:{user}@{domain}>\r\n\
         Call-ID: {user}\r\n\
         CSeq: {sequence} REGISTER\r\n\
         Contact: <sip:{user}@{contact}>\r\n\
         Expires: 7200\r\n\
         Content-Length: 0\r\n\r\n"
    );
    request.into_bytes()
}

impl Protocol for Registrations {
    fn request(&mut self, from: SocketAddr, sequence: u32) -> Vec<u8> {
        register(&format!("phone-{}", from.ip()), from, sequence)
    }

    fn identifier(message: &[u8]) -> Option<u32> {
        let (_, rest) = str::from_utf8(message).ok()?.split_once("\r\nCSeq: ")?;
        rest.split_once(' ')?.0.parse().ok()
    }

    fn is_success(_request: &[u8], answer: &[u8]) -> bool {
        answer.starts_with(b"SIP/2.0 200 ")
    }
}
