//! Lowers each kind of condition to field checks, the one form that the table holds.

use super::layout::{DHCP_V6, FieldCheck, MaskedField, PacketField, SNMP_TRAP_SHIFT, SearchPattern};
use super::protocol::{dns, sip};
use super::search::CaseMaskedPattern;
use super::words::left_aligned;
use super::{Condition, Key};
use ipnet::IpNet;
use std::ops::RangeInclusive;

impl Condition {
    /// The checks that must all pass for its key to be there. A text to search for is added to `patterns`.
    pub(super) fn lower(&self, patterns: &mut Vec<SearchPattern>) -> Vec<FieldCheck> {
        let mut add_pattern = |text: &[u8], ignore_case: bool| {
            patterns.push(SearchPattern::new(text, ignore_case));
            patterns.len() as u64 - 1
        };
        let mut checks = match self.key.clone() {
            Key::Text { offset, text, ignore_case } => {
                let text = CaseMaskedPattern::new(&text, ignore_case);
                bytes_checks(offset.into(), &text.bytes, &text.mask)
            }
            Key::Bytes { offset, bytes, mask } => bytes_checks(offset.into(), &bytes, &mask),
            Key::Number { offset, width, mask, range } => {
                let offset = usize::from(offset);
                let shift = 64 - 8 * width;
                let field = MaskedField::new(PacketField::Payload, offset, offset + usize::from(width), mask << shift);
                vec![FieldCheck::in_range(field, range.start() << shift..=range.end() << shift)]
            }
            Key::Decimal { offset, mask, range } => {
                let offset = usize::from(offset);
                let field = MaskedField::new(PacketField::Decimal, offset, offset + 1, mask);
                vec![FieldCheck::in_range(field, range)]
            }
            Key::Contains { text, within, ignore_case } => {
                let field = MaskedField::new(PacketField::Contains, within.into(), 0, 0);
                vec![FieldCheck::equal_to(field, add_pattern(&text, ignore_case))]
            }
            Key::Port(range) => vec![FieldCheck::in_range(field(PacketField::Port, 0xffff), range)],
            Key::Dscp(range) => vec![FieldCheck::in_range(field(PacketField::Dscp, 0x3f), range)],
            Key::Vlan(range) => vec![FieldCheck::in_range(field(PacketField::Vlan, 0xfff), range)],
            Key::Direction(direction) => {
                vec![FieldCheck::equal_to(field(PacketField::Direction, 1), direction as u64)]
            }
            Key::From(net) => network_checks(net),
            Key::SyslogSeverity(range) => vec![FieldCheck::in_range(field(PacketField::SyslogSeverity, 7), range)],
            Key::DnsType(range) => vec![FieldCheck::in_range(field(PacketField::DnsType, 0xffff), range)],
            Key::DnsZone(labels) => {
                let field = MaskedField::new(PacketField::DnsZone, labels.len(), 0, u64::MAX);
                vec![FieldCheck::equal_to(field, dns::hash_zone(&labels))]
            }
            Key::RadiusText { attribute, text, ignore_case } => {
                let field = MaskedField::new(PacketField::RadiusText, attribute.into(), 0, 0);
                vec![FieldCheck::equal_to(field, add_pattern(&text, ignore_case))]
            }
            Key::RadiusNumber { attribute, range } => {
                vec![FieldCheck::in_range(MaskedField::new(PacketField::RadiusNumber, attribute.into(), 0, 0), range)]
            }
            Key::SipHeader { name, text, ignore_case } => {
                let (name, compact) = sip::both_forms(&name);
                let field = MaskedField::new(PacketField::SipHeader, compact.into(), 0, 0);
                vec![FieldCheck { field, low: add_pattern(&text, ignore_case), high: add_pattern(name, true) }]
            }
            Key::SipUser(user) => {
                vec![FieldCheck::equal_to(field(PacketField::SipUser, u64::MAX), sip::hash_user(&user))]
            }
            Key::SnmpPdu(range) => vec![FieldCheck::in_range(field(PacketField::Snmp, 0xff), range)],
            Key::SnmpTrap(range) => {
                let range = range.start() << SNMP_TRAP_SHIFT..=range.end() << SNMP_TRAP_SHIFT;
                vec![FieldCheck::in_range(field(PacketField::Snmp, 0xff << SNMP_TRAP_SHIFT), range)]
            }
            Key::DhcpType(range) => vec![FieldCheck::in_range(field(PacketField::Dhcp, DHCP_V6 | 0xff), range)],
            Key::Dhcpv6Type(range) => {
                let range = DHCP_V6 | range.start()..=DHCP_V6 | range.end();
                vec![FieldCheck::in_range(field(PacketField::Dhcp, DHCP_V6 | 0xff), range)]
            }
            Key::FlowTemplate => vec![FieldCheck::equal_to(field(PacketField::FlowTemplate, 1), 1)],
        };
        if self.not {
            for (check, left) in checks.iter_mut().rev().zip(1..) {
                check.field.negated_checks = left;
            }
        }
        checks
    }
}

impl FieldCheck {
    fn in_range(field: MaskedField, range: RangeInclusive<u64>) -> Self {
        Self { field, low: *range.start(), high: *range.end() }
    }

    fn equal_to(field: MaskedField, value: u64) -> Self {
        Self::in_range(field, value..=value)
    }
}

/// For a kind that takes no offset.
fn field(kind: PacketField, mask: u64) -> MaskedField {
    MaskedField::new(kind, 0, 0, mask)
}

/// One check for every eight bytes.
fn bytes_checks(offset: usize, bytes: &[u8], mask: &[u8]) -> Vec<FieldCheck> {
    let end = offset + bytes.len();
    let mut checks = Vec::new();
    for (index, (bytes, mask)) in bytes.chunks(8).zip(mask.chunks(8)).enumerate() {
        let field = MaskedField::new(PacketField::Payload, offset + 8 * index, end, left_aligned(mask));
        checks.push(FieldCheck::equal_to(field, left_aligned(bytes)));
    }
    checks
}

fn network_checks(net: IpNet) -> Vec<FieldCheck> {
    match net {
        IpNet::V4(net) => {
            let field = field(PacketField::Address4, net.netmask().to_bits().into());
            vec![FieldCheck::equal_to(field, net.network().to_bits().into())]
        }
        IpNet::V6(net) => {
            let half = |kind, shift: u32| {
                let field = field(kind, (net.netmask().to_bits() >> shift) as u64);
                FieldCheck::equal_to(field, (net.network().to_bits() >> shift) as u64)
            };
            let mut checks = vec![half(PacketField::Address6High, 64)];
            if net.prefix_len() > 64 {
                checks.push(half(PacketField::Address6Low, 0));
            }
            checks
        }
    }
}
