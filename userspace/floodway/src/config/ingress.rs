//! Where the terminals' messages come in.

use super::file;
use crate::parse::{ParseError, ParseResult};
use crate::transport::UdpBinding;
use std::net::SocketAddr;
use toml::Spanned;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ingress {
    /// By XDP.
    Interface(String),
    /// By an ordinary socket alone, which takes no privileges.
    Listen(SocketAddr),
}

impl Ingress {
    pub fn interface(&self) -> Option<&str> {
        if let Self::Interface(name) = self { Some(name) } else { None }
    }

    pub(super) fn udp_binding(&self) -> UdpBinding<'_> {
        match self {
            Self::Interface(name) => UdpBinding::BesideXdp(name),
            Self::Listen(address) => UdpBinding::Address(*address),
        }
    }

    pub(super) fn resolve(table: &Spanned<file::Terminals>) -> ParseResult<Self> {
        match (&table.get_ref().interface, &table.get_ref().listen) {
            (Some(interface), None) => Ok(Self::Interface(interface.0.clone())),
            (None, Some(listen)) => {
                let address = listen.get_ref().parse().ok().filter(|address: &SocketAddr| address.port() > 0);
                let advice = "write an address and a port, like \"127.0.0.1:8583\", or \"[::]:8583\" for every address";
                address.map(Self::Listen).ok_or_else(|| ParseError::at(listen, advice))
            }
            _ => Err(ParseError::at(
                table,
                "say where the terminals are, with one of `interface = \"eth1\"` and `listen = \"127.0.0.1:8583\"`",
            )),
        }
    }
}
