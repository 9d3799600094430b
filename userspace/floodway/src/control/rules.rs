//! The rules in force: their hits, and swapping them while traffic flows.

use super::{Control, ControlState};
use crate::config::{EditedFile, RuleEdit, RuleSet, Rules};
use crate::thread::lock;
use crate::{Config, Error, Result};
use floodway_engine::rules::Action;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;

/// A rule in force, and the messages that it has matched, shed ones included.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
// A gateway that runs on through an upgrade answers the newer command.
#[serde(default)]
pub struct RuleHits {
    /// Those whose rules it is among.
    pub backends: Vec<String>,
    /// None for the default priority, which comes last.
    pub name: Option<String>,
    /// For a rule that drops, the one in whose account its messages are counted.
    pub priority: String,
    pub drops: bool,
    pub from_preset: bool,
    pub conditions: Vec<String>,
    pub hits: u64,
}

impl RuleHits {
    /// `hits` is in the order of [`Rules::hit_order`].
    pub fn rows(config: &Config, hits: impl IntoIterator<Item = u64>) -> Vec<Self> {
        let backends = &config.settings.backends;
        let row = |((set, rule), hits): ((&RuleSet, Option<usize>), u64)| {
            let priorities = &backends[set.first_backend()].priorities;
            let action = rule.map_or(Action::Rank(set.default_priority()), |at| set.list()[at].action);
            let priority = if let Action::Rank(priority) = action { priority } else { priorities.len() - 1 };
            Self {
                backends: set.backends().iter().map(|backend| backends[backend].name.clone()).collect(),
                name: rule.map(|at| set.list()[at].name.clone()),
                priority: priorities[priority].name.clone(),
                drops: action == Action::Drop,
                from_preset: rule.is_some_and(|at| set.written(at).is_from_preset),
                conditions: rule.map_or(Vec::new(), |at| set.written(at).conditions.clone()),
                hits,
            }
        };
        config.rules.hit_order().zip(hits).map(row).collect()
    }
}

impl Control {
    /// Each list of rules in order, followed by its default priority.
    pub fn rules(&self) -> Result<Vec<RuleHits>> {
        let ControlState { config, earlier_hits, .. } = &*self.state();
        let mut hits = earlier_hits.clone();
        add(&mut hits, self.workers.ask_all(|worker| worker.pipeline.hits().to_vec())?);
        add(&mut hits, self.steering().as_ref().map(|steering| steering.program.hits()));
        Ok(RuleHits::rows(config, hits))
    }

    /// Edits the top-level rules, or the only backend's; and with `save`, the config file. A bad edit changes neither.
    pub fn edit_rule(&self, edit: &RuleEdit, save: bool) -> Result<()> {
        self.edit_rule_of(None, edit, save)
    }

    /// The same for the rules of the backend with this name, if one is given.
    pub fn edit_rule_of(&self, backend: Option<&str>, edit: &RuleEdit, save: bool) -> Result<()> {
        let _editing = lock(&self.edits);
        let (rules, reached) = self.state().config.edited_rules(backend, edit)?;
        let saved = save.then(|| EditedFile::prepare(&self.file()?, backend, reached, edit)).transpose()?;
        let count = rules.count();
        {
            let state = &mut *self.state();
            self.install_rules(rules, &mut state.config.rules, &mut state.earlier_hits)?;
        }
        tracing::info!("the rule {:?} was edited; {count} rules are in force", edit.name());
        saved.map_or(Ok(()), EditedFile::commit)
    }

    /// Swaps the tables, in XDP and in every worker. Each message is judged by the old ones or the new ones.
    pub(super) fn install_rules(&self, rules: Rules, in_force: &mut Rules, earlier_hits: &mut Vec<u64>) -> Result<()> {
        let tables = Arc::new(rules.compile());
        let shed = self.steering().as_mut().map(|steering| steering.program.set_tables(&tables)).transpose();
        let shed = shed.map_err(Error::cannot("give the rules to XDP"))?;
        let ranked = self.workers.ask_all(move |worker| worker.pipeline.set_tables(tables));
        // A worker that has hung takes the tables when it recovers, so the edit stands either way.
        add(earlier_hits, ranked.clone().unwrap_or_default().into_iter().chain(shed));
        let old = std::mem::replace(in_force, rules);
        let mut by_rule: HashMap<RuleId<'_>, u64> = ids(&old).zip(earlier_hits.drain(..)).collect();
        earlier_hits.extend(ids(in_force).map(|id| by_rule.remove(&id).unwrap_or(0)));
        ranked.map(drop)
    }
}

fn add(sums: &mut [u64], rows: impl IntoIterator<Item = Vec<u64>>) {
    for row in rows {
        sums.iter_mut().zip(row).for_each(|(sum, hits)| *sum += hits);
    }
}

/// What makes a rule the same one after an edit.
#[derive(PartialEq, Eq, Hash)]
struct RuleId<'a> {
    backend: usize,
    name: Option<&'a str>,
    is_from_preset: bool,
}

fn ids(rules: &Rules) -> impl Iterator<Item = RuleId<'_>> {
    rules.hit_order().map(|(set, rule)| RuleId {
        backend: set.first_backend(),
        name: rule.map(|at| set.list()[at].name.as_str()),
        is_from_preset: rule.is_some_and(|at| set.written(at).is_from_preset),
    })
}
