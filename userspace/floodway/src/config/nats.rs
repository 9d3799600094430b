//! A NATS backend's settings.

use super::resolve::{Result, ensure};
use super::text::is_invisible;
use super::units::Place;
use super::{Fault, file};
use std::path::PathBuf;
use toml::Spanned;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nats {
    /// URLs, without any user or password.
    pub servers: Vec<String>,
    /// By priority.
    pub subjects: Vec<String>,
    pub in_flight: u32,
    pub(crate) login: Option<Login>,
    pub(crate) tls_ca: Option<PathBuf>,
    /// The client's certificate and key.
    pub(crate) tls_identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Login {
    Token(String),
    Password { user: String, password: String },
    File(PathBuf),
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(secret)")
    }
}

/// Parts a URL from the login in it.
fn split(url: &str) -> Option<(String, Option<Login>)> {
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (scheme, rest) = url.trim().split_once("://").filter(|(scheme, _)| ["nats", "tls"].contains(scheme))?;
    let (login, host) = rest.rsplit_once('@').map_or((None, rest), |(login, host)| (Some(login), host));
    let login = login.map(|login| match login.split_once(':') {
        Some((user, password)) => Login::Password { user: decode(user), password: decode(password) },
        None => Login::Token(decode(login)),
    });
    let server = format!("{scheme}://{host}");
    (!host.is_empty() && server.parse::<async_nats::ServerAddr>().is_ok()).then_some((server, login))
}

/// Whether NATS reads this as one plain token of a subject.
fn is_word(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c| is_invisible(c) || " .*>{}".contains(c))
}

impl Nats {
    pub(super) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let login = if let Some(Login::File(path)) = &self.login { Some(path) } else { None };
        login
            .into_iter()
            .chain(&self.tls_ca)
            .chain(self.tls_identity.iter().flat_map(|(certificate, key)| [certificate, key]))
    }

    pub(super) fn resolve(
        table: &file::Backend,
        urls: &Spanned<String>,
        priorities: &[String],
        in_flight: u32,
    ) -> Result<Self> {
        // With an at sign, the advice would itself be starred as a login.
        let advice = "write a URL like \"nats://host:4222\" or \"tls://host\", or several with commas between; \
                      a login goes before the host, percent-encoded";
        let parts: Option<(Vec<_>, Vec<_>)> = urls.get_ref().split(',').map(split).collect();
        let (servers, logins) = parts.ok_or_else(|| Fault::at(urls, advice))?;
        let file = table.credentials.as_ref().map(|path| Login::File(path.get_ref().0.clone()));
        let mut logins = logins.into_iter().flatten().chain(file);
        let login = logins.next();
        ensure(
            logins.all(|other| Some(other) == login),
            urls,
            "give one login for all servers: in a URL, or in `credentials`",
        )?;

        let pattern = table.subject.as_ref().map_or("floodway.{priority}", |subject| subject.get_ref());
        let at = table.subject.as_ref().unwrap_or(urls);
        let subject = |priority: &String| {
            let mut subject = pattern.to_owned();
            for (kind, name) in [("backend", &table.name.get_ref().0), ("priority", priority)] {
                let hole = format!("{{{kind}}}");
                let advice = format!(
                    "the {kind} {name:?} becomes one word of a NATS subject; name it without spaces and any of . * > {{ }}"
                );
                ensure(is_word(name) || !subject.contains(&hole), at, advice)?;
                subject = subject.replace(&hole, name);
            }
            let advice = format!(
                "{subject:?} is no subject to publish to; use words, {{priority}} and {{backend}} between dots, without spaces or wildcards"
            );
            ensure(subject.len() <= 1024 && subject.split('.').all(is_word), at, advice).map(|()| subject)
        };
        let path = |path: &file::Optional<Place>| path.as_ref().map(|path| path.get_ref().0.clone());
        ensure(table.tls_cert.is_some() == table.tls_key.is_some(), urls, "give `tls_cert` and `tls_key` together")?;
        Ok(Self {
            servers,
            subjects: priorities.iter().map(subject).collect::<Result<_>>()?,
            in_flight,
            login,
            tls_ca: path(&table.tls_ca),
            tls_identity: path(&table.tls_cert).zip(path(&table.tls_key)),
        })
    }
}
