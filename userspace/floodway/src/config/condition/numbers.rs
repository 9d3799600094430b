//! Numbers and ranges in conditions, some of which may be given by name.

use crate::parse::units;
use std::ops::RangeInclusive;
use toml::Value;

/// The names of a field's values, as its protocol or its tools spell them.
pub(super) type Names = &'static [(&'static str, u64)];

/// Neither case nor hyphens matter.
fn named(text: &str, names: Names) -> Option<u64> {
    let letters = |name: &str| name.trim().replace(['-', '_'], "").to_lowercase();
    let wanted = letters(text);
    names.iter().find(|(name, _)| letters(name) == wanted).map(|&(_, number)| number)
}

pub(super) fn number(text: &str, most: u64, names: Names) -> Result<u64, String> {
    let digits = text.trim().replace('_', "").to_lowercase();
    let number = digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16));
    let refuse = || match Vec::from_iter(names.iter().map(|&(name, _)| name)).join(", ").as_str() {
        "" => {
            format!("{text:?} is not a number from 0 to {most}; write one like 32 or 0x20, or a range like \"32..=37\"")
        }
        names => format!("{text:?} is neither a number from 0 to {most} nor one of {names}"),
    };
    number.ok().filter(|&number| number <= most).or_else(|| named(text, names)).ok_or_else(refuse)
}

pub(super) fn range(value: &Value, most: u64, names: Names) -> Result<RangeInclusive<u64>, String> {
    let text = units::text(value);
    // A name has hyphens of its own.
    let by_hyphen = || text.split_once('-').filter(|(low, _)| low.trim().starts_with(|it: char| it.is_ascii_digit()));
    let (low, high) = match text.split_once("..=").or_else(by_hyphen) {
        None if text.contains("..") => {
            return Err(format!("{text:?} may or may not include its end; write \"FIRST..=LAST\""));
        }
        ends => ends.unwrap_or((&text, &text)),
    };
    let range = number(low, most, names)?..=number(high, most, names)?;
    if range.is_empty() { Err(format!("the range {text:?} is empty; put its lower end first")) } else { Ok(range) }
}
