//! The settings of a backend that forwards to servers.

use super::record::RecordFormat;
use super::url::{Scheme, ServerUrl};
use crate::backend::BackendTable;
use crate::backend::tls::TlsFiles;
use crate::parse::units::hex;
use crate::parse::{Optional, ParseError, ParseResult, ensure};
use crate::preset::PresetCheck;
use floodway_engine::forward::{Balance, SourceAddress};
use serde::Deserialize;
use std::any::Any;
use std::net::IpAddr;
use std::num::NonZeroU16;
use toml::Spanned;

const MAX_SERVERS: usize = 32;
/// XDP has an entry for each port of each server.
const MAX_SERVER_PORTS: usize = 1024;
const MAX_CHECK: usize = 1200;

#[derive(Debug)]
pub(super) struct ServersConfig {
    pub servers: Vec<ServerUrl>,
    pub options: ServerOptions,
}

/// A reload asks this, and it can change the list.
impl PartialEq for ServersConfig {
    fn eq(&self, other: &Self) -> bool {
        self.options == other.options
    }
}

/// What holds for all of a backend's servers.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ServerOptions {
    pub protocol: Protocol,
    pub balance: Balance,
    pub check: Option<Check>,
    pub tls: TlsFiles,
    /// The backend's, in order.
    pub udp_ports: Vec<u16>,
    /// The address of `terminals.listen`. There is no XDP then.
    pub listen: Option<IpAddr>,
    pub is_host_only: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Protocol {
    Udp(SourceAddress),
    /// TCP, with or without TLS.
    Stream(RecordFormat),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Check {
    /// A connection to this port must open.
    Tcp(u16),
    /// This datagram must get an answer.
    Send(Vec<u8>),
    /// The same, as far as the servers have shown that they answer such a request.
    Preset(PresetCheck),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table like { tcp = 514 }, or false")]
struct WrittenCheck {
    tcp: Option<NonZeroU16>,
    send: Optional<String>,
}

#[derive(Deserialize)]
#[serde(remote = "Balance", rename_all = "lowercase")]
enum BalanceNames {
    Hash,
    Spread,
    Failover,
}

#[derive(Deserialize)]
struct WrittenBalance(#[serde(with = "BalanceNames")] Balance);

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum WrittenSource {
    Terminal,
    Gateway,
}

impl ServersConfig {
    pub(super) fn parse(table: &BackendTable<'_>) -> ParseResult<Self> {
        let written = table.chosen::<Vec<Spanned<String>>>("servers")?;
        let count = written.get_ref().len();
        ensure((1..=MAX_SERVERS).contains(&count), &written, format!("list 1 to {MAX_SERVERS} servers"))?;
        let mut servers = Vec::new();
        for text in written.get_ref() {
            let url =
                ServerUrl::parse(text.get_ref(), table.udp_ports).map_err(|advice| ParseError::at(text, advice))?;
            check_beside_others(&url, &servers, table).map_err(|advice| ParseError::at(text, advice))?;
            servers.push(url);
        }
        let ports: usize = servers.iter().map(|url| url.ports(table.udp_ports).len()).sum();
        let advice = format!("the servers have {ports} ports in all, and may have {MAX_SERVER_PORTS}");
        ensure(ports <= MAX_SERVER_PORTS, &written, advice)?;

        let is_udp = servers[0].scheme == Scheme::Udp;
        // Or a forgotten `tls://` would send in the clear what was meant to be secret.
        if servers.iter().all(|url| url.scheme != Scheme::Tls) {
            table.refuse(&["tls_ca", "tls_cert", "tls_key"], "`tls://` servers")?;
        }
        let protocol = if is_udp { Protocol::Udp(source(table)?) } else { Protocol::Stream(format(table)?) };
        let options = ServerOptions {
            balance: table.get::<WrittenBalance>("balance")?.map_or_else(Balance::default, |it| it.into_inner().0),
            check: check(table, &protocol)?,
            protocol,
            tls: TlsFiles::parse(table, &written)?,
            udp_ports: table.udp_ports.to_vec(),
            listen: table.listen,
            is_host_only: !table.has_to,
        };
        Ok(Self { servers, options })
    }
}

/// `earlier` are the servers before it in its own list.
fn check_beside_others(url: &ServerUrl, earlier: &[ServerUrl], table: &BackendTable<'_>) -> Result<(), String> {
    let is_udp = |url: &ServerUrl| url.scheme == Scheme::Udp;
    let ports = url.ports(table.udp_ports);
    let overlaps = |other: &ServerUrl, udp_ports: &[u16]| {
        other.host == url.host && other.ports(udp_ports).iter().any(|port| ports.binary_search(port).is_ok())
    };
    let mut backends = table.earlier.iter().filter_map(|kind| (&**kind as &dyn Any).downcast_ref::<ServersConfig>());
    let has_it = |backend: &ServersConfig| {
        backend.servers.iter().any(|other| is_udp(other) && overlaps(other, &backend.options.udp_ports))
    };
    if earlier.iter().any(|other| is_udp(other) != is_udp(url)) {
        Err("a backend's servers are either all `udp://`, or all `tcp://` and `tls://`".into())
    } else if earlier.iter().any(|other| overlaps(other, table.udp_ports)) {
        Err("this server is in the list already".into())
    } else if is_udp(url) && backends.any(has_it) {
        Err("another backend has this server and port, and their replies could not be told apart".into())
    } else {
        Ok(())
    }
}

fn source(table: &BackendTable<'_>) -> ParseResult<SourceAddress> {
    table.refuse(&["framing", "format"], "`tcp://` and `tls://` servers")?;
    let advice = "say whose address the servers see: `source = \"terminal\"` keeps the sender's, but replies must be routed \
                  back through this host; `source = \"gateway\"` works on any network";
    let source = table.get("source")?.ok_or_else(|| table.error(advice.into()))?;
    let WrittenSource::Terminal = source.get_ref() else { return Ok(SourceAddress::Gateway) };
    let advice = "keeping the terminals' addresses takes `terminals.interface`; with `listen`, use \"gateway\"";
    ensure(table.listen.is_none(), &source, advice).map(|()| SourceAddress::Terminal)
}

fn format(table: &BackendTable<'_>) -> ParseResult<RecordFormat> {
    table.refuse(&["source"], "`udp://` servers (in a stream, `format` can name the terminal)")?;
    let framing = table.get("framing")?.map(Spanned::into_inner).unwrap_or_default();
    let format = table.get("format")?.unwrap_or_else(|| Spanned::new(table.span.clone(), String::from("{payload}")));
    RecordFormat::parse(format.get_ref(), framing).map_err(|advice| ParseError::at(&format, advice))
}

fn check(table: &BackendTable<'_>, protocol: &Protocol) -> ParseResult<Option<Check>> {
    if table.get::<bool>("check").is_ok_and(|flag| flag.is_some_and(|flag| !flag.get_ref())) {
        return Ok(None);
    } else if let Some(written) = table.get("check")? {
        return own_check(&written, matches!(protocol, Protocol::Udp(_))).map(Some);
    }
    let Protocol::Udp(source) = protocol else { return Ok(None) };
    let is_harmless = |check: &PresetCheck| *source == SourceAddress::Terminal || !check.reports_restarts();
    Ok(table.preset.and_then(|preset| preset.check).filter(is_harmless).map(Check::Preset))
}

fn own_check(written: &Spanned<WrittenCheck>, is_udp: bool) -> ParseResult<Check> {
    match written.get_ref() {
        WrittenCheck { tcp: Some(port), send: None } => Ok(Check::Tcp(port.get())),
        WrittenCheck { tcp: None, send: Some(text) } => {
            ensure(is_udp, text, "`send` is for `udp://` servers; a connection is a check in itself")?;
            let bytes = hex(text.get_ref()).map_err(|advice| ParseError::at(text, advice))?;
            ensure(bytes.len() <= MAX_CHECK, text, format!("a check may send {MAX_CHECK} bytes at most"))?;
            Ok(Check::Send(bytes))
        }
        _ => Err(ParseError::at(written, "write one of `check = { tcp = 514 }` and `check = { send = \"hex\" }`")),
    }
}
