//! Adding, replacing and removing one rule.

use super::Config;
use super::condition::WrittenCondition;
use super::rules::{Rules, check_count, too_many_rules};
use crate::parse::units;
use crate::{Error, Result};
use floodway_engine::rules::{MAX_RULES, Rule};
use serde::{Deserialize, Serialize};

/// A change to the rules. Conditions are written as in the config.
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
pub(super) struct EditPositions {
    pub remove: Option<usize>,
    pub insert: Option<usize>,
}

impl Config {
    /// The rules with an edit made.
    pub(crate) fn edited_rules(&self, edit: &RuleEdit) -> Result<Rules> {
        self.edit(edit).map(|(rules, _)| rules)
    }

    pub(super) fn edit(&self, edit: &RuleEdit) -> Result<(Rules, EditPositions)> {
        let mut rules = self.rules.clone();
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
            return Ok((rules, EditPositions { remove, insert: None }));
        };
        check_count(conditions.len()).map_err(Error::Failure)?;
        let parse = |text: &String| {
            let parsed = WrittenCondition::parse(text).and_then(|(written, shown)| Ok((written.condition()?, shown)));
            parsed.map_err(|message| Error::Failure(crate::parse::text::plain(&format!("in {text}: {message}"))))
        };
        let (conditions, written) = conditions.iter().map(parse).collect::<Result<_>>()?;
        let at = match after {
            Some(other) if other != name => rules.find(other)? + 1,
            _ => remove.unwrap_or(0),
        };
        let name = units::name(name).map_err(Error::Failure)?;
        rules.list.insert(at, Rule { name, priority: self.priority_named(priority)?, conditions });
        rules.written.insert(at, written);
        Ok((rules, EditPositions { remove, insert: Some(at) }))
    }
}
