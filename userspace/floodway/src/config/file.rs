//! The config as it is written.

use super::XdpMode;
use super::condition::Written;
use super::units::{Address, Amount, Name, Networks, Pace, Place, Share, Size, Time};
use serde::Deserialize;
use toml::Spanned;

pub(super) type Optional<T> = Option<Spanned<T>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub default_priority: Optional<String>,
    pub tie_break: Option<TieBreak>,
    pub hash_key: Option<u64>,
    pub terminals: Optional<Terminals>,
    #[serde(default)]
    pub backend: Vec<Spanned<Backend>>,
    #[serde(default)]
    pub pool: Pool,
    #[serde(default)]
    pub workers: Workers,
    #[serde(default)]
    pub control: Control,
    #[serde(default)]
    pub sweep: Sweep,
    #[serde(default)]
    pub priority: Vec<Spanned<Priority>>,
    #[serde(default)]
    pub source: Vec<Spanned<Source>>,
    #[serde(default)]
    pub rule: Vec<Spanned<Rule>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum TieBreak {
    Weighted,
    Random,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Terminals {
    pub interface: Option<Name>,
    pub listen: Optional<String>,
    pub from: Option<Networks>,
    pub rate: Option<Pace>,
    #[serde(default)]
    pub xdp_mode: XdpMode,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Backend {
    pub name: Spanned<Name>,
    pub udp_ports: Optional<Vec<u16>>,
    pub to: Option<Networks>,
    pub interface: Optional<Name>,
    #[serde(default)]
    pub local: bool,
    pub nats: Optional<String>,
    pub subject: Optional<String>,
    pub credentials: Optional<Place>,
    pub tls_ca: Optional<Place>,
    pub tls_cert: Optional<Place>,
    pub tls_key: Optional<Place>,
    #[serde(default)]
    pub handler: bool,
    pub in_flight: Optional<u32>,
    pub rate: Optional<Pace>,
    pub pool_share: Optional<Share>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pool {
    pub frames: Optional<u32>,
    pub ring: Optional<u32>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Workers {
    pub cpus: Optional<Vec<usize>>,
    pub busy_poll: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Control {
    pub socket: Optional<Place>,
    pub metrics: Option<Address>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Sweep {
    pub directory: Option<Place>,
    pub max_size: Optional<Size>,
    pub interval: Option<Time>,
    pub limit: Optional<u32>,
    pub keep: Optional<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Priority {
    pub name: Spanned<Name>,
    pub max_age: Option<Time>,
    pub min_share: Optional<Share>,
    #[serde(default)]
    pub sweep: bool,
    pub receive_inhibit: Optional<Inhibit>,
    pub transmit_inhibit: Optional<Inhibit>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Inhibit {
    pub start: Amount,
    pub release: Amount,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Source {
    pub name: Spanned<Name>,
    pub from: Spanned<Networks>,
    pub weight: Optional<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rule {
    pub name: Spanned<Name>,
    pub priority: Spanned<String>,
    #[serde(rename = "match")]
    pub conditions: Spanned<Vec<Spanned<Written>>>,
}
