//! DHCPv4, as a relay agent passes it on.

use super::WeightedMessages;

/// BOOTP's least.
const SHORTEST: usize = 300;

fn option(code: u8, value: &[u8]) -> Vec<u8> {
    [&[code, value.len() as u8], value].concat()
}

fn message(kind: u8, client_address: [u8; 4], options: &[u8]) -> Vec<u8> {
    let mac = [2, 0, 0, 0, 4, 0x9c];
    let mut bytes =
        [[1, 1, 6, 1], [0x5c, 0x1e, 0x09, 0xd2], [0; 4], client_address, [0; 4], [0; 4], [192, 0, 2, 1]].concat();
    bytes.extend(mac);
    bytes.resize(236, 0);
    let client = [option(61, &[&[1], &mac[..]].concat()), option(12, b"laptop-1180")].concat();
    let relay = option(82, &[option(1, b"ge-0/0/17:310"), option(2, b"access41")].concat());
    bytes.extend([&[99, 130, 83, 99][..], &option(53, &[kind]), &client, options, &relay, &[255]].concat());
    bytes.resize(bytes.len().max(SHORTEST), 0);
    bytes
}

pub(super) fn mix() -> WeightedMessages {
    let leased = [198, 51, 100, 23];
    let wanted = option(55, &[1, 3, 6, 15, 26, 28, 42, 51, 58, 59, 119, 121]);
    let server = option(54, &[192, 0, 2, 200]);
    vec![
        (40, message(3, leased, &wanted), "lease"),
        (4, message(7, leased, &server), "lease"),
        (24, message(3, [0; 4], &[option(50, &leased), server, wanted.clone()].concat()), "request"),
        (28, message(1, [0; 4], &wanted), "discover"),
        (4, message(8, leased, &wanted), "other"),
    ]
}
