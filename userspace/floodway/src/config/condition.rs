//! A rule's conditions, from the way they are written.

mod names;
mod numbers;
mod protocols;

pub(super) use protocols::preset_for;

use crate::parse::text::{byte_escape, quoted};
use crate::parse::units::{self, hex, network};
use crate::parse::{Optional, ParseError, syntax};
use floodway_engine::rules::{Condition, Key, MAX_KEY};
use floodway_engine::{Direction, MAX_MESSAGE};
use numbers::{number, range};
use serde::{Deserialize, Serialize};
use std::ops::{Range, RangeInclusive};
use toml::{Spanned, Value};

/// The longest payload that is ranked: a frame, less the shortest headers.
const MAX_PAYLOAD: usize = MAX_MESSAGE - 42;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a condition in braces, like { offset = 0, text = \"ALARM\" }")]
pub(super) struct WrittenCondition {
    offset: Optional<u16>,
    text: Optional<String>,
    hex: Optional<String>,
    u8: Optional<Value>,
    u16: Optional<Value>,
    u32: Optional<Value>,
    decimal: Optional<Value>,
    mask: Optional<Value>,
    contains: Optional<String>,
    contains_hex: Optional<String>,
    within: Optional<u16>,
    ignore_case: Optional<bool>,
    port: Optional<Value>,
    from: Optional<String>,
    dscp: Optional<Value>,
    vlan: Optional<Value>,
    direction: Optional<String>,
    syslog_severity: Optional<Value>,
    dns_type: Optional<Value>,
    dns_zone: Optional<String>,
    radius_attribute: Optional<Value>,
    sip_header: Optional<String>,
    sip_user: Optional<String>,
    snmp_pdu: Optional<Value>,
    snmp_trap: Optional<Value>,
    dhcp_type: Optional<Value>,
    dhcpv6_type: Optional<Value>,
    flow_template: Optional<bool>,
    not: Optional<bool>,
}

impl WrittenCondition {
    /// Reads one as typed on a command line, where the braces may be left out. Also gives it as [`Self::to_toml`] does.
    pub(super) fn parse(text: &str) -> Result<(Self, String), String> {
        let braced = if text.trim_start().starts_with('{') { text.trim().to_owned() } else { format!("{{ {text} }}") };
        let value = toml::de::ValueDeserializer::parse(&braced).map_err(|error| syntax::misspelt(&error, &braced));
        let parsed =
            value.and_then(|value| Self::deserialize(value).map_err(|error| syntax::mistyped(&error, &braced)));
        let written = parsed.map_err(|error| {
            format!("{}; write a condition like '{{ offset = 0, text = \"ALARM\" }}'", error.message.trim_end())
        })?;
        written.check_escapes(&braced).map_err(|error| error.message)?;
        let shown = written.to_toml(&braced);
        Ok((written, shown))
    }

    /// The keys that it has, in the order in which they were written, each with its value and the place of that.
    fn keys(&self) -> impl Iterator<Item = (&'static str, Value, Range<usize>)> {
        macro_rules! keys {
            ($($key:ident)*) => {{
                let Self { $($key),* } = self;
                [$($key.as_ref().map(|at| {
                    (stringify!($key), Value::try_from(at.get_ref()).expect("it came from TOML"), at.span())
                })),*]
            }};
        }
        let keys = keys!(
            offset text hex u8 u16 u32 decimal mask contains contains_hex within ignore_case port from dscp vlan direction
            syslog_severity dns_type dns_zone radius_attribute sip_header sip_user snmp_pdu snmp_trap dhcp_type dhcpv6_type
            flow_template not
        );
        let mut keys: Vec<_> = keys.into_iter().flatten().collect();
        keys.sort_by_key(|(.., place)| place.start);
        keys.into_iter()
    }

    /// As an inline table, on one line. Numbers are spelt as in `source`, the text that it was read from.
    pub(super) fn to_toml(&self, source: &str) -> String {
        let pair = |(key, value, span): (_, _, Range<usize>)| match value {
            Value::String(text) => format!("{key} = {}", quoted(&text)),
            Value::Integer(_) => format!("{key} = {}", &source[span]),
            _ => format!("{key} = {value}"),
        };
        format!("{{ {} }}", self.keys().map(pair).collect::<Vec<_>>().join(", "))
    }

    /// Refuses escapes in `source` that look like one byte and stand for two.
    pub(super) fn check_escapes(&self, source: &str) -> Result<(), ParseError> {
        for span in [&self.text, &self.contains, &self.sip_user].into_iter().flatten().map(Spanned::span) {
            let Some((at, escape, byte)) = byte_escape(&source[span.clone()]) else { continue };
            let bytes = hex::encode(char::from(byte).to_string());
            let message = format!(
                "{escape} is a character, which in UTF-8 is the two bytes {bytes}, not the one byte {byte:02x}; \
                 for raw bytes use `hex` with an `offset`, or `contains_hex`; \
                 for UTF-8 text type the character itself, or the long escape \\U{byte:08x}"
            );
            return Err(ParseError { span: span.start + at..span.end, message });
        }
        Ok(())
    }

    pub(super) fn condition(&self) -> Result<Condition, String> {
        // Whatever the key does not take out of this copy does not belong with it.
        let mut rest = self.clone();
        let condition = Condition { key: rest.take_key()?, not: take(&mut rest.not).unwrap_or(false) };
        match rest.keys().next() {
            Some((extra, ..)) => Err(format!(
                "`{extra}` does not go with the rest of this condition; remove it, or give it braces of its own"
            )),
            None => Ok(condition),
        }
    }

