//! Keeps a user's text from steering or deceiving the terminal that shows it.

use unicode_properties::{GeneralCategoryGroup, UnicodeGeneralCategory};

/// Control characters, and those that look like a space or like nothing: no-break, zero-width, changes of direction.
pub(crate) fn is_invisible(character: char) -> bool {
    let group = character.general_category_group();
    character != ' ' && matches!(group, GeneralCategoryGroup::Other | GeneralCategoryGroup::Separator)
}

/// One line, with a mark in place of each character that cannot be seen.
pub fn plain(text: &str) -> String {
    text.replace('\t', " ").replace(is_invisible, "\u{fffd}")
}

/// A TOML string on one line, with escapes for what cannot be seen.
pub fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match (character, u32::from(character)) {
            ('"' | '\\' | '\t' | '\r' | '\n', _) => quoted.extend(character.escape_default()),
            _ if !is_invisible(character) => quoted.push(character),
            // A short escape from 0x80 to 0xff would be refused when it is read back.
            (_, code @ (..0x80 | 0x100..=0xffff)) => quoted += &format!("\\u{code:04X}"),
            (_, code) => quoted += &format!("\\U{code:08X}"),
        }
    }
    quoted + "\""
}

/// The first short escape from 0x80 to 0xff in a TOML string with its quotes: its place, its spelling and its number.
pub(crate) fn byte_escape(string: &str) -> Option<(usize, &str, u8)> {
    // Single quotes have no escapes.
    if !string.starts_with('"') {
        return None;
    }
    let mut characters = string.char_indices();
    while let Some((at, _)) = characters.find(|&(_, character)| character == '\\') {
        let escape = match characters.next()?.1 {
            'x' => string.get(at..at + 4)?,
            'u' => string.get(at..at + 6)?,
            _ => continue,
        };
        if let Ok(byte @ 0x80..) = u8::from_str_radix(&escape[2..], 16) {
            return Some((at, escape, byte));
        }
    }
    None
}
