//! Writes a rule edit into the config file.

use super::edit::{EditPositions, RuleEdit};
use super::{Config, read};
use crate::{Error, Result};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tempfile::NamedTempFile;
use toml_edit::{ArrayOfTables, DocumentMut, Item};

/// A config file with an edit made, ready to take the place of the original.
pub(crate) struct EditedFile {
    file: NamedTempFile,
    path: std::path::PathBuf,
}

impl EditedFile {
    /// Makes the edit to the file as it now is on disk, keeping its comments, layout, owner and mode.
    pub(crate) fn prepare(path: &Path, edit: &RuleEdit) -> Result<Self> {
        let origin = path.display().to_string();
        let text = read(path)?;
        let on_disk = Config::parse_from(&origin, &text)?;
        // A rule that was added without `--save` is new to the file, and one that was removed so is still in it.
        let (rules, positions) = match (edit.clone(), on_disk.rules.find(edit.name()).is_ok()) {
            (RuleEdit::Set { name, priority, conditions, after }, false) => {
                on_disk.edit(&RuleEdit::Add { name, priority, conditions, after })
            }
            (RuleEdit::Add { name, priority, conditions, after }, true) => {
                on_disk.edit(&RuleEdit::Set { name, priority, conditions, after })
            }
            (RuleEdit::Remove { .. }, false) => {
                Ok((on_disk.rules.clone(), EditPositions { remove: None, insert: None }))
            }
            _ => on_disk.edit(edit),
        }
        .map_err(Error::cannot(format!("make this edit to {origin}")))?;

        let mut document: DocumentMut = text.parse().map_err(Error::cannot(format!("edit {origin}")))?;
        let tables = document.remove("rule").and_then(|item| item.into_array_of_tables().ok()).unwrap_or_default();
        let mut tables: Vec<_> = tables.into_iter().collect();
        let removed = positions.remove.map(|at| tables.remove(at));
        if let Some(at) = positions.insert {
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
