//! The kinds of backend. Each has a module here, which reads its own config keys and opens its way out.
//!
//! To add a kind, write a module with a [`KindParser`] and a [`BackendKind`], and name it in the two lists below.
//! `local.rs` is an example that sends from the worker, and `nats.rs` one that sends from a thread of its own.

pub(crate) mod bridge;
pub(crate) mod handler;
pub(crate) mod local;
pub(crate) mod nats;
pub(crate) mod servers;

pub(crate) const KINDS: &[KindParser] =
    &[bridge::PARSER, local::PARSER, servers::PARSER, nats::PARSER, handler::PARSER];

// What the kinds share.
mod keys;
mod lanes;
mod outage;
mod setup;
mod tls;

pub(crate) use keys::{BackendTable, KindKeys};
pub(crate) use setup::{BackendSetup, BackendThread, OpenedBackends, ServerControl};

use crate::Result;
use crate::host::Findings;
use crate::parse::ParseResult;
use floodway_engine::settings::{EngineFeatures, Rate, Settings};
use std::any::Any;
use std::fmt::Debug;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

/// The most destinations that a gate keeps track of.
const MAX_DESTINATIONS: usize = 1024;

/// How a kind is written in a `[[backend]]` table.
pub(crate) struct KindParser {
    /// The key that chooses this kind.
    pub key: &'static str,
    pub value: KindValue,
    /// The other keys that it reads.
    pub options: &'static [&'static str],
    pub parse: fn(&BackendTable<'_>) -> ParseResult<Arc<dyn BackendKind>>,
}

/// What the key that chooses a kind takes.
pub(crate) enum KindValue {
    /// `true`. `false` is like leaving the key out.
    Flag,
    /// Something like this example, which advice shows.
    Like(&'static str),
}

/// One backend's kind, with the settings that belong to that kind.
pub(crate) trait BackendKind: DynEq + Debug + Send + Sync {
    /// Gives the backend's owners their [`Egress`](crate::transport::Egress), and adds any threads that it needs.
    fn open(&self, backend: usize, setup: &mut BackendSetup<'_>) -> Result<()>;

    /// Where it is, for `floodway check`.
    fn describe(&self) -> String;

    /// Whether its datagrams end in floodway. If so, floodway binds its UDP ports, and XDP goes on steering for it
    /// while a worker hangs.
    fn terminates_udp(&self) -> bool;

    /// The other port of the bridge, if that is where its messages leave.
    fn interface(&self) -> Option<&str> {
        None
    }

    /// Whether nothing pushes back, so that the config must give a `rate`.
    fn needs_rate(&self) -> bool {
        self.interface().is_some()
    }

    /// Whether floodway sees its replies, so that its rate can be `auto`.
    fn can_learn_rate(&self) -> bool {
        self.needs_rate()
    }

    /// Whether it takes only what is for this host's own addresses, as they come and go.
    fn is_host_only(&self) -> bool {
        false
    }

    /// The addresses that it sends to by AF_XDP, where their routes allow.
    fn udp_servers(&self) -> Vec<IpAddr> {
        Vec::new()
    }

    /// What its engine must do beyond the usual.
    fn features(&self) -> EngineFeatures {
        EngineFeatures::default()
    }

    /// The files that it reads while it runs.
    fn files(&self) -> Vec<&PathBuf> {
        Vec::new()
    }

    /// Adds its checks to `floodway doctor`.
    fn diagnose(&self, _backend: usize, _settings: &Settings, _findings: &mut Findings) {}
}

/// Why a kind cannot have a rate, if it cannot. `sweeps` says whether any of its priorities does.
pub(crate) fn refuse_rate(kind: &dyn BackendKind, rate: Rate, sweeps: bool) -> Option<&'static str> {
    match rate {
        Rate::Unlimited if sweeps && kind.needs_rate() => {
            Some("a backlog from disk would swamp an unlimited backend; set a rate, or use priorities without `sweep`")
        }
        Rate::Auto(_) if !kind.can_learn_rate() => {
            Some("\"auto\" learns from UDP replies, and this backend sets its own pace; give it no rate, or a figure")
        }
        _ => None,
    }
}

/// By backend, its kind.
#[derive(Clone, Debug)]
pub struct BackendKinds(pub(crate) Vec<Arc<dyn BackendKind>>);

impl BackendKinds {
    /// Where a backend is, in words.
    pub fn describe(&self, backend: usize) -> String {
        self.0[backend].describe()
    }

    /// Whether a backend takes only what is for this host's own addresses.
    pub fn is_host_only(&self, backend: usize) -> bool {
        self.0[backend].is_host_only()
    }

    /// A backend's settings, if it is of this kind.
    pub fn get<T: Any>(&self, backend: usize) -> Option<&T> {
        let kind: &dyn Any = &*self.0[backend];
        kind.downcast_ref()
    }

    /// The first backend of this kind.
    pub(crate) fn position<T: Any>(&self) -> Option<usize> {
        (0..self.0.len()).find(|&backend| self.get::<T>(backend).is_some())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &dyn BackendKind> {
        self.0.iter().map(|kind| &**kind)
    }
}

impl PartialEq for BackendKinds {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.iter().zip(other.iter()).all(|(own, other)| own.is_same(other))
    }
}

/// Lets a reload tell whether a backend has changed. Deriving `PartialEq` is enough.
pub(crate) trait DynEq: Any {
    fn is_same(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> DynEq for T {
    fn is_same(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}
