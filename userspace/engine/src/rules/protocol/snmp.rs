//! An SNMP message's PDU, and which of the generic traps it reports (RFC 1157, 3416 and 3584).

use crate::rules::layout::{SNMP_NO_TRAP, SNMP_TRAP_SHIFT};

const INTEGER: u8 = 0x02;
const OCTET_STRING: u8 = 0x04;
const OID: u8 = 0x06;
const SEQUENCE: u8 = 0x30;
const IP_ADDRESS: u8 = 0x40;
const FIRST_PDU: u8 = 0xa0;
const TRAP_V1: u8 = 0xa4;
const INFORM: u8 = 0xa6;
const TRAP_V2: u8 = 0xa7;
const LAST_PDU: u8 = 0xa8;

/// 1.3.6.1.6.3.1.1.4.1.0, the name of a notification's second variable.
const SNMP_TRAP_OID: &[u8] = &[0x2b, 6, 1, 6, 3, 1, 1, 4, 1, 0];
/// 1.3.6.1.6.3.1.1.5. Under it, each generic trap has its number plus one.
const SNMP_TRAPS: &[u8] = &[0x2b, 6, 1, 6, 3, 1, 1, 5];
/// The error and its index, as nearly every sender writes them.
const NO_ERROR: &[u8] = &[INTEGER, 1, 0, INTEGER, 1, 0];
const ENTERPRISE_SPECIFIC: u8 = 6;

/// BER values, one after the other.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// The contents of the next value, if it has this tag and is whole.
    #[inline(always)]
    fn take(&mut self, tag: u8) -> Option<&'a [u8]> {
        let (&[own_tag, first], mut rest) = self.0.split_first_chunk()?;
        let mut len = usize::from(first);
        if own_tag != tag {
            return None;
        } else if first >= 0x80 {
            let digits = rest.split_off(..len - 0x80).filter(|digits| (1..=4).contains(&digits.len()))?;
            len = digits.iter().fold(0, |len, &digit| len << 8 | usize::from(digit));
        }
        let contents = rest.split_off(..len)?;
        self.0 = rest;
        Some(contents)
    }

    #[inline(always)]
    fn enter(&mut self, tag: u8) -> Option<()> {
        self.take(tag).map(|contents| self.0 = contents)
    }
}

/// None for an encrypted message too.
#[inline(always)]
pub(super) fn pdu_and_trap(payload: &[u8]) -> Option<u64> {
    let mut reader = Reader(payload);
    reader.enter(SEQUENCE)?;
    match reader.take(INTEGER)? {
        [0 | 1] => {}
        [3] => {
            // The header and the security parameters, then the scoped PDU's engine id.
            reader.take(SEQUENCE)?;
            reader.take(OCTET_STRING)?;
            reader.enter(SEQUENCE)?;
            reader.take(OCTET_STRING)?;
        }
        _ => return None,
    }
    // The community, or the context's name.
    reader.take(OCTET_STRING)?;
    let pdu = *reader.0.first().filter(|tag| (FIRST_PDU..=LAST_PDU).contains(tag))?;
    reader.enter(pdu)?;
    let trap = match pdu {
        TRAP_V1 => generic_trap_v1(reader),
        INFORM | TRAP_V2 => generic_trap_v2(reader),
        _ => None,
    };
    Some(trap.map_or(SNMP_NO_TRAP, u64::from) << SNMP_TRAP_SHIFT | u64::from(pdu - FIRST_PDU))
}

#[inline(always)]
fn generic_trap_v1(mut reader: Reader<'_>) -> Option<u8> {
    reader.take(OID)?;
    reader.take(IP_ADDRESS)?;
    if let &[trap @ ..=ENTERPRISE_SPECIFIC] = reader.take(INTEGER)? { Some(trap) } else { None }
}

#[inline(always)]
fn generic_trap_v2(mut reader: Reader<'_>) -> Option<u8> {
    // The request's id, the error and its index.
    reader.take(INTEGER)?;
    if let Some(rest) = reader.0.strip_prefix(NO_ERROR) {
        reader.0 = rest;
    } else {
        reader.take(INTEGER)?;
        reader.take(INTEGER)?;
    }
    // The first variable is the uptime.
    reader.enter(SEQUENCE)?;
    reader.take(SEQUENCE)?;
    reader.enter(SEQUENCE)?;
    reader.take(OID).filter(|&name| name == SNMP_TRAP_OID)?;
    Some(match reader.take(OID)?.strip_prefix(SNMP_TRAPS) {
        Some(&[number @ 1..=ENTERPRISE_SPECIFIC]) => number - 1,
        _ => ENTERPRISE_SPECIFIC,
    })
}
