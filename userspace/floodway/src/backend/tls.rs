//! The `tls_` keys of a backend.

use super::keys::BackendTable;
use crate::parse::units::FilePath;
use crate::parse::{ParseResult, ensure};
use std::path::PathBuf;
use toml::Spanned;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TlsFiles {
    /// The certificates to trust in place of the system's.
    pub ca: Option<PathBuf>,
    /// The client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl TlsFiles {
    /// A mistake is shown `at` the key that has chosen the kind.
    pub(super) fn parse<T>(table: &BackendTable<'_>, at: &Spanned<T>) -> ParseResult<Self> {
        let path = |key: &str| Ok(table.get::<FilePath>(key)?.map(|path| path.into_inner().0));
        let certificate = path("tls_cert")?;
        let key = path("tls_key")?;
        ensure(certificate.is_some() == key.is_some(), at, "give `tls_cert` and `tls_key` together")?;
        Ok(Self { ca: path("tls_ca")?, identity: certificate.zip(key) })
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.ca.iter().chain(self.identity.iter().flat_map(|(certificate, key)| [certificate, key]))
    }
}
