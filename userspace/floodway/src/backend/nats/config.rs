//! A NATS backend's settings.

use crate::backend::BackendTable;
use crate::backend::tls::TlsFiles;
use crate::parse::text::is_invisible;
use crate::parse::units::FilePath;
use crate::parse::{ParseError, ParseResult, ensure};
use std::path::PathBuf;
use toml::Spanned;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NatsConfig {
    /// URLs, without any user or password.
    pub servers: Vec<String>,
    /// By priority.
    pub subjects: Vec<String>,
    pub in_flight: u32,
    pub(super) login: Option<Login>,
    pub(super) tls: TlsFiles,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Login {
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

impl NatsConfig {
    pub(super) fn parse(table: &BackendTable<'_>) -> ParseResult<Self> {
        let in_flight = table.in_flight()?.unwrap_or(256);
        let urls = table.chosen::<String>("nats")?;
        // With an at sign, the advice would itself be starred as a login.
        let advice = "write a URL like \"nats://host:4222\" or \"tls://host\", or several with commas between; \
                      a login goes before the host, percent-encoded";
        let parts: Option<(Vec<_>, Vec<_>)> = urls.get_ref().split(',').map(split).collect();
        let (servers, logins) = parts.ok_or_else(|| ParseError::at(&urls, advice))?;
        let file = table.get::<FilePath>("credentials")?.map(|path| Login::File(path.into_inner().0));
        let mut logins = logins.into_iter().flatten().chain(file);
        let login = logins.next();
        let is_one_login = logins.all(|other| Some(other) == login);
        ensure(is_one_login, &urls, "give one login for all servers: in a URL, or in `credentials`")?;

        let pattern = table.get("subject")?.unwrap_or(Spanned::new(urls.span(), "floodway.{priority}".into()));
        let subjects = table.priorities.iter().map(|priority| subject(&pattern, table.name, priority));
        let subjects = subjects.collect::<ParseResult<_>>()?;

        Ok(Self { servers, subjects, in_flight, login, tls: TlsFiles::parse(table, &urls)? })
    }
}

/// Fills in a subject's placeholders.
fn subject(pattern: &Spanned<String>, backend: &str, priority: &str) -> ParseResult<String> {
    let mut subject = pattern.get_ref().clone();
    for (kind, name) in [("backend", backend), ("priority", priority)] {
        let placeholder = format!("{{{kind}}}");
        let advice = format!(
            "the {kind} {name:?} becomes one word of a NATS subject; name it without spaces and any of . * > {{ }}"
        );
        ensure(is_word(name) || !subject.contains(&placeholder), pattern, advice)?;
        subject = subject.replace(&placeholder, name);
    }
    let advice = format!(
        "{subject:?} is no subject to publish to; use words, {{priority}} and {{backend}} between dots, without spaces or wildcards"
    );
    ensure(subject.len() <= 1024 && subject.split('.').all(is_word), pattern, advice)?;
    Ok(subject)
}
