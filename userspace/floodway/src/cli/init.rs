//! `floodway init`: a config to start from.

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Preset {
    /// Logs by severity, with a backlog on disk
    Syslog,
    /// Emergency calls, then calls that are up, then new ones
    Sip,
    /// Heartbeats, then sessions and accounting, then logins
    Radius,
    /// Zone changes, then queries, then updates and junk
    Dns,
    /// Echoes, then existing sessions, then new ones
    Gtpv2c,
    /// Heartbeats, then existing sessions, then new ones
    Pfcp,
    /// Pings, then responses, then requests
    Coap,
}

impl Preset {
    pub fn text(self) -> &'static str {
        match self {
            Self::Syslog => include_str!("../../presets/syslog.toml"),
            Self::Sip => include_str!("../../presets/sip.toml"),
            Self::Radius => include_str!("../../presets/radius.toml"),
            Self::Dns => include_str!("../../presets/dns.toml"),
            Self::Gtpv2c => include_str!("../../presets/gtpv2c.toml"),
            Self::Pfcp => include_str!("../../presets/pfcp.toml"),
            Self::Coap => include_str!("../../presets/coap.toml"),
        }
    }
}
