//! Writes a rule edit into the config file.

use super::edit::{EditPositions, RuleEdit};
use super::{Config, RuleSet, Rules, read};
use crate::{Error, Result};
use floodway_engine::BackendSet;
use floodway_engine::rules::Action;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tempfile::NamedTempFile;
use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table};

/// A config file with an edit made, ready to take the place of the original.
pub(crate) struct EditedFile {
    file: NamedTempFile,
    path: std::path::PathBuf,
}

impl EditedFile {
    /// Makes the edit to the file as it now is on disk, keeping its comments, layout, owner and mode.
    /// It must reach the same backends there as it has `reached` in the gateway.
    pub(crate) fn prepare(path: &Path, backend: Option<&str>, reached: BackendSet, edit: &RuleEdit) -> Result<Self> {
        let origin = path.display().to_string();
        let text = read(path)?;
        let on_disk = Config::parse_from(&origin, &text)?;
        let (all_rules, positions) = edit_saved_rules(&on_disk, backend, reached, edit)
            .map_err(Error::cannot(format!("make this edit to {origin}")))?;
        let rules = all_rules.of(reached.first().expect("an edit is for some backend"));

        let mut document: DocumentMut = text.parse().map_err(Error::cannot(format!("edit {origin}")))?;
        let mut owner = document.as_table_mut();
        if !rules.is_top_level {
            let backends = &mut owner["backend"];
            *backends = take_tables(std::mem::take(backends)).into();
            owner = backends[rules.first_backend()].as_table_mut().expect("the config has this backend");
        }
        let mut tables: Vec<_> = take_tables(owner.remove("rule").unwrap_or_default()).into_iter().collect();
        let removed = positions.remove.map(|at| tables.remove(at));
        if let Some(at) = positions.insert {
            let mut table = removed.unwrap_or_default();
            write_rule(&on_disk, rules, at, &mut table)?;
            // Tables are written in the order of their positions, and in list order among equals.
            let position_of_first = rules.is_top_level.then_some(isize::MAX);
            table.set_position(tables.get(at).or(tables.last()).map_or(position_of_first, Table::position));
            tables.insert(at, table);
        }
        // Without the key, the top-level rules would take the place of a backend's last one.
        let must_keep_key = tables.is_empty() && !rules.is_top_level && !owner.contains_key("preset");
        owner["rule"] = if must_keep_key { Array::new().into() } else { ArrayOfTables::from_iter(tables).into() };
        let mut edited = document.to_string();
        if text.contains("\r\n") {
            edited = edited.replace("\r\n", "\n").replace('\n', "\r\n");
        }
        let is_as_meant = |saved: Config| {
            (0..on_disk.settings.backends.len())
                .all(|backend| saved.rules.of(backend).list == all_rules.of(backend).list)
        };
        if edited.len() as u64 > super::MAX_FILE || !Config::parse(&edited).is_ok_and(is_as_meant) {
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

/// Makes an edit to the rules that a file has, which may differ from those in force.
fn edit_saved_rules(
    on_disk: &Config,
    backend: Option<&str>,
    reached: BackendSet,
    edit: &RuleEdit,
) -> Result<(Rules, EditPositions)> {
    let (mut rules, edited) = on_disk.rules_to_edit(backend)?;
    if rules.backends_of(&edited) != reached {
        let cause = "there it would reach other backends than in the gateway; name one with --backend, or reload first";
        return Err(Error::Failure(cause.into()));
    }
    let mut positions = EditPositions::default();
    for at in edited {
        positions = edit_saved_set(on_disk, &mut rules.sets[at], edit)?;
    }
    Ok((rules, positions))
}

fn edit_saved_set(on_disk: &Config, rules: &mut RuleSet, edit: &RuleEdit) -> Result<EditPositions> {
    refuse_preset_rule(rules, edit.name())?;
    if let RuleEdit::Add { after: Some(name), .. } | RuleEdit::Set { after: Some(name), .. } = edit {
        refuse_preset_rule(rules, name)?;
    }
    // A rule that was added without `--save` is new to the file, and one that was removed so is still in it.
    let edit = match (edit.clone(), rules.find(edit.name()).is_ok()) {
        (RuleEdit::Set { name, priority, conditions, after }, false) => {
            RuleEdit::Add { name, priority, conditions, after }
        }
        (RuleEdit::Add { name, priority, conditions, after }, true) => {
            RuleEdit::Set { name, priority, conditions, after }
        }
        (RuleEdit::Remove { .. }, false) => return Ok(EditPositions::default()),
        (edit, _) => edit,
    };
    on_disk.edit(rules, &edit)
}

fn refuse_preset_rule(rules: &RuleSet, name: &str) -> Result<()> {
    if rules.find(name).is_ok_and(|at| rules.written[at].is_from_preset) {
        return Err(Error::Failure(format!(
            "the rule {name:?} is in the preset, not in the file; add one of your own, which goes ahead of the preset's, \
             or start from `floodway init --expand`"
        )));
    }
    Ok(())
}

/// They may have been written inline.
fn take_tables(item: Item) -> ArrayOfTables {
    item.into_array_of_tables().unwrap_or_default()
}

fn write_rule(config: &Config, rules: &RuleSet, at: usize, table: &mut Table) -> Result<()> {
    let rule = &rules.list[at];
    let priorities = &config.settings.backends[rules.first_backend()].priorities;
    let (key, value, other_key) = match rule.action {
        Action::Rank(priority) => ("priority", priorities[priority].name.as_str(), "action"),
        Action::Drop => ("action", "drop", "priority"),
    };
    table["name"] = rule.name.as_str().into();
    table.remove(other_key);
    table[key] = value.into();
    let conditions = format!("[{}]", rules.written[at].conditions.join(", "));
    table["match"] = conditions.parse().map_err(Error::cannot("write the rule"))?;
    Ok(())
}
