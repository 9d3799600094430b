//! Each backend's priorities: its own, or else its preset's, or else the top-level ones.

use super::file::{self, File, distinct_names, missing};
use super::position;
use crate::parse::units::Name;
use crate::parse::{ParseError, ParseResult, ensure};
use floodway_engine::MAX_PRIORITIES;
use floodway_engine::settings::Priority;
use toml::Spanned;

pub(super) struct BackendPriorities<'a> {
    /// Most urgent first, like the two other lists.
    pub tables: &'a [Spanned<file::Priority>],
    pub names: Vec<String>,
    pub settings: Vec<Priority>,
    /// That of a request which no rule matches.
    pub default: usize,
}

impl BackendPriorities<'_> {
    pub(super) fn find(&self, name: &Spanned<String>) -> ParseResult<usize> {
        position("priority", self.names.iter(), name.get_ref()).map_err(|message| ParseError::at(name, message))
    }
}

fn has_own(backend: &file::Backend) -> bool {
    backend.priority.is_some() || backend.preset.is_some()
}

/// By backend.
pub(super) fn resolve(file: &File) -> ParseResult<Vec<BackendPriorities<'_>>> {
    if file.backend.iter().all(|backend| has_own(backend.get_ref())) {
        let advice = "this serves no backend, as each has a preset or priorities of its own";
        if let Some(table) = file.priority.first() {
            return Err(ParseError::at(table, format!("{advice}; write [[backend.priority]] below a backend")));
        } else if let Some(name) = &file.default_priority {
            return Err(ParseError::at(name, format!("{advice}; move it into a [[backend]]")));
        }
    }
    file.backend.iter().map(|backend| of_backend(file, backend)).collect()
}

fn of_backend<'a>(file: &'a File, table: &'a Spanned<file::Backend>) -> ParseResult<BackendPriorities<'a>> {
    let backend = table.get_ref();
    let preset = backend.preset().map(|chosen| &chosen.keys);
    let tables = backend.priority.as_ref().or(preset.and_then(|it| it.priority.as_ref())).unwrap_or(&file.priority);
    if tables.is_empty() {
        let needed = "a `preset` or a [[backend.priority]] in each backend, or at least one [[priority]]";
        return Err(ParseError { span: table.span(), ..missing(needed) });
    }
    let names = distinct_names("priority", tables, MAX_PRIORITIES, |it| Ok(Name::in_place(&it.get_ref().name)))?;
    let mut priorities = BackendPriorities { tables, default: names.len() - 1, names, settings: settings(tables)? };
    if let Some(name) =
        backend.default_priority.as_ref().or(file.default_priority.as_ref().filter(|_| !has_own(backend)))
    {
        priorities.default = priorities.find(name)?;
    } else if let Some(name) = preset.and_then(|preset| preset.default_priority.as_ref()) {
        // Priorities of its own need not have that one.
        priorities.default = priorities.find(name).unwrap_or(priorities.default);
    }
    Ok(priorities)
}

fn settings(tables: &[Spanned<file::Priority>]) -> ParseResult<Vec<Priority>> {
    let mut shares = 0.0;
    let priority = |table: &file::Priority| {
        if let Some(share) = &table.min_share {
            shares += share.get_ref().0;
            ensure(shares < 1.0, share, "the priorities' `min_share`s must add up to less than 100%")?;
        }
        Ok(Priority {
            name: table.name.get_ref().0.clone(),
            max_age: table.max_age.map(|time| time.0),
            min_share: table.min_share.as_ref().map_or(0.0, |share| share.get_ref().0),
            sweep: table.sweep,
        })
    };
    tables.iter().map(Spanned::get_ref).map(priority).collect()
}
