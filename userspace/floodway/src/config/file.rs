//! The config as it is written.

use super::XdpMode;
use super::condition::WrittenCondition;
use crate::backend::KindKeys;
use crate::parse::units::{
    AddressValue, FilePath, FixedRate, FrameAmount, Name, Networks, RateValue, Share, SizeValue, TimeValue,
};
use crate::parse::{Optional, ParseError, ParseResult, ensure, syntax};
use crate::preset::Preset;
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

pub(super) fn missing(what: &str) -> ParseError {
    ParseError {
        span: 0..0,
        message: format!("the config needs {what}; `floodway init syslog` prints a whole one to start from"),
    }
}

/// The names of a list of tables, which must differ, and be no more than `most`.
pub(super) fn distinct_names<T>(
    kind: &str,
    tables: &[Spanned<T>],
    most: usize,
    name: impl Fn(&Spanned<T>) -> ParseResult<Spanned<String>>,
) -> ParseResult<Vec<String>> {
    let mut names = Vec::new();
    for table in tables {
        ensure(names.len() < most, table, format!("there may be {most} [[{kind}]] tables at most"))?;
        let name = name(table)?;
        ensure(!names.contains(name.get_ref()), &name, format!("an earlier {kind} has this name; give each its own"))?;
        names.push(name.into_inner());
    }
    Ok(names)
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
    pub name: Optional<Name>,
    pub preset: Optional<ChosenPreset>,
    pub udp_ports: Optional<Vec<u16>>,
    pub to: Option<Networks>,
    pub rate: Optional<RateValue>,
    pub pool_share: Optional<Share>,
    pub default_priority: Optional<String>,
    pub priority: Option<Vec<Spanned<Priority>>>,
    pub rule: Option<Vec<Spanned<Rule>>>,
}

impl Backend {
    const KEYS: &[&str] =
        &["name", "preset", "udp_ports", "to", "rate", "pool_share", "default_priority", "priority", "rule"];

    pub(super) fn preset(&self) -> Option<&ChosenPreset> {
        self.preset.as_ref().map(Spanned::get_ref)
    }

    /// Its own, or its preset's.
    pub(super) fn name(table: &Spanned<Self>) -> ParseResult<Spanned<String>> {
        match (&table.get_ref().name, &table.get_ref().preset) {
            (Some(name), _) => Ok(Name::in_place(name)),
            (None, Some(chosen)) => Ok(Spanned::new(chosen.span(), chosen.get_ref().preset.name.into())),
            (None, None) => Err(ParseError::at(table, "give this backend a `preset`, like \"syslog\", or a `name`")),
        }
    }
}

/// A preset, and the keys that it stands for. Their places are in its text, not in the config's.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct ChosenPreset {
    pub preset: &'static Preset,
    pub keys: Box<Backend>,
}

impl TryFrom<String> for ChosenPreset {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let preset = Preset::named(&name)?;
        let (mut file, _) = parse(preset.text).expect("a preset is valid");
        Ok(Self { preset, keys: Box::new(file.backend.remove(0).into_inner()) })
    }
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
    pub priority: Optional<String>,
    pub action: Optional<Action>,
    #[serde(rename = "match")]
    pub conditions: Spanned<Vec<Spanned<WrittenCondition>>>,
}

/// What a rule can do in place of giving a priority.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Action {
    Drop,
}
