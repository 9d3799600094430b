//! Where terminals and backends are, and how fast a backend may be sent to.

use super::resolve::{Result, ensure, within};
use super::{Fault, file};
use floodway_engine::Rate;
use std::net::SocketAddr;
use toml::Spanned;

/// Where the terminals' messages come in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Inlet {
    /// By XDP.
    Interface(String),
    /// By an ordinary socket alone, which takes no privileges.
    Listen(SocketAddr),
}

/// Where a backend's messages go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outlet {
    /// Out of another port of the bridge.
    Interface(String),
    /// Into this host's own stack.
    Local,
    #[cfg(feature = "nats")]
    Nats(Box<super::Nats>),
    /// To the application.
    Handler { in_flight: u32 },
}

impl Inlet {
    pub fn interface(&self) -> Option<&str> {
        if let Self::Interface(name) = self { Some(name) } else { None }
    }

    pub(super) fn resolve(table: &Spanned<file::Terminals>) -> Result<Self> {
        match (&table.get_ref().interface, &table.get_ref().listen) {
            (Some(interface), None) => Ok(Self::Interface(interface.0.clone())),
            (None, Some(listen)) => {
                let address = listen.get_ref().parse().ok().filter(|address: &SocketAddr| address.port() > 0);
                let advice = "write an address and a port, like \"127.0.0.1:8583\", or \"[::]:8583\" for every address";
                address.map(Self::Listen).ok_or_else(|| Fault::at(listen, advice))
            }
            _ => Err(Fault::at(
                table,
                "say where the terminals are, with one of `interface = \"eth1\"` and `listen = \"127.0.0.1:8583\"`",
            )),
        }
    }
}

impl Outlet {
    pub fn interface(&self) -> Option<&str> {
        if let Self::Interface(name) = self { Some(name) } else { None }
    }

    pub(super) fn files(&self) -> Vec<&std::path::PathBuf> {
        match self {
            #[cfg(feature = "nats")]
            Self::Nats(nats) => nats.files().collect(),
            _ => Vec::new(),
        }
    }

    /// Whether datagrams end in floodway, which then owns the backend's ports.
    pub fn terminates(&self) -> bool {
        !matches!(self, Self::Interface(_) | Self::Local)
    }

    #[cfg_attr(not(feature = "nats"), expect(unused_variables))]
    pub(super) fn resolve(table: &Spanned<file::Backend>, inlet: &Inlet, priorities: &[String]) -> Result<Self> {
        let backend = table.get_ref();
        let in_flight = within(&backend.in_flight, 1..=65_536)?;
        let outlet = match (&backend.interface, backend.local, &backend.nats, backend.handler) {
            (Some(interface), false, None, false) => {
                let advice = "this is the terminals' interface; name the bridge's other port";
                ensure(inlet.interface() != Some(&interface.get_ref().0), interface, advice)?;
                Self::Interface(interface.get_ref().0.clone())
            }
            (None, true, None, false) => Self::Local,
            #[cfg(feature = "nats")]
            (None, false, Some(urls), false) => {
                Self::Nats(super::Nats::resolve(backend, urls, priorities, in_flight.unwrap_or(256))?.into())
            }
            #[cfg(not(feature = "nats"))]
            (None, false, Some(urls), false) => {
                return Err(Fault::at(urls, "this floodway has no NATS; build it with the Cargo feature `nats`"));
            }
            (None, false, None, true) => Self::Handler { in_flight: in_flight.unwrap_or(64) },
            _ => {
                let advice = "say where this backend is, with one of `interface = \"eth2\"`, `local = true`, `nats = \"nats://host\"` and `handler = true`";
                return Err(Fault::at(table, advice));
            }
        };
        let advice = "`terminals.listen` serves only NATS and handlers; this backend needs `terminals.interface`";
        ensure(outlet.terminates() || inlet.interface().is_some(), table, advice)?;
        if let Some(in_flight) = &backend.in_flight {
            ensure(outlet.terminates(), in_flight, "`in_flight` is for NATS and handlers; remove it")?;
        }
        let files = [&backend.credentials, &backend.tls_ca, &backend.tls_cert, &backend.tls_key];
        match files.into_iter().flatten().map(Spanned::span).chain(backend.subject.as_ref().map(Spanned::span)).next() {
            Some(span) if backend.nats.is_none() => {
                Err(Fault { span, message: "this is for a backend with `nats`; remove it".into() })
            }
            _ => Ok(outlet),
        }
    }

    /// Only a wire pushes nothing back.
    pub(super) fn rate(&self, table: &Spanned<file::Backend>, sweeps: bool) -> Result<Rate> {
        let Some(pace) = &table.get_ref().rate else {
            let advice = "UDP pushes nothing back, so this backend needs a `rate`: what it can take, like \"50000/s\", or \"unlimited\"";
            return ensure(self.interface().is_none(), table, advice).map(|()| Rate::Unlimited);
        };
        let advice = "a backlog from disk would swamp an unlimited backend; set a rate, or remove `sweep`";
        let swamps = sweeps && self.interface().is_some() && pace.get_ref().0 == Rate::Unlimited;
        ensure(!swamps, pace, advice).map(|()| pace.get_ref().0)
    }
}
