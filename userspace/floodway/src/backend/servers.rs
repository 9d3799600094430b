//! `servers = [...]`: servers that are reached by address, over UDP, TCP or TLS.
//!
//! The worker's egress chooses a server for each message. A thread of the backend's own watches the servers and holds
//! the connections, and tells the egress what it finds.

// Each group imports only from those below it.
mod doctor;
mod list;

mod monitor;

mod egress;

mod config;

mod record;
mod url;

use super::{BackendKind, BackendSetup, KindParser, KindValue};
use crate::Result;
use crate::host::Findings;
use config::{Check, Protocol, ServersConfig};
use floodway_engine::settings::{EngineFeatures, Settings};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

pub(super) const PARSER: KindParser = KindParser {
    key: "servers",
    value: KindValue::Like("[\"udp://192.0.2.1\"]"),
    options: &["source", "balance", "check", "framing", "format", "tls_ca", "tls_cert", "tls_key"],
    parse: |table| Ok(Arc::new(ServersConfig::parse(table)?)),
};

impl BackendKind for ServersConfig {
    fn open(&self, backend: usize, setup: &mut BackendSetup<'_>) -> Result<()> {
        list::open(self, backend, setup)
    }

    fn describe(&self) -> String {
        let servers = Vec::from_iter(self.servers.iter().map(ToString::to_string)).join(", ");
        let how = match &self.options.protocol {
            Protocol::Udp(source) => format!("source {source:?}").to_lowercase(),
            Protocol::Stream(format) => format!("framing {}", format.framing.name()),
        };
        let check = match &self.options.check {
            None => "no check".into(),
            Some(Check::Tcp(port)) => format!("a check of TCP port {port}"),
            Some(Check::Send(_)) => "its own check".into(),
            Some(Check::Preset(_)) => "the preset's check".into(),
        };
        format!("{servers}, balance {}, {how}, {check}", format!("{:?}", self.options.balance).to_lowercase())
    }

    fn terminates_udp(&self) -> bool {
        true
    }

    fn needs_rate(&self) -> bool {
        matches!(self.options.protocol, Protocol::Udp(_))
    }

    fn is_host_only(&self) -> bool {
        self.options.is_host_only
    }

    fn udp_servers(&self) -> Vec<IpAddr> {
        self.servers.iter().filter_map(|url| url.udp_address()).collect()
    }

    fn features(&self) -> EngineFeatures {
        EngineFeatures { is_paced_by_gate: true, ..EngineFeatures::default() }
    }

    fn files(&self) -> Vec<&PathBuf> {
        self.options.tls.paths().collect()
    }

    fn diagnose(&self, backend: usize, settings: &Settings, findings: &mut Findings) {
        doctor::diagnose(self, &settings.backends[backend].name, &settings.from, findings);
    }
}
