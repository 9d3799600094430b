//! Each backend's rules: its own and then its preset's, or else the top-level ones.

use super::condition::{WrittenCondition, preset_for};
use super::file::{self, File};
use super::priorities::BackendPriorities;
use crate::parse::{ParseError, ParseResult, ensure};
use crate::preset::Preset;
use crate::{Error, Result};
use floodway_engine::BackendSet;
use floodway_engine::rules::{Action, Condition, MAX_CONDITIONS, MAX_RULES, Rule, Table, Tables};
use std::collections::HashSet;
use toml::Spanned;

/// All backends' rules.
#[derive(Clone, Debug)]
pub struct Rules {
    pub(super) sets: Vec<RuleSet>,
}

/// One list of rules, for backends whose priorities have the same names and the same default.
#[derive(Clone, Debug)]
pub struct RuleSet {
    pub(super) backends: BackendSet,
    /// Whether they are the `[[rule]]` tables. If not, they serve one backend.
    pub(super) is_top_level: bool,
    pub(super) list: Vec<Rule>,
    /// By rule.
    pub(super) written: Vec<WrittenRule>,
    default_priority: usize,
    preset: Option<&'static Preset>,
}

#[derive(Clone, Debug)]
pub struct WrittenRule {
    /// As they would stand in a file.
    pub conditions: Vec<String>,
    pub is_from_preset: bool,
}

pub(super) fn too_many_rules() -> String {
    format!("there may be {MAX_RULES} rules at most")
}

pub(super) fn check_count(conditions: usize) -> Result<(), String> {
    let refusal = || format!("a rule has 1 to {MAX_CONDITIONS} conditions, and this has {conditions}");
    (1..=MAX_CONDITIONS).contains(&conditions).then_some(()).ok_or_else(refusal)
}

impl Rules {
    /// `priorities` is by backend. `source` is the text that `file` was read from.
    pub(super) fn resolve(file: &File, priorities: &[BackendPriorities<'_>], source: &str) -> ParseResult<Self> {
        let mut sets: Vec<RuleSet> = Vec::new();
        for (at, table) in file.backend.iter().enumerate() {
            let backend = table.get_ref();
            let own = &priorities[at];
            let is_top_level = backend.rule.is_none() && backend.preset.is_none();
            let can_share = |set: &&mut RuleSet| {
                let other = &priorities[set.first_backend()];
                is_top_level && set.is_top_level && other.names == own.names && other.default == own.default
            };
            if let Some(set) = sets.iter_mut().find(can_share) {
                set.backends.insert(at);
                continue;
            }
            let mut set = RuleSet::empty(at, is_top_level, own.default);
            set.preset = backend.preset().map(|chosen| chosen.preset);
            let tables = if is_top_level { &file.rule } else { backend.rule.as_deref().unwrap_or_default() };
            if is_top_level && backend.priority.is_some() {
                let remedy = "or give this backend [[backend.rule]] tables, or `rule = []`";
                require_priorities(tables, own, table, "the top-level", remedy)?;
            }
            set.extend(tables, own, source, false)?;
            if let Some(chosen) = backend.preset() {
                let tables = chosen.keys.rule.as_deref().unwrap_or_default();
                let remedy = format!("or start from `floodway init --expand {}`", chosen.preset.name);
                require_priorities(tables, own, table, "the preset's", &remedy)?;
                ensure(set.list.len() + tables.len() <= MAX_RULES, table, too_many_rules() + ", with the preset's")?;
                set.extend(tables, own, chosen.preset.text, true)?;
            }
            sets.push(set);
        }
        if let Some(rule) = file.rule.first() {
            let advice = "this serves no backend, as each has a preset or rules of its own; \
                          write [[backend.rule]] below a backend";
            ensure(sets.iter().any(|set| set.is_top_level), rule, advice)?;
        }
        Ok(Self { sets })
    }

    /// In the order of their tables, and of their hits.
    pub fn sets(&self) -> &[RuleSet] {
        &self.sets
    }

    pub fn of(&self, backend: usize) -> &RuleSet {
        &self.sets[self.index_of(backend)]
    }

    pub(super) fn index_of(&self, backend: usize) -> usize {
        self.sets.iter().position(|set| set.backends.contains(backend)).expect("every backend has rules")
    }

    /// Those that any of these sets serves.
    pub(super) fn backends_of(&self, sets: &[usize]) -> BackendSet {
        sets.iter().fold(BackendSet::EMPTY, |all, &at| all | self.sets[at].backends)
    }

    pub fn count(&self) -> usize {
        self.sets.iter().map(|set| set.list.len()).sum()
    }

    /// What each count in a row of hits is for: a rule of a set, or none of them.
    pub fn hit_order(&self) -> impl Iterator<Item = (&RuleSet, Option<usize>)> {
        self.sets.iter().flat_map(|set| (0..set.list.len()).map(Some).chain([None]).map(move |rule| (set, rule)))
    }

    pub fn compile(&self) -> Tables {
        let backends = self.sets.iter().map(|set| set.backends.len()).sum();
        Tables::new(self.sets.iter().map(RuleSet::compile).collect(), (0..backends).map(|at| self.index_of(at)))
    }
}

/// For rules that were not written with this backend's priorities in view.
fn require_priorities(
    rules: &[Spanned<file::Rule>],
    priorities: &BackendPriorities<'_>,
    backend: &Spanned<file::Backend>,
    whose: &str,
    remedy: &str,
) -> ParseResult<()> {
    let mut given = rules.iter().filter_map(|rule| Some((&rule.get_ref().name, rule.get_ref().priority.as_ref()?)));
    let Some((rule, priority)) = given.find(|(_, priority)| priorities.find(priority).is_err()) else { return Ok(()) };
    let message = format!(
        "{whose} rule {:?} gives the priority {:?}, which this backend does not have; add that, {remedy}",
        rule.get_ref().0,
        priority.get_ref()
    );
    Err(ParseError::at(backend, message))
}

fn action(table: &Spanned<file::Rule>, priorities: &BackendPriorities<'_>) -> ParseResult<Action> {
    match (&table.get_ref().priority, &table.get_ref().action) {
        (Some(name), None) if name.get_ref() == "drop" && priorities.find(name).is_err() => {
            Err(ParseError::at(name, "to drop messages, write `action = \"drop\"` in place of `priority`"))
        }
        (Some(name), None) => priorities.find(name).map(Action::Rank),
        (None, Some(_)) => Ok(Action::Drop),
        _ => Err(ParseError::at(table, "a rule has either a `priority` or `action = \"drop\"`")),
    }
}

impl RuleSet {
    pub(super) fn empty(backend: usize, is_top_level: bool, default_priority: usize) -> Self {
        let mut backends = BackendSet::EMPTY;
        backends.insert(backend);
        Self { backends, is_top_level, list: Vec::new(), written: Vec::new(), default_priority, preset: None }
    }

