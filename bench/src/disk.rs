//! Folders for spools. They stand apart from other temporary files, which are often in memory.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tempfile::TempDir;

const DEFAULT: &str = "/var/tmp";

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

#[derive(Clone, Default, clap::Args)]
pub struct DiskOptions {
    /// Where to make spools, each in a new folder that is removed afterwards [default: /var/tmp]
    #[arg(long, value_name = "DIRECTORY")]
    pub spool_directory: Option<PathBuf>,
}

impl DiskOptions {
    pub fn folder(&self) -> Result<TempDir> {
        let parent = self.spool_directory.as_deref().unwrap_or(Path::new(DEFAULT));
        let folder = TempDir::with_prefix_in("floodway-bench-", parent)
            .with_context(|| format!("cannot make a folder in {}: check --spool-directory", parent.display()))?;
        ensure!(
            self.spool_directory.is_some() || statfs(parent)?.filesystem_type() != TMPFS_MAGIC,
            "{DEFAULT} is in memory: name a folder on a disk with --spool-directory"
        );
        FOLDERS.lock().expect("no holder panics").push(folder.path().to_owned());
        Ok(folder)
    }
}

/// For Ctrl-C, which runs no destructors.
pub fn remove_folders() {
    for folder in FOLDERS.lock().expect("no holder panics").iter() {
        let _ = std::fs::remove_dir_all(folder);
    }
}
