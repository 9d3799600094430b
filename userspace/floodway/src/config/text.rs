//! Keeps a user's text from steering or deceiving the terminal that shows it.

/// Control characters, and those that look like a space or like nothing: no-break, zero-width, changes of direction.
pub(super) fn is_invisible(character: char) -> bool {
    // Rust's escaping knows which these are. The space keeps it from escaping a combining accent too.
    let is_escaped = || String::from_iter([' ', character]).escape_debug().any(|shown| shown == '\\');
    character.is_control() || (!character.is_ascii() && is_escaped())
}

/// One line, with a mark in place of each character that cannot be seen.
pub fn plain(text: &str) -> String {
    text.replace('\t', " ").replace(is_invisible, "\u{fffd}")
}

/// A TOML string on one line, with escapes for what cannot be seen.
pub(super) fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match (character, u32::from(character)) {
            ('"' | '\\' | '\t' | '\r' | '\n', _) => quoted.extend(character.escape_default()),
            _ if !is_invisible(character) => quoted.push(character),
            (_, code @ ..=0xffff) => quoted += &format!("\\u{code:04X}"),
            (_, code) => quoted += &format!("\\U{code:08X}"),
        }
    }
    quoted + "\""
}
