//! The config file, checked. `docs/config.md` describes it.

mod backends;
mod builder;
mod condition;
mod edit;
mod file;
mod ingress;
mod priorities;
mod reload;
mod resolve;
mod rules;
mod save;
mod thresholds;

pub use crate::backend::BackendKinds;
#[cfg(feature = "nats")]
pub use crate::backend::nats::NatsConfig;
pub use crate::parse::text::{plain, quoted};
pub use crate::parse::units::{parse_rate, show_rate};
pub use crate::plan::XdpMode;
pub use crate::preset::{PRESETS, Preset};
pub use builder::Builder;
pub use edit::RuleEdit;
pub use ingress::Ingress;
pub use rules::{RuleSet, Rules, WrittenRule};
pub(crate) use save::EditedFile;

use crate::host::Interfaces;
use crate::plan::{PlanRequest, WorkerPlan, XdpOptions};
use crate::transport::UdpTransport;
use crate::{Error, Result};
use floodway_engine::BackendSet;
use floodway_engine::settings::{Backend, Settings};
use floodway_spool::Queue;
use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};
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
    pub ingress: Ingress,
    pub xdp_mode: XdpMode,
    /// If it is not chosen, zero-copy is used on the drivers where it is known to be sound.
    pub zero_copy: Option<bool>,
    pub kinds: BackendKinds,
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
        let config = file::parse(text).and_then(|(file, kind_keys)| resolve::resolve(file, &kind_keys, text));
        config.map_err(|error| error.explain(origin, text))
    }

    pub fn priority_named(&self, backend: usize, name: &str) -> Result<usize> {
        let priorities = &self.settings.backends[backend].priorities;
        position("priority", priorities.iter().map(|priority| &priority.name), name).map_err(Error::Failure)
    }

    /// The backend that a command is for. It need not name the only one.
    pub(crate) fn chosen_backend(&self, name: Option<&str>) -> Result<usize> {
        match (name, &self.settings.backends[..]) {
            (Some(name), _) => self.backend_named(name),
            (None, [_]) => Ok(0),
            (None, all) => {
                let names: Vec<_> = all.iter().map(|backend| &backend.name).collect();
                Err(Error::Failure(format!("there are several backends; choose one of {names:?} with --backend")))
            }
        }
    }

    pub fn backend_named(&self, name: &str) -> Result<usize> {
        position("backend", self.settings.backends.iter().map(|backend| &backend.name), name).map_err(Error::Failure)
    }

    /// The backends whose datagrams end in floodway.
    pub(crate) fn terminated(&self) -> BackendSet {
        BackendSet::from_flags(self.kinds.iter().map(|kind| kind.terminates_udp()))
    }

    pub(crate) fn terminated_ports(&self) -> BTreeSet<u16> {
        self.terminated().iter().flat_map(|backend| self.settings.backends[backend].ports.clone()).collect()
    }

    /// Binds those ports, if there are any.
    pub(crate) fn open_udp(&self) -> Result<Option<UdpTransport>> {
        let open = || UdpTransport::open(self.ingress.udp_binding(), self.terminated(), self.terminated_ports());
        (!self.terminated().is_empty()).then(open).transpose()
    }

    /// Each interface once, the terminals' first.
    pub(crate) fn interface_names(&self) -> Vec<&str> {
        let mut names = Vec::from_iter(self.ingress.interface());
        for name in self.kinds.iter().filter_map(|kind| kind.interface()) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    pub(crate) fn xdp_options(&self) -> XdpOptions {
        XdpOptions {
            mode: self.xdp_mode,
            zero_copy: self.zero_copy,
            busy_poll: self.busy_poll,
            fail_closed: self.terminated(),
        }
    }

    /// Shares this host's queues and CPUs out among workers.
    pub(crate) fn plan(&self, interfaces: &Interfaces) -> Result<WorkerPlan> {
        let passing = |name: &str| {
            let is_terminals = self.ingress.interface() == Some(name);
            BackendSet::from_flags(self.kinds.iter().map(|kind| is_terminals || kind.interface() == Some(name)))
        };
        let request = PlanRequest {
            settings: &self.settings,
            ports: self.interface_names().into_iter().map(|name| (name, passing(name))).collect(),
            servers: self.kinds.iter().flat_map(|kind| kind.udp_servers()).collect(),
            terminated: self.terminated(),
            xdp: self.xdp_options(),
            ring: self.ring,
            cpus: self.cpus.as_deref(),
        };
        request.plan(interfaces)
    }

    /// The files and folders that a gateway with this config uses.
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let own = [self.path.as_ref(), self.socket.as_ref(), self.sweeps().then_some(&self.spool_directory)];
        own.into_iter().flatten().chain(self.kinds.iter().flat_map(|kind| kind.files()))
    }

    pub fn sweeps(&self) -> bool {
        self.settings.backends.iter().any(Backend::sweeps)
    }

    /// The backend and priority of each of the spool's queues, in order, and the names that they have on disk.
    pub fn spool_queues(&self) -> (Vec<(usize, usize)>, Vec<Queue>) {
        let queues = self.settings.backends.iter().enumerate().flat_map(|(at, backend)| {
            let sweeping = backend.priorities.iter().enumerate().filter(|(_, priority)| priority.sweep);
            sweeping.map(move |(rank, priority)| {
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
