//! Adding, replacing and removing one rule.

use super::Config;
use super::condition::WrittenCondition;
use super::rules::{RuleSet, Rules, WrittenRule, check_count, too_many_rules};
use crate::parse::units;
use crate::{Error, Result};
use floodway_engine::BackendSet;
use floodway_engine::rules::{Action, MAX_RULES, Rule};
use serde::{Deserialize, Serialize};

/// A change to the rules. Conditions are written as in the config. The priority `drop` drops, unless one has that name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleEdit {
    /// Goes first, or `after` the rule of that name.
    Add {
        name: String,
        priority: String,
        conditions: Vec<String>,
        after: Option<String>,
    },
    /// Keeps its place, or moves `after` the rule of that name.
    Set {
        name: String,
        priority: String,
        conditions: Vec<String>,
        after: Option<String>,
    },
    Remove {
        name: String,
    },
}

impl RuleEdit {
    pub fn name(&self) -> &str {
        let (Self::Add { name, .. } | Self::Set { name, .. } | Self::Remove { name }) = self;
        name
    }
}

/// Where an edit takes a rule out, and where it then puts one in.
#[derive(Default)]
pub(super) struct EditPositions {
    pub remove: Option<usize>,
    pub insert: Option<usize>,
}

impl Config {
    /// The rules with an edit made to a backend's. Without a backend, it is made to the top-level ones if they serve any.
    /// Also says which backends it has reached.
    pub(crate) fn edited_rules(&self, backend: Option<&str>, edit: &RuleEdit) -> Result<(Rules, BackendSet)> {
        let (mut rules, edited) = self.rules_to_edit(backend)?;
        let reached = rules.backends_of(&edited);
        for at in edited {
            self.edit(&mut rules.sets[at], edit)?;
        }
        Ok((rules, reached))
    }

    /// A copy of the rules, and those of its sets that an edit is for.
    pub(super) fn rules_to_edit(&self, backend: Option<&str>) -> Result<(Rules, Vec<usize>)> {
        let mut rules = self.rules.clone();
        let top_level: Vec<usize> = (0..rules.sets.len()).filter(|&at| rules.sets[at].is_top_level).collect();
        if backend.is_none() && !top_level.is_empty() {
            return Ok((rules, top_level));
        }
        let backend = self.chosen_backend(backend)?;
        let at = rules.index_of(backend);
        let set = &mut rules.sets[at];
        if !set.is_top_level || (top_level.len() == 1 && set.backends.len() == 1) {
            return Ok((rules, vec![at]));
        } else if !set.list.is_empty() {
            return Err(Error::Failure(format!(
                "{:?} shares the top-level rules with other backends; leave out --backend to edit them for all, \
                 or give it [[backend.rule]] tables in the config",
                self.settings.backends[backend].name
            )));
        }
        // There are no top-level rules that it would lose by having its own.
        let own = RuleSet::empty(backend, false, set.default_priority());
        set.backends.remove(backend);
        rules.sets.retain(|set| !set.backends.is_empty());
        rules.sets.push(own);
        let at = rules.sets.len() - 1;
        Ok((rules, vec![at]))
    }

    pub(super) fn edit(&self, rules: &mut RuleSet, edit: &RuleEdit) -> Result<EditPositions> {
        let remove = match edit {
            RuleEdit::Add { name, .. } if rules.find(name).is_ok() => {
                return Err(Error::Failure(format!(
                    "a rule named {name:?} exists; change it with `floodway rule set`"
                )));
            }
            RuleEdit::Add { .. } if rules.list.len() == MAX_RULES => return Err(Error::Failure(too_many_rules())),
            RuleEdit::Add { .. } => None,
            RuleEdit::Set { name, .. } | RuleEdit::Remove { name } => Some(rules.find(name)?),
        };
        if let Some(at) = remove {
            rules.list.remove(at);
            rules.written.remove(at);
        }
        let (RuleEdit::Add { name, priority, conditions, after } | RuleEdit::Set { name, priority, conditions, after }) =
            edit
        else {
            return Ok(EditPositions { remove, insert: None });
        };
        check_count(conditions.len()).map_err(Error::Failure)?;
        let parse = |text: &String| {
            let parsed =
                WrittenCondition::parse(text).and_then(|(written, shown)| Ok((rules.condition(&written)?, shown)));
            parsed.map_err(|message| Error::Failure(crate::parse::text::plain(&format!("in {text}: {message}"))))
        };
        let (conditions, written) = conditions.iter().map(parse).collect::<Result<_>>()?;
        let at = match after {
            Some(other) if other != name => rules.find(other)? + 1,
            _ => remove.unwrap_or(0),
        };
        let name = units::name(name).map_err(Error::Failure)?;
        let action = match self.priority_named(rules.first_backend(), priority) {
            Err(_) if priority == "drop" => Action::Drop,
            found => Action::Rank(found?),
        };
        rules.list.insert(at, Rule { name, action, conditions });
        rules.written.insert(at, WrittenRule { conditions: written, is_from_preset: false });
        Ok(EditPositions { remove, insert: Some(at) })
    }
}
