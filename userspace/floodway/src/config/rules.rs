//! The list of rules.

use super::{file, position};
use crate::parse::ParseError;
use crate::{Error, Result};
use floodway_engine::rules::{MAX_CONDITIONS, MAX_RULES, Rule, Table};
use std::collections::HashSet;
use toml::Spanned;

#[derive(Clone, Debug)]
pub struct Rules {
    pub(super) list: Vec<Rule>,
    /// By rule, its conditions as they would stand in a file.
    pub(super) written: Vec<Vec<String>>,
    default_priority: usize,
}

pub(super) fn too_many_rules() -> String {
    format!("there may be {MAX_RULES} rules at most")
}

pub(super) fn check_count(conditions: usize) -> Result<(), String> {
    let refusal = || format!("a rule has 1 to {MAX_CONDITIONS} conditions, and this has {conditions}");
    (1..=MAX_CONDITIONS).contains(&conditions).then_some(()).ok_or_else(refusal)
}

impl Rules {
    pub(super) fn resolve(
        rules: &[Spanned<file::Rule>],
        priorities: &[String],
        default_priority: usize,
        source: &str,
    ) -> Result<Self, ParseError> {
        if let Some(rule) = rules.get(MAX_RULES) {
            return Err(ParseError::at(rule, too_many_rules()));
        }
        let mut resolved = Self { list: Vec::new(), written: Vec::new(), default_priority };
        let mut names = HashSet::new();
        for file::Rule { name, priority, conditions } in rules.iter().map(Spanned::get_ref) {
            if !names.insert(&name.get_ref().0) {
                return Err(ParseError::at(name, "an earlier rule has this name; give each its own"));
            }
            check_count(conditions.get_ref().len()).map_err(|message| ParseError::at(conditions, message))?;
            let written = conditions.get_ref().iter();
            written.clone().try_for_each(|condition| condition.get_ref().check_escapes(source))?;
            resolved.list.push(Rule {
                name: name.get_ref().0.clone(),
                priority: position("priority", priorities.iter(), priority.get_ref())
                    .map_err(|message| ParseError::at(priority, message))?,
                conditions: written
                    .clone()
                    .map(|at| at.get_ref().condition().map_err(|message| ParseError::at(at, message)))
                    .collect::<Result<_, _>>()?,
            });
            resolved.written.push(written.map(|condition| condition.get_ref().to_toml(source)).collect());
        }
        Ok(resolved)
    }

    pub fn list(&self) -> &[Rule] {
        &self.list
    }

    /// A rule's conditions, as they would stand in a file.
    pub fn written(&self, rule: usize) -> &[String] {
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
