//! What an access server sends (RFC 2865 and RFC 2866), and which answers it accepts.

use std::net::SocketAddr;

use crate::compare::storm::clients::Protocol;
use crate::peers::freeradius::{PASSWORD, SECRET};

const ACCESS_REQUEST: u8 = 1;
const ACCESS_ACCEPT: u8 = 2;
const ACCOUNTING_REQUEST: u8 = 4;
const ACCOUNTING_RESPONSE: u8 = 5;

const USER_NAME: u8 = 1;
const USER_PASSWORD: u8 = 2;
const ACCT_STATUS_TYPE: u8 = 40;
const ACCT_SESSION_ID: u8 = 44;
const INTERIM_UPDATE: u32 = 3;

const HEADER: usize = 20;
const AUTHENTICATOR: std::ops::Range<usize> = 4..HEADER;

pub enum Requests {
    Login,
    Accounting,
}

impl Protocol for Requests {
    fn request(&mut self, from: SocketAddr, sequence: u32) -> Vec<u8> {
        let identifier = sequence as u8;
        let user = format!("{sequence}@{from}");
        match self {
            Self::Login => login(identifier, user.as_bytes()),
            Self::Accounting => interim_update(identifier, user.as_bytes()),
        }
    }

    fn identifier(message: &[u8]) -> Option<u32> {
        message.get(1).copied().map(u32::from)
    }

    /// The authenticator tells it from the answer to an earlier request with the same identifier.
    fn is_success(request: &[u8], answer: &[u8]) -> bool {
        answer.len() >= HEADER
            && matches!(answer[0], ACCESS_ACCEPT | ACCOUNTING_RESPONSE)
            && answer[AUTHENTICATOR] == signature(answer, &request[AUTHENTICATOR])
    }
}

fn login(identifier: u8, user: &[u8]) -> Vec<u8> {
    let authenticator = fastrand::u128(..).to_be_bytes();
    let mut hidden = md5::compute([SECRET.as_bytes(), &authenticator].concat()).0;
    for (byte, plain) in hidden.iter_mut().zip(PASSWORD.bytes()) {
        *byte ^= plain;
    }
    packet(ACCESS_REQUEST, identifier, authenticator, &[(USER_NAME, user), (USER_PASSWORD, &hidden)])
}

fn interim_update(identifier: u8, user: &[u8]) -> Vec<u8> {
    let attributes = [(USER_NAME, user), (ACCT_STATUS_TYPE, &INTERIM_UPDATE.to_be_bytes()), (ACCT_SESSION_ID, user)];
    let mut request = packet(ACCOUNTING_REQUEST, identifier, [0; 16], &attributes);
    let authenticator = signature(&request, &[0; 16]);
    request[AUTHENTICATOR].copy_from_slice(&authenticator);
    request
}

fn packet(code: u8, identifier: u8, authenticator: [u8; 16], attributes: &[(u8, &[u8])]) -> Vec<u8> {
    let mut body = Vec::new();
    for &(kind, value) in attributes {
        body.extend([kind, 2 + value.len() as u8]);
        body.extend(value);
    }
    let len = (HEADER + body.len()) as u16;
    [&[code, identifier][..], &len.to_be_bytes(), &authenticator, &body].concat()
}

/// Of `packet`, with `authenticator` in place of its own.
fn signature(packet: &[u8], authenticator: &[u8]) -> [u8; 16] {
    md5::compute([&packet[..AUTHENTICATOR.start], authenticator, &packet[HEADER..], SECRET.as_bytes()].concat()).0
}
