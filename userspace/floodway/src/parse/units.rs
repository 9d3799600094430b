//! Values with units, as people write them.

use super::text::is_invisible;
use floodway_engine::settings::any_address;
use floodway_engine::{Rate, RateRange};
use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de::Error};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;
use toml::{Spanned, Value};

/// Reads a type from any TOML value, so that a value of the wrong kind gets the same advice as a misspelt one.
macro_rules! from_value {
    ($type:ident, $parse:expr) => {
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let parse: fn(&Value) -> Result<Self, String> = $parse;
                parse(&Value::deserialize(deserializer)?).map_err(D::Error::custom)
            }
        }
    };
}

/// What the user wrote, without a string's quotes.
pub(crate) fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned())
}

/// Splits a leading number from its unit. Underscores and spaces may group its digits.
fn quantity(text: &str) -> Option<(f64, String)> {
    let mut number: String = text.chars().filter(|&c| c != '_' && !c.is_whitespace()).collect();
    let unit = number.split_off(number.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(number.len()));
    Some((number.parse().ok()?, unit))
}

/// Reads `50000/s`, `50k/s`, `400 Mbit/s`, `unlimited`, `auto` or `auto min 100/s max 50k/s`.
pub fn parse_rate(text: &str) -> Result<Rate, String> {
    let mut words = text.split_whitespace().map(|word| word.trim_end_matches([',', ':']));
    if words.next().is_some_and(|first| first.eq_ignore_ascii_case("auto")) {
        let advice = "write \"auto\", with a floor or a ceiling like \"auto min 100/s max 50k/s\"";
        return rate_range(words).map(Rate::Auto).map_err(|cause| format!("{text:?} {cause}; {advice}"));
    }
    fixed_rate(text)
}

/// Reads the words after `auto`.
fn rate_range<'a>(words: impl Iterator<Item = &'a str>) -> Result<RateRange, &'static str> {
    let is_key = |word: &str| ["min", "max"].iter().any(|key| word.eq_ignore_ascii_case(key));
    let mut range = RateRange::default();
    for phrase in Vec::from_iter(words).chunk_by(|_, next| !is_key(next)) {
        let bound = match phrase[0].to_lowercase().as_str() {
            "min" => &mut range.min,
            "max" => &mut range.max,
            _ => return Err("has something other than min or max after auto"),
        };
        let Ok(Rate::Messages(rate)) = fixed_rate(&phrase[1..].join(" ")) else {
            return Err("has a bound that is not in messages a second");
        };
        if bound.replace(rate).is_some() {
            return Err("has a bound twice");
        }
    }
    if range.min.zip(range.max).is_some_and(|(min, max)| min > max) {
        Err("has its min above its max")
    } else {
        Ok(range)
    }
}

fn fixed_rate(text: &str) -> Result<Rate, String> {
    let refuse = |cause: &str| {
        format!("{text:?} {cause}; write a rate like \"50000/s\", \"50k/s\", \"400 Mbit/s\", \"auto\" or \"unlimited\"")
    };
    if text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(Rate::Unlimited);
    } else if text.contains(',') {
        return Err(refuse("has a comma, which could group digits or start a fraction"));
    }
    let (number, unit) = quantity(text).ok_or_else(|| refuse("does not start with a number"))?;
    let (scale, unit) = match unit.split_at_checked(1) {
        Some(("k" | "K", unit)) => (1e3, unit),
        Some(("M", unit)) => (1e6, unit),
        Some(("m", unit)) if unit.starts_with('b') => (1e6, unit),
        Some(("g" | "G", unit)) => (1e9, unit),
        _ => (1.0, unit.as_str()),
    };
    let fraction = text.split_once('.').map(|(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count());
    if scale == 1.0 && fraction == Some(3) {
        return Err(refuse("has a point, which could group digits or start a fraction"));
    }
    let (rate, least) = match unit.to_lowercase().as_str() {
        "/s" | "/sec" | "pps" | "msg/s" | "messages/s" => (Rate::Messages(number * scale), 1.0),
        "b/s" | "bps" if unit.starts_with('B') => return Err(refuse("could mean bytes or bits")),
        "bit/s" | "bits/s" | "bps" | "b/s" => (Rate::Bits(number * scale), 1e3),
        "" => return Err(refuse("has no unit")),
        _ => return Err(refuse("has an unknown unit")),
    };
    if (least..=1e12).contains(&(number * scale)) {
        Ok(rate)
    } else {
        Err(refuse("is out of range: the least is 1/s or 1 kbit/s"))
    }
}

/// In a form that [`parse_rate`] reads.
pub fn show_rate(rate: Rate) -> String {
    match rate {
        Rate::Unlimited => "unlimited".into(),
        Rate::Messages(rate) => format!("{rate}/s"),
        Rate::Bits(rate) => format!("{} Mbit/s", rate / 1e6),
        Rate::Auto(RateRange { min, max }) => {
            let bound = |key: &str, rate: Option<f64>| rate.map_or(String::new(), |rate| format!(" {key} {rate}/s"));
            format!("auto{}{}", bound("min", min), bound("max", max))
        }
    }
}

pub(crate) struct RateValue(pub Rate);
from_value!(RateValue, |value| parse_rate(&text(value)).map(RateValue));