    fn take_key(&mut self) -> Result<Key, String> {
        if let Some(key) = self.take_protocol_key()? {
            return Ok(key);
        } else if let Some(text) = take(&mut self.text) {
            let text = key_bytes(text.into_bytes())?;
            return Ok(Key::Text {
                offset: self.take_offset(text.len())?,
                text,
                ignore_case: take(&mut self.ignore_case) == Some(true),
            });
        } else if let Some(text) = take(&mut self.hex) {
            return self.take_bytes(key_bytes(hex(&text)?)?);
        } else if let Some((text, ignore_case)) = self.take_contained()? {
            let within = take(&mut self.within).unwrap_or(u16::MAX);
            if usize::from(within) < text.len() {
                return Err(format!(
                    "the text has {} bytes, so it cannot be within the first {within}; raise `within`",
                    text.len()
                ));
            }
            return Ok(Key::Contains { text, within, ignore_case });
        }
        let numbers = [(1, &mut self.u8), (2, &mut self.u16), (4, &mut self.u32)];
        let number = numbers.into_iter().find_map(|(width, field)| Some((width, take(field)?)));
        if let Some((width, value)) = number {
            let (mask, range) = self.take_masked(&value, u64::MAX >> (64 - 8 * width))?;
            return Ok(Key::Number { offset: self.take_offset(width.into())?, width, mask, range });
        }
        Ok(if let Some(value) = take(&mut self.decimal) {
            let (mask, range) = self.take_masked(&value, u64::MAX)?;
            Key::Decimal { offset: self.take_offset(1)?, mask, range }
        } else if let Some(value) = take(&mut self.port) {
            Key::Port(range(&value, 65_535, &[])?)
        } else if let Some(value) = take(&mut self.dscp) {
            Key::Dscp(range(&value, 63, &[])?)
        } else if let Some(value) = take(&mut self.vlan) {
            Key::Vlan(range(&value, 4095, &[])?)
        } else if let Some(text) = take(&mut self.from) {
            Key::From(network(&text)?)
        } else if let Some(text) = take(&mut self.direction) {
            let direction = Direction::BOTH.into_iter().find(|direction| direction.name() == text);
            Key::Direction(direction.ok_or("a direction is \"receive\" or \"transmit\"")?)
        } else {
            return Err("a condition needs one of text, hex, u8, u16, u32, decimal, contains, contains_hex, port, from, dscp, vlan \
                        and direction, or a protocol's field such as sip_header or dns_zone"
                .into());
        })
    }

    /// A text to search for, and whether its case is ignored.
    fn take_contained(&mut self) -> Result<Option<(Vec<u8>, bool)>, String> {
        if let Some(text) = take(&mut self.contains) {
            return Ok(Some((key_bytes(text.into_bytes())?, take(&mut self.ignore_case) == Some(true))));
        }
        take(&mut self.contains_hex).map(|digits| Ok((key_bytes(hex(&digits)?)?, false))).transpose()
    }

    fn take_offset(&mut self, len: usize) -> Result<u16, String> {
        match take(&mut self.offset) {
            None => Err("this condition needs an `offset`; the payload's first byte is at 0".into()),
            Some(offset) if usize::from(offset) + len > MAX_PAYLOAD => {
                Err(format!("the key must end within the first {MAX_PAYLOAD} bytes of the payload; lower the `offset`"))
            }
            Some(offset) => Ok(offset),
        }
    }

    fn take_bytes(&mut self, bytes: Vec<u8>) -> Result<Key, String> {
        let mask = match take(&mut self.mask) {
            None => vec![0xff; bytes.len()],
            Some(mask) => hex(mask.as_str().ok_or("with `hex`, write the mask in hex and in quotes, like \"f0\"")?)?,
        };
        if mask.len() != bytes.len() {
            return Err(format!(
                "the key has {} bytes and its mask {}; make them as long as each other",
                bytes.len(),
                mask.len()
            ));
        } else if bytes.iter().zip(&mask).any(|(byte, mask)| byte & !mask != 0) {
            return Err("the key has bits that its mask clears, so it could never match; clear them in the key".into());
        }
        Ok(Key::Bytes { offset: self.take_offset(bytes.len())?, bytes, mask })
    }

    fn take_masked(&mut self, value: &Value, most: u64) -> Result<(u64, RangeInclusive<u64>), String> {
        let mask = match take(&mut self.mask) {
            None => most,
            Some(Value::String(text)) if !text.trim().starts_with("0x") => {
                return Err(format!(
                    "the mask {text:?} could be decimal or hex; write a number without quotes, like 7 or 0x80"
                ));
            }
            Some(mask) => number(&units::text(&mask), most, &[])?,
        };
        let range = range(value, most, &[])?;
        if *range.start() > mask || (range.start() == range.end() && range.start() & !mask != 0) {
            return Err(format!(
                "no number under the mask {mask:#x} is {value}; the masked bits are compared in place, not shifted"
            ));
        }
        Ok((mask, range))
    }
}

fn take<T>(field: &mut Optional<T>) -> Option<T> {
    field.take().map(Spanned::into_inner)
}

fn key_bytes(bytes: Vec<u8>) -> Result<Vec<u8>, String> {
    if (1..=MAX_KEY).contains(&bytes.len()) {
        Ok(bytes)
    } else {
        Err(format!("a key has 1 to {MAX_KEY} bytes, and this has {}", bytes.len()))
    }
}
