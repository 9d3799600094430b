//! The config as it is written.

use super::XdpMode;
use super::condition::WrittenCondition;
use crate::backend::KindKeys;
use crate::parse::units::{
    AddressValue, FilePath, FixedRate, FrameAmount, Name, Networks, RateValue, Share, SizeValue, TimeValue,
};
use crate::parse::{Optional, ParseResult, syntax};
use serde::Deserialize;
use toml::Spanned;
use toml::de::DeValue;

/// Also gives, for each backend, the keys that its kind will read.
pub(super) fn parse(text: &str) -> ParseResult<(File, Vec<KindKeys<'_>>)> {
    let mut document = syntax::document(text)?;
    let mut kind_keys = Vec::new();
    // Anything but an array of tables is left for `File` to refuse.
    if let Some(DeValue::Array(backends)) = document.get_mut().get_mut("backend").map(Spanned::get_mut) {
        for backend in backends.iter_mut() {
            kind_keys.push(match backend.get_mut() {
                DeValue::Table(table) => KindKeys::take_from(table, Backend::KEYS, text)?,
                _ => KindKeys::default(),
            });
        }
    }
    Ok((syntax::from_document(document, text)?, kind_keys))
}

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
    pub rate: Option<FixedRate>,
    #[serde(default)]
    pub xdp_mode: XdpMode,
    pub zero_copy: Option<bool>,
}

/// The keys that backends of every kind have.
#[derive(Deserialize)]
pub(super) struct Backend {
    pub name: Spanned<Name>,
    pub udp_ports: Optional<Vec<u16>>,
    pub to: Option<Networks>,
    pub rate: Optional<RateValue>,
    pub pool_share: Optional<Share>,
}

impl Backend {
    const KEYS: &[&str] = &["name", "udp_ports", "to", "rate", "pool_share"];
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
    pub socket: Optional<FilePath>,
    pub metrics: Option<AddressValue>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Sweep {
    pub directory: Option<FilePath>,
    pub max_size: Optional<SizeValue>,
    pub interval: Option<TimeValue>,
    pub limit: Optional<u32>,
    pub keep: Optional<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Priority {
    pub name: Spanned<Name>,
    pub max_age: Option<TimeValue>,
    pub min_share: Optional<Share>,
    #[serde(default)]
    pub sweep: bool,
    pub receive_inhibit: Optional<Inhibit>,
    pub transmit_inhibit: Optional<Inhibit>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Inhibit {
    pub start: FrameAmount,
    pub release: FrameAmount,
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
    pub conditions: Spanned<Vec<Spanned<WrittenCondition>>>,
}
