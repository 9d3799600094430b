//! The manual's examples and links.

use floodway::Config;
use std::path::{Path, PathBuf};

/// What an example of only some tables is taken to stand in.
const TERMINALS: &str = "[terminals]\ninterface = 'eth1'\nfrom = ['any']\n";
const BACKEND: &str = "[[backend]]\nname = 'collector'\nudp_ports = [514]\ninterface = 'eth2'\nrate = '1000/s'\n";
const HANDLER: &str = "[[backend]]\nname = 'application'\nhandler = true\n";
const PRIORITIES: &str = "[[priority]]\nname = 'urgent'\n[[priority]]\nname = 'bulk'\n";

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let files = [root.join("docs"), root]
        .into_iter()
        .flat_map(|folder| folder.read_dir().unwrap())
        .map(|file| file.unwrap().path());
    let pages = files.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn every_config_example_is_valid() {
    let mut examples = 0;
    for (path, page) in pages() {
        for example in page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            if example.starts_with("[dependencies]") {
                continue;
            }
            let missing = [TERMINALS, BACKEND, PRIORITIES]
                .into_iter()
                .filter(|part| !example.contains(part.lines().next().unwrap()))
                .filter(|&part| part != PRIORITIES || !example.contains("preset ="));
            let missing =
                missing.map(|part| if part == BACKEND && example.contains("listen =") { HANDLER } else { part });
            let text = format!("{example}\n{}", missing.collect::<String>());
            Config::parse(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
            examples += 1;
        }
    }
    assert!(examples >= 5, "{examples}");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for (path, page) in pages() {
        for link in
            page.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name("").join(file) };
            assert!(target.exists(), "{}: {link}", path.display());
            let has_heading = || {
                let text = std::fs::read_to_string(&target).unwrap().to_lowercase();
                text.lines()
                    .filter(|line| line.starts_with('#'))
                    .any(|line| line.trim_start_matches(['#', ' ']).replace(' ', "-").replace('\'', "") == anchor)
            };
            assert!(anchor.is_empty() || has_heading(), "{}: {link}", path.display());
        }
    }
}
