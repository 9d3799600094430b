//! A datagram as one record of a stream. No payload can end its record early, or start another.

use serde::Deserialize;
use std::io::Write;
use std::net::IpAddr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Framing {
    /// The record's length and a space come first, as in RFC 6587 and RFC 5425.
    #[default]
    OctetCount,
    Newline,
}

impl Framing {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::OctetCount => "octet-count",
            Self::Newline => "newline",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum FormatPart {
    Text(String),
    Payload,
    Terminal,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct RecordFormat {
    pub framing: Framing,
    parts: Vec<FormatPart>,
}

/// What a receiver may take for the end of a line.
fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r' | 0)
}

/// Writes line ends as rsyslog does: `#` and three octal digits. One that ends the payload is the record's own.
fn push_escaped(payload: &[u8], out: &mut Vec<u8>) {
    let payload = payload.strip_suffix(b"\n").map_or(payload, |line| line.strip_suffix(b"\r").unwrap_or(line));
    for piece in payload.split_inclusive(is_line_end) {
        match piece.split_last() {
            Some((end, text)) if is_line_end(end) => {
                out.extend_from_slice(text);
                write!(out, "#{end:03o}").expect("a vector takes it");
            }
            _ => out.extend_from_slice(piece),
        }
    }
}

impl RecordFormat {
    pub(super) fn parse(mut format: &str, framing: Framing) -> Result<Self, String> {
        if framing == Framing::Newline && format.as_bytes().iter().any(is_line_end) {
            return Err("a line end here would split each record; floodway adds the one at the end itself".into());
        }
        let mut parts = Vec::new();
        let mut text = String::new();
        while let Some((before, rest)) = format.split_once('{') {
            text += before;
            let is_word =
                |(name, _): &(&str, &str)| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
            let Some((name, after)) = rest.split_once('}').filter(is_word) else {
                text.push('{');
                format = rest;
                continue;
            };
            parts.extend((!text.is_empty()).then(|| FormatPart::Text(std::mem::take(&mut text))));
            parts.push(match name {
                "payload" => FormatPart::Payload,
                "terminal" => FormatPart::Terminal,
                _ => return Err(format!("there is no {{{name}}}; a format may hold {{payload}} and {{terminal}}")),
            });
            format = after;
        }
        parts.push(FormatPart::Text(text + format));
        if parts.iter().filter(|part| **part == FormatPart::Payload).count() != 1 {
            return Err("a format needs {payload}, once".into());
        }
        Ok(Self { framing, parts })
    }

    /// Appends a record. An empty one has no form in a stream, so then nothing is appended and it says false.
    pub(super) fn push(&self, terminal: IpAddr, payload: &[u8], out: &mut Vec<u8>) -> bool {
        let start = out.len();
        for part in &self.parts {
            match (part, self.framing) {
                (FormatPart::Text(text), _) => out.extend_from_slice(text.as_bytes()),
                (FormatPart::Terminal, _) => write!(out, "{terminal}").expect("a vector takes it"),
                (FormatPart::Payload, Framing::OctetCount) => out.extend_from_slice(payload),
                (FormatPart::Payload, Framing::Newline) => push_escaped(payload, out),
            }
        }
        let len = out.len() - start;
        match self.framing {
            _ if len == 0 => return false,
            Framing::OctetCount => drop(out.splice(start..start, itoa::Buffer::new().format(len).bytes().chain(*b" "))),
            Framing::Newline => {
                // A receiver that knows both framings takes a leading digit for the start of a length.
                if self.parts[0] == FormatPart::Payload && out[start].is_ascii_digit() {
                    out.insert(start, b' ');
                }
                out.push(b'\n');
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(format: &str, framing: Framing, payload: &str) -> String {
        let mut out = Vec::new();
        RecordFormat::parse(format, framing).unwrap().push([192, 0, 2, 7].into(), payload.as_bytes(), &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn records_have_their_documented_form() {
        assert_eq!(record("{payload}", Framing::OctetCount, "<13>a\nb"), "7 <13>a\nb");
        assert_eq!(record("{payload} [{terminal}] {", Framing::OctetCount, "é"), "16 é [192.0.2.7] {");
        assert_eq!(record("{payload}", Framing::Newline, "a\r\nb\0\r\n"), "a#015#012b#000\n");
        assert_eq!(record("{payload}", Framing::Newline, "1 a<0>b"), " 1 a<0>b\n");
        assert_eq!(record("{terminal} {payload}", Framing::Newline, "{terminal}"), "192.0.2.7 {terminal}\n");
        assert_eq!(record("{payload}", Framing::OctetCount, ""), "");
        assert_eq!(record("{payload}", Framing::Newline, "\n"), "");
    }

    /// Splits a stream as a receiver does that takes either framing for each record.
    fn count_records(mut stream: &[u8]) -> usize {
        let mut records = 0;
        while let Some(first) = stream.first() {
            let end = match stream.iter().position(|byte| !byte.is_ascii_digit()) {
                Some(digits) if first.is_ascii_digit() => {
                    digits + 1 + str::from_utf8(&stream[..digits]).unwrap().parse::<usize>().unwrap()
                }
                _ => stream.iter().position(is_line_end).unwrap() + 1,
            };
            stream = &stream[end..];
            records += 1;
        }
        records
    }

    #[test]
    fn no_payload_makes_more_or_less_than_one_record() {
        let mut random = fastrand::Rng::with_seed(16);
        for framing in [Framing::OctetCount, Framing::Newline] {
            let format = RecordFormat::parse("{payload}", framing).unwrap();
            let mut stream = Vec::new();
            let mut pushed = 0;
            for _ in 0..5000 {
                let payload = Vec::from_iter((0..random.usize(..12)).map(|_| *random.choice(b"12 <>a\n\r\0").unwrap()));
                pushed += usize::from(format.push([0; 4].into(), &payload, &mut stream));
            }
            assert!(pushed > 4000);
            assert_eq!(count_records(&stream), pushed);
        }
    }
}
