//! A mistake in a config, shown at its place and without any secret on that line.

use super::Optional;
use super::text::plain;
use crate::Error;
use std::ops::{Range, RangeInclusive};
use toml::Spanned;

pub(crate) type ParseResult<T> = Result<T, ParseError>;

pub(crate) fn ensure<T>(holds: bool, at: &Spanned<T>, message: impl Into<String>) -> ParseResult<()> {
    if holds { Ok(()) } else { Err(ParseError::at(at, message)) }
}

pub(crate) fn within(value: &Optional<u32>, range: RangeInclusive<u32>) -> ParseResult<Option<u32>> {
    let Some(value) = value else { return Ok(None) };
    let advice = format!("choose a number from {} to {}", range.start(), range.end());
    ensure(range.contains(value.get_ref()), value, advice)?;
    Ok(Some(*value.get_ref()))
}

/// What is wrong, and where in the text.
#[derive(Debug)]
pub(crate) struct ParseError {
    pub span: Range<usize>,
    pub message: String,
}

impl ParseError {
    pub(crate) fn at<T>(value: &Spanned<T>, message: impl Into<String>) -> Self {
        Self { span: value.span(), message: message.into() }
    }

    /// Names the file and line, and quotes the line with a mark under the place.
    pub(crate) fn explain(&self, origin: &str, text: &str) -> Error {
        const CONTEXT: usize = 60;
        let text = &hide_logins(&hide_urls(text));
        let (before, after) = text.split_at(text.floor_char_boundary(self.span.start));
        let number = before.split('\n').count();
        let lead = before.rsplit('\n').next().unwrap_or_default();
        let column = lead.chars().count();
        let line =
            lead.chars().skip(column.saturating_sub(CONTEXT)).chain(after.lines().next().unwrap_or_default().chars());
        let line: String = line.take(2 * CONTEXT).collect();
        let message = plain(hide_logins(&self.message).trim_end());
        let line = plain(&line);
        let indent = column.min(CONTEXT);
        Error::Config(format!("{origin}:{number}:{}: {message}\n    {line}\n    {:indent$}^", column + 1, ""))
    }
}

/// Stars the rest of each line that gives NATS's URLs. In a wrong one, nothing tells a password from a host.
/// Unlike [`hide_logins`], it is not for messages, whose advice names that key.
fn hide_urls(text: &str) -> String {
    let hide = |line: &str| {
        let is_key = |&at: &usize| line[..at].trim_end_matches([' ', '\t', '"', '\'']).ends_with("nats");
        let Some(sign) = line.match_indices('=').map(|(at, _)| at).find(is_key) else { return line.into() };
        let start = sign + 1;
        let end = line.trim_end().len();
        format!("{}{}{}", &line[..start], "*".repeat(end - start), &line[end..])
    };
    text.split_inclusive('\n').map(hide).collect()
}

/// Puts stars, byte for byte, in place of what may be a login: in a URL, even a mistyped one, or under a guessed key.
fn hide_logins(text: &str) -> String {
    let hide = |line: &str| {
        if let Some((key, value)) = line.split_once('=')
            && ["pass", "token", "secret", "seed", "jwt"].iter().any(|word| key.to_lowercase().contains(word))
        {
            return format!("{key}={}{}", "*".repeat(value.trim_end().len()), &value[value.trim_end().len()..]);
        }
        let end = line.rfind('@').unwrap_or(0);
        let value = || line[..end].find("nats").and_then(|key| Some(key + line[key..end].find('=')? + 1));
        match line[..end].find("://").map(|scheme| scheme + 3).or_else(value) {
            Some(start) => format!("{}{}{}", &line[..start], "*".repeat(end - start), &line[end..]),
            None => line.into(),
        }
    };
    text.split_inclusive('\n').map(hide).collect()
}