/// A rate for a direction in which nothing is answered.
pub(crate) struct FixedRate(pub Rate);
from_value!(FixedRate, |value| match parse_rate(&text(value))? {
    Rate::Auto(_) => Err("only a backend's rate can be learned; give a figure here, or leave it out".into()),
    rate => Ok(FixedRate(rate)),
});

/// A fraction above 0, up to 1.
#[derive(Clone, Copy)]
pub(crate) struct Share(pub f64);
from_value!(Share, |value| match quantity(&text(value)) {
    Some((percent, unit)) if unit == "%" && percent <= 100.0 => Ok(Share(percent / 100.0)),
    _ => Err(format!("{value} is not a share; write a percentage up to 100 in quotes, like \"5%\" or \"2.5%\"")),
});

/// A number of frames.
#[derive(Clone, Copy)]
pub(crate) enum FrameAmount {
    Share(f64),
    Frames(u32),
}
from_value!(FrameAmount, |value| match quantity(&text(value)) {
    Some((percent, unit)) if unit == "%" && percent <= 100.0 => Ok(FrameAmount::Share(percent / 100.0)),
    Some((frames, unit)) if unit.is_empty() && !text(value).contains('.') => Ok(FrameAmount::Frames(frames as u32)),
    _ => Err(format!("{value} is not an amount of frames; write a share like \"50%\" or a count like 4096")),
});

impl FrameAmount {
    pub(crate) fn of(self, frames: u32) -> u32 {
        match self {
            Self::Share(share) => (f64::from(frames) * share).round() as u32,
            Self::Frames(frames) => frames,
        }
    }
}

pub(crate) struct SizeValue(pub u64);
from_value!(SizeValue, |value| {
    let size = text(value).replace(|c: char| c == '_' || c.is_whitespace(), "").parse::<bytesize::ByteSize>();
    size.map(|size| SizeValue(size.as_u64()))
        .map_err(|_| format!("{value} is not a size; write it like \"10 GiB\" or \"500 MB\""))
});

#[derive(Clone, Copy)]
pub(crate) struct TimeValue(pub Duration);
from_value!(TimeValue, |value| match humantime::parse_duration(&text(value)) {
    Ok(time) if !time.is_zero() => Ok(TimeValue(time)),
    _ => Err(format!("{value} is not a length of time; write one above zero with its unit, like \"2s\" or \"100ms\"")),
});

pub(crate) struct AddressValue(pub std::net::SocketAddr);
from_value!(AddressValue, |value| match text(value).parse::<std::net::SocketAddr>() {
    Ok(address) if address.port() != 0 => Ok(AddressValue(address)),
    _ => Err(format!("{value} is not an address with a port; write it like \"127.0.0.1:9464\" or \"[::]:9464\"")),
});

/// The name of a backend, priority, source, rule or interface.
pub(crate) struct Name(pub String);
from_value!(Name, |value| name(value.as_str().ok_or("a name is text in quotes")?).map(Name));

impl Name {
    pub(crate) fn in_place(name: &Spanned<Self>) -> Spanned<String> {
        Spanned::new(name.span(), name.get_ref().0.clone())
    }
}

pub(crate) fn name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.len() > 64 || text.contains(is_invisible) || text.trim() != text {
        return Err(format!(
            "{text:?} is not a name; use 1 to 64 bytes, without control or invisible characters, or spaces at the ends"
        ));
    }
    Ok(text.to_owned())
}

/// A file or a folder.
pub(crate) struct FilePath(pub PathBuf);
from_value!(FilePath, |value| match value.as_str().ok_or("a path is text in quotes")? {
    path if path.starts_with('~') => Err("only a shell knows what `~` stands for; write the whole path".into()),
    path if path.is_empty() || path.contains(is_invisible) => {
        Err(format!("{path:?} is not a path; write one without control or invisible characters"))
    }
    path => Ok(FilePath(path.into())),
});

pub(crate) fn network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    match text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
        Ok(net) if net == net.trunc() => Ok(net),
        Ok(net) => Err(format!(
            "{net} could mean the network \"{}\" or the one host \"{}\"; write either",
            net.trunc(),
            net.addr()
        )),
        Err(_) => {
            Err(format!("{text:?} is not an address or network; write it like \"192.0.2.0/24\" or \"2001:db8::/32\""))
        }
    }
}

/// A list of networks, or one alone. `any` stands for every address.
pub(crate) struct Networks(pub Vec<IpNet>);
from_value!(Networks, |value| {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let parse =
        |text: String| if text.eq_ignore_ascii_case("any") { Ok(any_address()) } else { Ok(vec![network(&text)?]) };
    let networks = items.iter().map(text).map(parse).collect::<Result<Vec<_>, String>>()?.concat();
    if networks.is_empty() {
        Err("this list is empty; name a network, or \"any\"".into())
    } else {
        Ok(Networks(IpNet::aggregate(&networks)))
    }
});

/// Reads `deadbeef`, `de ad be ef`, `de:ad:be:ef`, `0xdeadbeef` and `0xde, 0xad`.
pub(crate) fn hex(text: &str) -> Result<Vec<u8>, String> {
    let groups = text.split(|c: char| c.is_whitespace() || ":,-_".contains(c));
    let bytes = groups
        .map(|group| hex::decode(group.trim_start_matches("0x").trim_start_matches("0X")))
        .collect::<Result<Vec<_>, _>>();
    bytes
        .map(|bytes| bytes.concat())
        .map_err(|_| format!("{text:?} is not hex; write two digits for each byte, like \"0a ff\""))
}
