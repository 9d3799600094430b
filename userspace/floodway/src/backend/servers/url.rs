//! A server's URL.

use rustls::pki_types::DnsName;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// RFC 5425's.
const TLS_PORT: u16 = 6514;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scheme {
    Udp,
    Tcp,
    Tls,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ServerUrl {
    pub scheme: Scheme,
    /// An address in its usual form, or a name in lower case.
    pub host: String,
    /// Only `udp://` may have none, which stands for the one that the terminal used.
    pub port: Option<u16>,
}

/// Parts a host from its port.
fn split(authority: &str) -> Result<(&str, Option<&str>), String> {
    if let Some((address, rest)) = authority.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        if address.parse::<Ipv6Addr>().is_err() {
            return Err(format!("{address:?} is no IPv6 address"));
        }
        return Ok((address, (!rest.is_empty()).then(|| rest.strip_prefix(':').unwrap_or(""))));
    } else if authority.matches(':').count() > 1 {
        return Err("put an IPv6 address in brackets, like \"udp://[2001:db8::1]:514\"".into());
    }
    Ok(authority.split_once(':').map_or((authority, None), |(host, port)| (host, Some(port))))
}

fn check_host(host: &str, scheme: Scheme) -> Result<String, String> {
    match host.parse::<IpAddr>().map(|address| address.to_canonical()) {
        Ok(IpAddr::V6(address)) if address.is_unicast_link_local() => {
            Err("a link-local address has no route; use another of the server's addresses".into())
        }
        Ok(address) if address.is_unspecified() || address.is_multicast() || address == IpAddr::from([255; 4]) => {
            Err(format!("{address} is not the address of one host"))
        }
        Ok(address) => Ok(address.to_string()),
        Err(_) if DnsName::try_from(host).is_err() => Err(format!("{host:?} is neither an IP address nor a host name")),
        Err(_) if scheme == Scheme::Udp => {
            Err("`udp://` takes an IP address; only `tcp://` and `tls://` take a name".into())
        }
        Err(_) => Ok(host.to_lowercase()),
    }
}

impl ServerUrl {
    /// `udp_ports` are those that the terminals send to.
    pub(super) fn parse(text: &str, udp_ports: &[u16]) -> Result<Self, String> {
        let advice = "write a URL like \"udp://192.0.2.1\", \"tcp://192.0.2.1:514\" or \"tls://siem.example:6514\"";
        let (scheme, authority) = text.trim().split_once("://").ok_or(advice)?;
        let scheme = match scheme.to_lowercase().as_str() {
            "udp" => Scheme::Udp,
            "tcp" => Scheme::Tcp,
            "tls" => Scheme::Tls,
            _ => return Err(advice.into()),
        };
        let authority = authority.strip_suffix('/').unwrap_or(authority);
        if authority.contains(['/', '@', '?', '#']) {
            return Err("a server's URL has only a host and a port: no login and no path".into());
        }
        let (host, port) = split(authority)?;
        let number = |port: &str| port.parse().ok().filter(|&port: &u16| port > 0);
        let port = port.map(|port| number(port).ok_or("a port is a number from 1 to 65535")).transpose()?;
        let port = match (scheme, port, udp_ports) {
            (Scheme::Tls, None, _) => Some(TLS_PORT),
            (Scheme::Tcp, None, &[only]) => Some(only),
            (Scheme::Tcp, None, _) => return Err("the backend has several ports, so give this server's own".into()),
            _ => port,
        };
        Ok(Self { scheme, host: check_host(host, scheme)?, port })
    }

    pub(super) fn udp_address(&self) -> Option<IpAddr> {
        self.host.parse().ok().filter(|_| self.scheme == Scheme::Udp)
    }

    /// The ports that it is sent to, in order.
    pub(super) fn ports(&self, udp_ports: &[u16]) -> Vec<u16> {
        self.port.map_or_else(|| udp_ports.to_vec(), |port| vec![port])
    }

    /// A UDP server's address, with the first of its ports.
    pub(super) fn probed(&self, udp_ports: &[u16]) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.udp_address()?, self.port.unwrap_or(udp_ports[0])))
    }

    /// Whether an operator may mean it by this name.
    pub(super) fn answers_to(&self, name: &str) -> bool {
        let url = self.to_string();
        let name = name.trim().to_lowercase();
        name == url || url.split_once("://").is_some_and(|(_, rest)| rest == name) || name == self.host
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scheme, host, port } = self;
        let scheme = format!("{scheme:?}").to_lowercase();
        let host = if host.contains(':') { &format!("[{host}]") } else { host };
        write!(formatter, "{scheme}://{host}{}", port.map_or(String::new(), |port| format!(":{port}")))
    }
}
