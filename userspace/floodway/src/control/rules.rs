//! The rules in force: their hits, and swapping them while traffic flows.

use super::{Control, ControlState};
use crate::config::{EditedFile, RuleEdit, Rules};
use crate::thread::lock;
use crate::{Config, Error, Result};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;

/// A rule in force, and the messages that it has ranked, shed ones included.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleHits {
    /// None for the default priority, which comes last.
    pub name: Option<String>,
    pub priority: String,
    pub conditions: Vec<String>,
    pub hits: u64,
}

impl RuleHits {
    /// `hits` has a count for each rule, and then one for the default priority.
    pub fn rows(Config { rules, settings, .. }: &Config, hits: &[u64]) -> Vec<Self> {
        let row = |(at, &hits): (usize, &u64)| {
            let rule = rules.list().get(at);
            Self {
                name: rule.map(|rule| rule.name.clone()),
                priority: settings.priorities[rule.map_or(rules.default_priority(), |rule| rule.priority)].name.clone(),
                conditions: rule.map_or(Vec::new(), |_| rules.written(at).to_vec()),
                hits,
            }
        };
        hits.iter().enumerate().map(row).collect()
    }
}

impl Control {
    /// The rules in order, then the default priority.
    pub fn rules(&self) -> Result<Vec<RuleHits>> {
        let ControlState { config, earlier_hits, .. } = &*self.state();
        let mut hits = earlier_hits.clone();
        add(&mut hits, self.workers.ask_all(|worker| worker.pipeline.hits().to_vec())?);
        add(&mut hits, self.steering().as_ref().map(|steering| steering.program.hits()));
        Ok(RuleHits::rows(config, &hits))
    }

    /// Edits the rules and, with `save`, the config file. A bad edit changes neither.
    pub fn edit_rule(&self, edit: &RuleEdit, save: bool) -> Result<()> {
        let _editing = lock(&self.edits);
        let rules = self.state().config.edited_rules(edit)?;
        let saved = save.then(|| EditedFile::prepare(&self.file()?, edit)).transpose()?;
        let count = rules.list().len();
        {
            let state = &mut *self.state();
            self.install_rules(rules, &mut state.config.rules, &mut state.earlier_hits)?;
        }
        tracing::info!("the rule {:?} was edited; {count} rules are in force", edit.name());
        saved.map_or(Ok(()), EditedFile::commit)
    }

    /// Swaps the table, in XDP and in every worker. Each message is judged by the old one or the new one.
    pub(super) fn install_rules(&self, rules: Rules, in_force: &mut Rules, earlier_hits: &mut Vec<u64>) -> Result<()> {
        let table = Arc::new(rules.compile());
        let shed = self.steering().as_mut().map(|steering| steering.program.set_table(&table)).transpose();
        let shed = shed.map_err(Error::cannot("give the rules to XDP"))?;
        let ranked = self.workers.ask_all(move |worker| worker.pipeline.set_table(table));
        // A worker that has hung takes the table when it recovers, so the edit stands either way.
        add(earlier_hits, ranked.clone().unwrap_or_default().into_iter().chain(shed));
        let old = std::mem::replace(in_force, rules);
        let mut by_name: HashMap<Option<&str>, u64> = names(&old).zip(earlier_hits.drain(..)).collect();
        earlier_hits.extend(names(in_force).map(|name| by_name.remove(&name).unwrap_or(0)));
        ranked.map(drop)
    }
}

fn add(sums: &mut [u64], rows: impl IntoIterator<Item = Vec<u64>>) {
    for row in rows {
        sums.iter_mut().zip(row).for_each(|(sum, hits)| *sum += hits);
    }
}

fn names(rules: &Rules) -> impl Iterator<Item = Option<&str>> {
    rules.list().iter().map(|rule| Some(rule.name.as_str())).chain([None])
}
