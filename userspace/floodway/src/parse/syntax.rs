//! What TOML's parser refuses, in terms of what the user did: pasted from a page, or left out quotes or brackets.

use super::text::is_invisible;
use super::{ParseError, ParseResult};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, ValueDeserializer};

/// The tables and values of a text, each with its place.
pub(crate) fn document(text: &str) -> ParseResult<Spanned<DeTable<'_>>> {
    DeTable::parse(text).map_err(|error| misspelt(&error, text))
}

pub(crate) fn from_document<'a, T: Deserialize<'a>>(document: Spanned<DeTable<'a>>, text: &str) -> ParseResult<T> {
    T::deserialize(Deserializer::from(document)).map_err(|error| mistyped(&error, text))
}

pub(crate) fn from_value<'a, T: Deserialize<'a>>(value: Spanned<DeValue<'a>>, text: &str) -> ParseResult<T> {
    let span = value.span();
    T::deserialize(ValueDeserializer::from(value)).map_err(|error| ParseError { span, ..mistyped(&error, text) })
}

/// Where the line with the error starts, and that line.
fn line_of<'a>(error: &toml::de::Error, text: &'a str) -> (usize, &'a str) {
    let before = &text[..text.floor_char_boundary(error.span().unwrap_or_default().start)];
    let first = if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 };
    let start = before.rfind('\n').map_or(first, |end| end + 1);
    (start, text[start..].lines().next().unwrap_or_default())
}

/// For text that is not TOML.
pub(crate) fn misspelt(error: &toml::de::Error, text: &str) -> ParseError {
    let (start, line) = line_of(error, text);
    let (at, message) = if line.trim_start().starts_with("```") {
        (start, "this is a Markdown fence, which is no part of a config; remove the line".into())
    } else if let Some(at) = line.find('\r') {
        (start + at, "a line ends in a carriage return alone; save the file with LF or CRLF line endings".into())
    } else if let Some((at, stray)) = stray(line) {
        let code = format!("U+{:04X}", u32::from(stray));
        let message = match stray {
            _ if is_curly(stray) => format!("{stray} is a typographic quote; type a straight one, \", in its place"),
            '\u{a0}' | '\u{202f}' => format!("this is a no-break space ({code}); type an ordinary one in its place"),
            _ if is_invisible(stray) => format!("this is an invisible character ({code}); remove it"),
            _ => format!("{stray} ({code}) can stand only in quotes or a comment; type it again in ASCII"),
        };
        (start + at, message)
    } else {
        let unquoted = ["must be quoted", "invalid float"].iter().any(|words| error.message().contains(words));
        let advice = "this value needs quotes, as all but plain numbers, `true` and `false` do";
        (error.span().unwrap_or_default().start, if unquoted { advice } else { error.message() }.into())
    };
    ParseError { span: at..at, message }
}

/// For TOML with a key or a value that does not belong.
pub(crate) fn mistyped(error: &toml::de::Error, text: &str) -> ParseError {
    let message = error.message();
    let remedy = match message.strip_prefix("invalid type: ").and_then(|types| types.rsplit_once(", expected ")) {
        Some(("map", "a sequence")) if line_of(error, text).1.trim_start().starts_with('[') => {
            "; there can be several of these, so double the brackets, like [[backend]]"
        }
        Some((_, "a sequence")) => "; put it in square brackets",
        Some((found, "a string")) if found != "sequence" && found != "map" => "; put it in quotes",
        Some((found, "a boolean")) if found.starts_with("string") => "; write true or false, without quotes",
        Some((found, "u16" | "u32" | "u64" | "usize")) if found.starts_with("string") => {
            "; write a plain number, without quotes"
        }
        _ => "",
    };
    ParseError { span: error.span().unwrap_or_default(), message: format!("{message}{remedy}") }
}

fn is_curly(character: char) -> bool {
    "“”„‘’«»".contains(character)
}

/// The first character that TOML does not take outside strings and comments, or a curly quote that was meant to
/// close a string.
fn stray(line: &str) -> Option<(usize, char)> {
    let mut characters = line.char_indices();
    let mut open = None;
    let mut curly = None;
    while let Some((at, character)) = characters.next() {
        match (open, character) {
            (None, '#') => break,
            (None, '"' | '\'') => open = Some(character),
            (None, ' '..='~' | '\t') => {}
            (None, _) => return Some((at, character)),
            (Some('"'), '\\') => drop(characters.next()),
            (Some(quote), _) if character == quote => (open, curly) = (None, None),
            (Some(_), _) => curly = curly.or(is_curly(character).then_some((at, character))),
        }
    }
    curly
}
