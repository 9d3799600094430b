//! Traps and informs, of all three versions of SNMP.

use super::{WeightedMessages, be16};

/// 1.3.6.1.4.1.32473, the enterprise that is set aside for examples.
const ENTERPRISE: &[u8] = &[0x2b, 6, 1, 4, 1, 0x81, 0xfd, 0x59];
const INFORM: u8 = 0xa6;
const TRAP: u8 = 0xa7;

fn ber(tag: u8, contents: &[u8]) -> Vec<u8> {
    match u8::try_from(contents.len()) {
        Ok(len @ ..0x80) => [&[tag, len], contents].concat(),
        Ok(len) => [&[tag, 0x81, len], contents].concat(),
        Err(_) => [&[tag, 0x82], &be16(contents.len())[..], contents].concat(),
    }
}

fn sequence(members: &[Vec<u8>]) -> Vec<u8> {
    ber(0x30, &members.concat())
}

fn integer(value: u8) -> Vec<u8> {
    ber(2, &[value])
}

fn oid(start: &[u8], rest: &[u8]) -> Vec<u8> {
    ber(6, &[start, rest].concat())
}

fn notification(tag: u8, trap: Vec<u8>, variables: &[u8]) -> Vec<u8> {
    let uptime = sequence(&[oid(&[0x2b, 6, 1, 2, 1, 1, 3, 0], &[]), ber(0x43, &[0x04, 0x9c, 0x11, 0x80])]);
    let trap = sequence(&[oid(&[0x2b, 6, 1, 6, 3, 1, 1, 4, 1, 0], &[]), trap]);
    let request_id = ber(2, &[0x5c, 0x1e, 0x09, 0xd2]);
    ber(tag, &[request_id, integer(0), integer(0), sequence(&[uptime, trap, variables.into()])].concat())
}

fn v1(generic: u8, variables: &[u8]) -> Vec<u8> {
    let agent = [oid(ENTERPRISE, &[1]), ber(0x40, &[192, 0, 2, 41])].concat();
    let fields = [agent, integer(generic), integer(0), ber(0x43, &[0x04, 0x9c]), ber(0x30, variables)];
    sequence(&[integer(0), ber(4, b"monitoring"), ber(0xa4, &fields.concat())])
}

fn v2c(pdu: Vec<u8>) -> Vec<u8> {
    sequence(&[integer(1), ber(4, b"monitoring"), pdu])
}

fn v3(pdu: Vec<u8>, is_encrypted: bool) -> Vec<u8> {
    let engine = ber(4, &[0x80, 0, 0x7e, 0xd9, 1, 192, 0, 2, 41]);
    let flags = ber(4, &[if is_encrypted { 3 } else { 1 }]);
    let header = sequence(&[ber(2, &[0x11, 0x80]), ber(2, &[0x05, 0xdc]), flags, integer(3)]);
    let salt = ber(4, &[7; 8][..8 * usize::from(is_encrypted)]);
    let security = sequence(&[engine.clone(), integer(7), integer(99), ber(4, b"monitor"), ber(4, &[0x5a; 12]), salt]);
    let scoped = sequence(&[engine, ber(4, b""), pdu]);
    let data = if is_encrypted { ber(4, &vec![0xa5; scoped.len()]) } else { scoped };
    sequence(&[integer(3), header, ber(4, &security), data])
}

pub(super) fn mix() -> WeightedMessages {
    let generic = |number: u8| oid(&[0x2b, 6, 1, 6, 3, 1, 1, 5], &[number + 1]);
    let own = || oid(ENTERPRISE, &[1, 0, 7]);
    // ifIndex, ifAdminStatus and ifOperStatus.
    let link =
        [1, 7, 8].map(|column| sequence(&[oid(&[0x2b, 6, 1, 2, 1, 2, 2, 1], &[column, 3]), integer(2)])).concat();
    let texts: [&[u8]; 4] = [b"chassis 1", b"fan tray 2", b"minor", b"the speed of fan 3 is below its lower threshold"];
    let alarm = texts.map(|text| sequence(&[oid(ENTERPRISE, &[1, 2, text.len() as u8, 0]), ber(4, text)])).concat();
    vec![
        (1, v2c(notification(TRAP, generic(0), &[])), "state"),
        (9, v2c(notification(TRAP, generic(2), &link)), "state"),
        (9, v2c(notification(TRAP, generic(3), &link)), "state"),
        (3, v1(2, &link), "state"),
        (2, v3(notification(TRAP, generic(2), &link), false), "state"),
        (8, v2c(notification(INFORM, own(), &alarm)), "inform"),
        (40, v2c(notification(TRAP, own(), &alarm)), "trap"),
        (8, v1(6, &alarm), "trap"),
        (12, v3(notification(TRAP, own(), &alarm), true), "trap"),
        (8, v2c(notification(TRAP, generic(4), &[])), "authentication"),
    ]
}
