//! The config file, checked. `docs/config.md` describes it.

mod builder;
mod condition;
mod file;
#[cfg(feature = "nats")]
mod nats;
mod outlet;
mod reload;
mod resolve;
mod rules;
mod syntax;
mod text;
mod units;

pub use builder::Builder;
#[cfg(feature = "nats")]
pub(crate) use nats::Login;
#[cfg(feature = "nats")]
pub use nats::Nats;
pub use outlet::{Inlet, Outlet};
pub use rules::Rules;
pub(crate) use rules::Saved;
pub use text::plain;
pub use units::{parse_rate, show_rate};

use crate::{Error, Result};
use floodway_engine::settings::Settings;
use floodway_spool::Queue;
use serde::{Deserialize, Serialize};
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

pub const DEFAULT_SOCKET: &str = "/run/floodway/control.sock";
const MAX_FILE: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub struct Config {
    /// The file that it came from, which a reload reads again.
    pub path: Option<PathBuf>,
    pub settings: Settings,
    pub rules: Rules,
    /// Whether `settings.hash_key` was chosen, not drawn at random.
    pub fixed_hash_key: bool,
    pub inlet: Inlet,
    pub xdp_mode: XdpMode,
    /// By backend.
    pub outlets: Vec<Outlet>,
    /// Entries in each RX ring, if chosen.
    pub ring: Option<u32>,
    pub cpus: Option<Vec<usize>>,
    pub busy_poll: bool,
    /// The control socket. An application with a handler has none unless it names one.
    pub socket: Option<PathBuf>,
    /// Where `floodway run` serves Prometheus metrics. The library leaves that to its application.
    pub metrics: Option<std::net::SocketAddr>,
    pub spool_directory: PathBuf,
    pub spool_size: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XdpMode {
    #[default]
    Auto,
    Native,
    Generic,
}

/// What is wrong, and where in the text.
#[derive(Debug)]
struct Fault {
    span: Range<usize>,
    message: String,
}

impl Fault {
    fn at<T>(value: &toml::Spanned<T>, message: impl Into<String>) -> Self {
        Self { span: value.span(), message: message.into() }
    }

    /// Names the file and line, and quotes the line with a mark under the place.
    fn explain(&self, origin: &str, text: &str) -> Error {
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

/// The text of a config file, within the size limit.
fn read(path: &Path) -> Result<String> {
    let refuse = |cause: &dyn std::fmt::Display| Error::Config(format!("{}: {cause}", path.display()));
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)).map_err(|error| {
        match error.kind() {
            ErrorKind::NotFound => {
                refuse(&"there is no such file; `floodway init syslog` prints a config to start from")
            }
            _ => refuse(&error),
        }
    })?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(refuse(&"a config file may have 4 MiB at most"));
    }
    if bytes.contains(&0) {
        return Err(refuse(
            &"this has zero bytes, as UTF-16 and captures do; if it is the config, save the file as UTF-8",
        ));
    }
    String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n').count();
        Error::Config(format!("{}:{line}: this is not UTF-8 text; save the file as UTF-8", path.display()))
    })
}

impl Config {
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let config = Self::parse_from(&path.display().to_string(), &read(path)?)?;
        Ok(Self { path: std::path::absolute(path).ok(), ..config })
    }

    /// Reads a config from its text.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_from("config", text)
    }

    fn parse_from(origin: &str, text: &str) -> Result<Self> {
        syntax::parse(text).and_then(|file| resolve::resolve(file, text)).map_err(|fault| fault.explain(origin, text))
    }

    pub fn priority_named(&self, name: &str) -> Result<usize> {
        position("priority", self.settings.priorities.iter().map(|priority| &priority.name), name)
            .map_err(Error::Failure)
    }

    pub fn backend_named(&self, name: &str) -> Result<usize> {
        position("backend", self.settings.backends.iter().map(|backend| &backend.name), name).map_err(Error::Failure)
    }

    /// The set of backends whose datagrams end in floodway.
    pub(crate) fn terminated(&self) -> u64 {
        floodway_engine::set_of(self.outlets.iter().map(Outlet::terminates))
    }

    /// The files and folders that a gateway with this config uses.
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let own = [self.path.as_ref(), self.socket.as_ref(), self.sweeps().then_some(&self.spool_directory)];
        own.into_iter().flatten().chain(self.outlets.iter().flat_map(Outlet::files))
    }

    pub fn sweeps(&self) -> bool {
        self.settings.priorities.iter().any(|priority| priority.sweep)
    }

    /// The backend and priority of each of the spool's queues, in order, and the names that they have on disk.
    pub fn spool_queues(&self) -> (Vec<(usize, usize)>, Vec<Queue>) {
        let Settings { backends, priorities, .. } = &self.settings;
        let sweeping = || priorities.iter().enumerate().filter(|(_, priority)| priority.sweep);
        let queues = backends.iter().enumerate().flat_map(|(at, backend)| {
            sweeping().map(move |(rank, priority)| {
                ((at, rank), Queue { backend: backend.name.clone(), priority: priority.name.clone(), rank })
            })
        });
        queues.unzip()
    }
}

fn position<'a>(kind: &str, names: impl Iterator<Item = &'a String> + Clone, name: &str) -> Result<usize, String> {
    let missing = || format!("there is no {kind} named {name:?}; use one of {:?}", names.clone().collect::<Vec<_>>());
    names.clone().position(|known| known == name).ok_or_else(missing)
}
