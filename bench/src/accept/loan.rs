//! An interface that is moved to a private namespace, and put back as it was.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use floodway_testbed::{Namespace, output_of};

use super::link::Link;

/// Dropping it puts the interface back too, so that an error or a panic does not keep it.
pub struct Loan {
    link: Link,
    namespace: Namespace,
    /// A bridge turns LRO off for good, and a floodway that dies leaves its changes behind.
    features: BTreeMap<String, String>,
    /// Files with their contents. A move between namespaces resets those under /proc.
    settings: Vec<(PathBuf, String)>,
    is_away: bool,
}

impl Loan {
    /// The interface arrives down, under its own name.
    pub fn take(link: &Link, namespace: &Namespace) -> Result<Self> {
        let name = &link.name;
        let features = features(name)?;
        let settings = settings(name);
        run(Command::new("ip").args(["link", "set", "dev", name, "netns", &namespace.path()]))
            .with_context(|| format!("cannot move {name:?} to a private network namespace"))?;
        Ok(Self { link: link.clone(), namespace: namespace.clone(), features, settings, is_away: true })
    }

    pub fn put_back(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_away) {
            return Ok(());
        }
        self.restore().with_context(|| format!("cannot put {:?} back as it was", self.link.name))
    }

    fn restore(&self) -> Result<()> {
        let name = &self.link.name;
        // The move also takes it down, and off its bridge, addresses and routes.
        let home = std::process::id().to_string();
        run(self.namespace.command("ip").args(["link", "set", "dev", name, "netns", &home]))?;
        let restored = self.restore_settings().and(self.restore_features());
        if self.link.has_flag("UP") {
            run(Command::new("ip").args(["link", "set", "dev", name, "up"]))?;
        }
        restored
    }

    fn restore_settings(&self) -> Result<()> {
        for (path, before) in &self.settings {
            if std::fs::read_to_string(path).ok().as_ref() != Some(before) {
                std::fs::write(path, before).with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(())
    }

    fn restore_features(&self) -> Result<()> {
        let name = &self.link.name;
        let now = features(name)?;
        let changed = self.features.iter().filter(|&(feature, state)| now.get(feature) != Some(state));
        let changes: Vec<_> = changed.flat_map(|(feature, state)| [feature, state]).collect();
        if !changes.is_empty() {
            run(Command::new("ethtool").args(["--features", name]).args(changes))?;
        }
        Ok(())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Err(error) = self.put_back() {
            eprintln!("error: {error:#}");
        }
    }
}

/// In a process group of its own, where a Ctrl-C cannot end it halfway.
fn run(command: &mut Command) -> Result<String> {
    output_of(command.process_group(0))
}

/// Each offload, with `on` or `off`.
fn features(name: &str) -> Result<BTreeMap<String, String>> {
    let printed = run(Command::new("ethtool").args(["--show-features", name]))?;
    let feature = |line: &str| {
        let (feature, state) = line.trim().split_once(": ")?;
        Some((feature.to_owned(), state.split(' ').next()?.to_owned()))
    };
    Ok(printed.lines().filter_map(feature).collect())
}

/// Its IP settings, and those that floodway changes for busy polling.
fn settings(name: &str) -> Vec<(PathBuf, String)> {
    let folders = ["ipv4/conf", "ipv4/neigh", "ipv6/conf", "ipv6/neigh"];
    let folders = folders.iter().flat_map(|folder| std::fs::read_dir(format!("/proc/sys/net/{folder}/{name}")));
    let ip = folders.flatten().flatten().map(|entry| entry.path());
    // The kernel logs a warning for whoever reads these twins of the `_ms` settings.
    let ip = ip.filter(|path| !path.ends_with("retrans_time") && !path.ends_with("base_reachable_time"));
    let polling = ["napi_defer_hard_irqs", "gro_flush_timeout"].map(|file| format!("/sys/class/net/{name}/{file}"));
    let paths = ip.chain(polling.map(PathBuf::from));
    paths.filter_map(|path| std::fs::read_to_string(&path).ok().map(|contents| (path, contents))).collect()
}
