//! The list of rules, and edits to it, in memory and in the config file.

use super::condition::Written;
use super::{Config, Fault, file, position, read, units};
use crate::{Error, Result, RuleEdit};
use floodway_engine::rules::{MAX_CONDITIONS, MAX_RULES, Rule, Table};
use std::collections::HashSet;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tempfile::NamedTempFile;
use toml::Spanned;
use toml_edit::{ArrayOfTables, DocumentMut, Item};

#[derive(Clone, Debug)]
pub struct Rules {
    list: Vec<Rule>,
    /// By rule, its conditions as they would stand in a file.
    written: Vec<Vec<String>>,
    default_priority: usize,
}

fn too_many_rules() -> String {
    format!("there may be {MAX_RULES} rules at most")
}

fn check_count(conditions: usize) -> Result<(), String> {
    let refusal = || format!("a rule has 1 to {MAX_CONDITIONS} conditions, and this has {conditions}");
    (1..=MAX_CONDITIONS).contains(&conditions).then_some(()).ok_or_else(refusal)
}

impl Rules {
    pub(super) fn resolve(
        rules: &[Spanned<file::Rule>],
        priorities: &[String],
        default_priority: usize,
        source: &str,
    ) -> Result<Self, Fault> {
        if let Some(rule) = rules.get(MAX_RULES) {
            return Err(Fault::at(rule, too_many_rules()));
        }
        let mut resolved = Self { list: Vec::new(), written: Vec::new(), default_priority };
        let mut names = HashSet::new();
        for file::Rule { name, priority, conditions } in rules.iter().map(Spanned::get_ref) {
            if !names.insert(&name.get_ref().0) {
                return Err(Fault::at(name, "an earlier rule has this name; give each its own"));
            }
            check_count(conditions.get_ref().len()).map_err(|message| Fault::at(conditions, message))?;
            let written = conditions.get_ref().iter();
            written.clone().try_for_each(|condition| condition.get_ref().check_escapes(source))?;
            resolved.list.push(Rule {
                name: name.get_ref().0.clone(),
                priority: position("priority", priorities.iter(), priority.get_ref())
                    .map_err(|message| Fault::at(priority, message))?,
                conditions: written
                    .clone()
                    .map(|at| at.get_ref().condition().map_err(|message| Fault::at(at, message)))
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

    fn find(&self, name: &str) -> Result<usize> {
        let missing = || Error::Failure(format!("there is no rule named {name:?}; `floodway rule list` shows them"));
        self.list.iter().position(|rule| rule.name == name).ok_or_else(missing)
    }
}

/// Where an edit takes a rule out, and where it then puts one in.
struct Places {
    remove: Option<usize>,
    insert: Option<usize>,
}

impl Config {
    /// The rules with an edit made.
    pub(crate) fn edited_rules(&self, edit: &RuleEdit) -> Result<Rules> {
        self.edit(edit).map(|(rules, _)| rules)
    }

    fn edit(&self, edit: &RuleEdit) -> Result<(Rules, Places)> {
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
            return Ok((rules, Places { remove, insert: None }));
        };
        check_count(conditions.len()).map_err(Error::Failure)?;
        let parse = |text: &String| {
            let parsed = Written::parse(text).and_then(|(written, shown)| Ok((written.condition()?, shown)));
            parsed.map_err(|message| Error::Failure(super::plain(&format!("in {text}: {message}"))))
        };
        let (conditions, written) = conditions.iter().map(parse).collect::<Result<_>>()?;
        let at = match after {
            Some(other) if other != name => rules.find(other)? + 1,
            _ => remove.unwrap_or(0),
        };
        let name = units::name(name).map_err(Error::Failure)?;
        rules.list.insert(at, Rule { name, priority: self.priority_named(priority)?, conditions });
        rules.written.insert(at, written);
        Ok((rules, Places { remove, insert: Some(at) }))
    }
}

/// A config file with an edit made, ready to take the place of the original.
pub(crate) struct Saved {
    file: NamedTempFile,
    path: std::path::PathBuf,
}

impl Saved {
    /// Makes the edit to the file as it now is on disk, keeping its comments, layout, owner and mode.
    pub(crate) fn prepare(path: &Path, edit: &RuleEdit) -> Result<Self> {
        let origin = path.display().to_string();
        let text = read(path)?;
        let on_disk = Config::parse_from(&origin, &text)?;
        // A rule that was added without `--save` is new to the file, and one that was removed so is still in it.
        let (rules, places) = match (edit.clone(), on_disk.rules.find(edit.name()).is_ok()) {
            (RuleEdit::Set { name, priority, conditions, after }, false) => {
                on_disk.edit(&RuleEdit::Add { name, priority, conditions, after })
            }
            (RuleEdit::Add { name, priority, conditions, after }, true) => {
                on_disk.edit(&RuleEdit::Set { name, priority, conditions, after })
            }
            (RuleEdit::Remove { .. }, false) => Ok((on_disk.rules.clone(), Places { remove: None, insert: None })),
            _ => on_disk.edit(edit),
        }
        .map_err(Error::cannot(format!("make this edit to {origin}")))?;

        let mut document: DocumentMut = text.parse().map_err(Error::cannot(format!("edit {origin}")))?;
        let tables = document.remove("rule").and_then(|item| item.into_array_of_tables().ok()).unwrap_or_default();
        let mut tables: Vec<_> = tables.into_iter().collect();
        let removed = places.remove.map(|at| tables.remove(at));
        if let Some(at) = places.insert {
            let mut table = removed.unwrap_or_default();
            let rule = &rules.list[at];
            table["name"] = rule.name.as_str().into();
            table["priority"] = on_disk.settings.priorities[rule.priority].name.as_str().into();
            table["match"] =
                format!("[{}]", rules.written[at].join(", ")).parse().map_err(Error::cannot("write the rule"))?;
            // Tables are written in the order of their positions, and in list order among equals.
            table.set_position(tables.get(at).or(tables.last()).map_or(Some(isize::MAX), toml_edit::Table::position));
            tables.insert(at, table);
        }
        document.insert("rule", Item::ArrayOfTables(ArrayOfTables::from_iter(tables)));
        let mut edited = document.to_string();
        if text.contains("\r\n") {
            edited = edited.replace("\r\n", "\n").replace('\n', "\r\n");
        }
        if edited.len() as u64 > super::MAX_FILE
            || !Config::parse(&edited).is_ok_and(|config| config.rules.list == rules.list)
        {
            return Err(Error::Failure(format!(
                "cannot make this edit to {origin} without spoiling it; edit it by hand, then reload"
            )));
        }
        Self::write(path, &edited).map_err(Error::cannot(format!("write {origin}")))
    }

    fn write(path: &Path, text: &str) -> std::io::Result<Self> {
        let (path, original) = (path.canonicalize()?, path.metadata()?);
        let mut file = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(original.permissions())?;
        std::os::unix::fs::fchown(&file, Some(original.uid()), Some(original.gid()))?;
        file.as_file().sync_all()?;
        Ok(Self { file, path })
    }

    pub(crate) fn commit(self) -> Result<()> {
        let what = format!("replace {}, though the edit is in force", self.path.display());
        self.file.persist(&self.path).map(drop).map_err(Error::cannot(what))
    }
}