    /// A rule may have the name of one of the preset's, or a later release's preset could spoil a config.
    fn extend(
        &mut self,
        tables: &[Spanned<file::Rule>],
        priorities: &BackendPriorities<'_>,
        source: &str,
        is_from_preset: bool,
    ) -> ParseResult<()> {
        if let Some(rule) = tables.get(MAX_RULES) {
            return Err(ParseError::at(rule, too_many_rules()));
        }
        let mut names = HashSet::new();
        for table in tables {
            let file::Rule { name, conditions, .. } = table.get_ref();
            ensure(names.insert(&name.get_ref().0), name, "an earlier rule has this name; give each its own")?;
            check_count(conditions.get_ref().len()).map_err(|message| ParseError::at(conditions, message))?;
            let written = conditions.get_ref().iter();
            written.clone().try_for_each(|condition| condition.get_ref().check_escapes(source))?;
            let rule = Rule {
                name: name.get_ref().0.clone(),
                action: action(table, priorities)?,
                conditions: written
                    .clone()
                    .map(|at| self.condition(at.get_ref()).map_err(|message| ParseError::at(at, message)))
                    .collect::<Result<_, _>>()?,
            };
            self.list.push(rule);
            let conditions = written.map(|condition| condition.get_ref().to_toml(source)).collect();
            self.written.push(WrittenRule { conditions, is_from_preset });
        }
        Ok(())
    }

    /// Refuses one that reads another protocol than the preset's, as its rule is surely under the wrong backend.
    pub(super) fn condition(&self, written: &WrittenCondition) -> Result<Condition, String> {
        let condition = written.condition()?;
        match (self.preset, preset_for(&condition.key)) {
            (Some(own), Some(other)) if own.name != other => Err(format!(
                "this condition is for {other}, but its backend has the preset {}; \
                 a [[backend.rule]] belongs to the [[backend]] above it",
                own.name
            )),
            _ => Ok(condition),
        }
    }

    pub fn backends(&self) -> BackendSet {
        self.backends
    }

    /// Its priorities have the names of every other's.
    pub fn first_backend(&self) -> usize {
        self.backends.iter().next().expect("a set serves some backend")
    }

    pub fn list(&self) -> &[Rule] {
        &self.list
    }

    pub fn written(&self, rule: usize) -> &WrittenRule {
        &self.written[rule]
    }

    pub fn default_priority(&self) -> usize {
        self.default_priority
    }

    pub fn compile(&self) -> Table {
        Table::new(&self.list, self.default_priority)
    }

    pub(super) fn find(&self, name: &str) -> Result<usize> {
        let missing = || Error::Failure(format!("there is no rule named {name:?}; `floodway rule list` shows them"));
        self.list.iter().position(|rule| rule.name == name).ok_or_else(missing)
    }
}
