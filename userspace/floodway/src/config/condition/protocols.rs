//! The conditions that read a protocol's fields.

use super::numbers::{number, range};
use super::{WrittenCondition, key_bytes, names, take};
use crate::parse::units;
use floodway_engine::rules::{Key, MAX_DNS_LABEL, MAX_DNS_NAME};
use toml::Value;

/// The preset whose protocol a key reads.
pub(in crate::config) fn preset_for(key: &Key) -> Option<&'static str> {
    Some(match key {
        Key::SyslogSeverity(_) => "syslog",
        Key::SipHeader { .. } | Key::SipUser(_) => "sip",
        Key::RadiusText { .. } | Key::RadiusNumber { .. } => "radius",
        Key::DnsType(_) | Key::DnsZone(_) => "dns",
        Key::SnmpPdu(_) | Key::SnmpTrap(_) => "snmp",
        Key::DhcpType(_) | Key::Dhcpv6Type(_) => "dhcp",
        Key::FlowTemplate => "flow",
        _ => return None,
    })
}

impl WrittenCondition {
    pub(super) fn take_protocol_key(&mut self) -> Result<Option<Key>, String> {
        Ok(Some(if let Some(value) = take(&mut self.syslog_severity) {
            Key::SyslogSeverity(range(&value, 7, names::SYSLOG_SEVERITIES)?)
        } else if let Some(value) = take(&mut self.dns_type) {
            // `dig` calls a type that it does not know TYPE65280.
            let value = Value::from(units::text(&value).to_uppercase().replace("TYPE", ""));
            Key::DnsType(range(&value, 65_535, names::DNS_TYPES)?)
        } else if let Some(text) = take(&mut self.dns_zone) {
            Key::DnsZone(dns_labels(text.trim())?)
        } else if let Some(value) = take(&mut self.radius_attribute) {
            self.take_radius_value(number(&units::text(&value), 255, names::RADIUS_ATTRIBUTES)? as u8)?
        } else if let Some(name) = take(&mut self.sip_header) {
            let (text, ignore_case) = self.take_contained()?.unwrap_or_default();
            if self.text.is_some() {
                return Err("a header's value is tested with `contains`".into());
            } else if text.contains(&b'\n') {
                return Err("the text must lie within one line of the header; remove its line end".into());
            }
            Key::SipHeader { name: sip_header_name(&name)?, text, ignore_case }
        } else if let Some(user) = take(&mut self.sip_user) {
            Key::SipUser(sip_user(user.trim())?)
        } else if let Some(value) = take(&mut self.snmp_pdu) {
            Key::SnmpPdu(range(&value, 8, names::SNMP_PDUS)?)
        } else if let Some(value) = take(&mut self.snmp_trap) {
            Key::SnmpTrap(range(&value, 6, names::SNMP_TRAPS)?)
        } else if let Some(value) = take(&mut self.dhcp_type) {
            Key::DhcpType(range(&value, 255, names::DHCP_TYPES)?)
        } else if let Some(value) = take(&mut self.dhcpv6_type) {
            let types = range(&value, 255, names::DHCPV6_TYPES)?;
            if types.clone().all(|kind| matches!(kind, 12 | 13)) {
                return Err("this reads the message inside a relay's, so it never meets 12 or 13".into());
            }
            Key::Dhcpv6Type(types)
        } else if let Some(has_template) = take(&mut self.flow_template) {
            has_template
                .then_some(Key::FlowTemplate)
                .ok_or("write `flow_template = true, not = true`, which junk meets too")?
        } else {
            return Ok(None);
        }))
    }

    fn take_radius_value(&mut self, attribute: u8) -> Result<Key, String> {
        if let Some(value) = take(&mut self.u32) {
            return Ok(Key::RadiusNumber { attribute, range: range(&value, u32::MAX.into(), &[])? });
        } else if self.text.is_some() || self.hex.is_some() || self.u8.is_some() || self.u16.is_some() {
            return Err("an attribute's value is tested with `u32`, `contains` or `contains_hex`".into());
        }
        let (text, ignore_case) = self.take_contained()?.unwrap_or_default();
        Ok(Key::RadiusText { attribute, text, ignore_case })
    }
}

fn dns_labels(zone: &str) -> Result<Vec<Vec<u8>>, String> {
    if zone == "." {
        return Ok(Vec::new());
    } else if let Some(parent) = zone.strip_prefix("*.") {
        return Err(format!("a zone includes every name under it, so write {parent:?}"));
    } else if !zone.is_ascii() {
        return Err(format!("write {zone:?} as it is in DNS, in its xn-- form"));
    }
    let name = zone.strip_suffix('.').unwrap_or(zone);
    let is_valid = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_/".contains(&byte);
        (1..=MAX_DNS_LABEL).contains(&label.len()) && label.bytes().all(is_allowed)
    };
    if name.len() >= MAX_DNS_NAME || !name.split('.').all(is_valid) {
        return Err(format!("{zone:?} is not a domain name; write one like \"example.org\""));
    }
    Ok(name.split('.').map(Vec::from).collect())
}

fn sip_header_name(written: &str) -> Result<Vec<u8>, String> {
    let name = written.trim().trim_end_matches(':').trim_end();
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.!%*_+`'~".contains(&byte)) {
        return Err(format!(
            "{written:?} is not a header's name; write one like \"To\", and any value under `contains`"
        ));
    }
    key_bytes(name.into())
}

fn sip_user(user: &str) -> Result<Vec<u8>, String> {
    if !user.bytes().all(|byte| byte.is_ascii_graphic() && !b"@;:".contains(&byte)) {
        return Err(format!("{user:?} is not a user; write only the user or the number, like \"112\""));
    }
    key_bytes(user.into())
}
