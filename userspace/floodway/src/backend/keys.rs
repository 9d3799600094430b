//! The keys of a `[[backend]]` table that belong to its kind, and which kind they choose.

use super::{BackendKind, KINDS, KindParser, KindValue};
use crate::parse::{Optional, ParseError, ParseResult, syntax, within};
use crate::preset::Preset;
use serde::Deserialize;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use toml::Spanned;
use toml::de::DeTable;

impl KindParser {
    fn keys(&self) -> impl Iterator<Item = &'static str> + use<> {
        [self.key].into_iter().chain(self.options.iter().copied())
    }
}

#[derive(Default)]
pub(crate) struct KindKeys<'a> {
    /// The whole config, which errors point into.
    text: &'a str,
    values: DeTable<'a>,
}

impl<'a> KindKeys<'a> {
    /// Takes every kind's keys out of a table. Refuses any other key, unless it is one of the `common` ones.
    pub(crate) fn take_from(table: &mut DeTable<'a>, common: &[&str], text: &'a str) -> ParseResult<Self> {
        let mut known = common.to_vec();
        let mut values = DeTable::new();
        for key in KINDS.iter().flat_map(KindParser::keys) {
            if !known.contains(&key) {
                known.push(key);
                values.extend(table.remove_entry(key));
            }
        }
        let unknown = table.keys().filter(|key| !common.contains(&key.get_ref().as_ref()));
        if let Some(key) = unknown.min_by_key(|key| key.span().start) {
            let message = format!("unknown field `{}`, expected one of `{}`", key.get_ref(), known.join("`, `"));
            return Err(ParseError::at(key, message));
        }
        Ok(Self { text, values })
    }
}

/// What a kind reads its settings from.
pub(crate) struct BackendTable<'a> {
    pub keys: &'a KindKeys<'a>,
    /// Where the table is in the text.
    pub span: Range<usize>,
    #[cfg_attr(not(feature = "nats"), expect(dead_code))]
    pub name: &'a str,
    pub preset: Option<&'static Preset>,
    #[cfg_attr(not(feature = "nats"), expect(dead_code))]
    pub priorities: &'a [String],
    /// None with `terminals.listen`.
    pub terminals_interface: Option<&'a str>,
    pub listen: Option<IpAddr>,
    /// In order.
    pub udp_ports: &'a [u16],
    /// Whether the table has a `to`.
    pub has_to: bool,
    pub earlier: &'a [Arc<dyn BackendKind>],
}

impl<'a> BackendTable<'a> {
    pub(super) fn get<T: Deserialize<'a>>(&self, key: &str) -> ParseResult<Optional<T>> {
        let Some(value) = self.keys.values.get(key) else { return Ok(None) };
        let parsed = syntax::from_value(value.clone(), self.keys.text)?;
        Ok(Some(Spanned::new(value.span(), parsed)))
    }

    /// Refuses any of `keys`, which are only for `what`.
    pub(super) fn refuse(&self, keys: &[&str], what: &str) -> ParseResult<()> {
        match keys.iter().find_map(|&key| self.keys.values.get(key)) {
            Some(value) => Err(ParseError::at(value, format!("this is for {what}; remove it"))),
            None => Ok(()),
        }
    }

    /// For the key that has chosen the kind.
    pub(super) fn chosen<T: Deserialize<'a>>(&self, key: &str) -> ParseResult<Spanned<T>> {
        Ok(self.get(key)?.expect("a kind is chosen by its key"))
    }

    pub(super) fn in_flight(&self) -> ParseResult<Option<u32>> {
        within(&self.get("in_flight")?, 1..=65_536)
    }

    /// For a kind that cannot do without XDP.
    pub(super) fn require_interface(&self) -> ParseResult<&'a str> {
        let advice =
            "`terminals.listen` serves only servers, NATS and handlers; this backend needs `terminals.interface`";
        self.terminals_interface.ok_or_else(|| self.error(advice.into()))
    }

    pub(crate) fn parse(&self) -> ParseResult<Arc<dyn BackendKind>> {
        let parser = self.choose_parser()?;
        let kind = (parser.parse)(self)?;
        for (key, value) in &self.keys.values {
            let key: &str = key.get_ref();
            let takers: Vec<&str> = KINDS.iter().filter(|it| it.options.contains(&key)).map(|it| it.key).collect();
            if !takers.is_empty() && !takers.contains(&parser.key) {
                let advice = format!("this is for a backend with `{}`; remove it", takers.join("` or `"));
                return Err(ParseError::at(value, advice));
            }
        }
        Ok(kind)
    }

    fn choose_parser(&self) -> ParseResult<&'static KindParser> {
        let mut chosen = Vec::new();
        for parser in KINDS {
            let is_chosen = match parser.value {
                KindValue::Like(_) => self.keys.values.contains_key(parser.key),
                KindValue::Flag => self.get::<bool>(parser.key)?.is_some_and(Spanned::into_inner),
            };
            chosen.extend(is_chosen.then_some(parser));
        }
        if let [only] = chosen[..] {
            return Ok(only);
        }
        let example = |parser: &KindParser| match parser.value {
            KindValue::Like(example) => format!("`{} = {example}`", parser.key),
            KindValue::Flag => format!("`{} = true`", parser.key),
        };
        let examples: Vec<String> = KINDS.iter().map(example).collect();
        let (last, others) = examples.split_last().expect("there are several kinds");
        Err(self.error(format!("say where this backend is, with one of {} and {last}", others.join(", "))))
    }

    pub(super) fn error(&self, message: String) -> ParseError {
        ParseError { span: self.span.clone(), message }
    }
}
