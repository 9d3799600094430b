//! Reading TOML as people write it: values with units, and errors that point at their place.

mod error;
pub(crate) mod syntax;
pub(crate) mod text;
pub(crate) mod units;

pub(crate) use error::{ParseError, ParseResult, ensure, within};

/// A key that may be left out, with its place in the text.
pub(crate) type Optional<T> = Option<toml::Spanned<T>>;
