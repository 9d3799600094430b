//! Errors, written for the operator: each names its cause and, where there is one, the remedy.

use serde::{Deserialize, Serialize};
use std::fmt::{self, Debug, Display};

#[derive(Clone, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Error {
    /// The config is wrong.
    #[error("{0}")]
    Config(String),
    #[error("{0}")]
    Failure(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// As plain as [`Display`], since this is what a `main` that returns the error prints.
impl Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, formatter)
    }
}

impl Error {
    /// For `map_err`: says what could not be done, then why.
    pub fn cannot<E: Display>(what: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::Failure(format!("cannot {what}: {cause}"))
    }
}
