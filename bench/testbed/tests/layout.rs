//! The workspace's layout: imports between modules point one way, and every source file says what it is for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use floodway_testbed::output_of;
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, Token, UseTree};

/// A path from the crate's root: `crate::a::B` is `["a", "B"]`.
type ItemPath = Vec<String>;
/// For each module, the siblings that it imports, each with one file that does so.
type Graph = BTreeMap<ItemPath, BTreeMap<ItemPath, PathBuf>>;

struct Import {
    module: ItemPath,
    file: PathBuf,
    target: ItemPath,
}

/// Collects a crate's imports, leaving out test code.
#[derive(Default)]
struct Scanner {
    /// The module being read, its file, and the folder of its children.
    module: ItemPath,
    file: PathBuf,
    folder: PathBuf,
    modules: BTreeSet<ItemPath>,
    imports: Vec<Import>,
    /// What each name that a `use` binds stands for.
    aliases: BTreeMap<ItemPath, ItemPath>,
}

fn joined(path: &[String], name: impl ToString) -> ItemPath {
    [path, &[name.to_string()]].concat()
}

impl Scanner {
    fn read_file(&mut self, file: PathBuf) {
        let text = fs::read_to_string(&file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        let outer = std::mem::replace(&mut self.file, file);
        self.visit_file(&syntax);
        self.file = outer;
    }

    /// Records an import, and returns its target. Another crate's path is taken for one within this module, where
    /// it leads to no sibling.
    fn import(&mut self, written: &[String]) -> ItemPath {
        let mut target = self.module.clone();
        for segment in written {
            match segment.as_str() {
                "crate" => target.clear(),
                "super" => _ = target.pop(),
                "self" => {}
                _ => target.push(segment.clone()),
            }
        }
        self.imports.push(Import { module: self.module.clone(), file: self.file.clone(), target: target.clone() });
        target
    }

    fn read_use(&mut self, prefix: &[String], tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(path) => return self.read_use(&joined(prefix, &path.ident), &path.tree),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.read_use(prefix, tree);
                }
                return;
            }
            UseTree::Glob(_) => return drop(self.import(prefix)),
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        let target = self.import(&joined(prefix, name));
        let alias = if alias == "self" { prefix[prefix.len() - 1].clone() } else { alias.to_string() };
        self.aliases.insert(joined(&self.module, alias), target);
    }

    /// The module that a path names, then each that a re-export leads on to.
    fn modules_reached(&self, target: &[String]) -> Vec<ItemPath> {
        let mut reached = Vec::new();
        let mut path = target.to_vec();
        loop {
            let depth = (1..=path.len()).take_while(|&depth| self.modules.contains(&path[..depth])).count();
            let module = path[..depth].to_vec();
            if reached.contains(&module) {
                return reached;
            }
            reached.push(module);
            let Some(original) = path.get(..=depth).and_then(|name| self.aliases.get(name)) else { return reached };
            path = [original, &path[depth + 1..]].concat();
        }
    }

    fn graph(&self) -> Graph {
        let mut graph = Graph::new();
        for Import { module, file, target } in &self.imports {
            for imported in self.modules_reached(target) {
                // Where one path starts with the other, the two are ancestor and descendant.
                if let Some(fork) = module.iter().zip(&imported).position(|(a, b)| a != b) {
                    let edges = graph.entry(module[..=fork].to_vec()).or_default();
                    edges.entry(imported[..=fork].to_vec()).or_insert_with(|| file.clone());
                }
            }
        }
        graph
    }
}

fn is_test_only(attributes: &[syn::Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    let mut conditions = lists.filter(|list| list.path.is_ident("cfg")).map(|list| list.tokens.to_string());
    conditions.any(|condition| condition == "test" || condition.replace(' ', "").starts_with("all(test,"))
}

/// Overrides these methods of [`Visit`] so that they skip test code.
macro_rules! skip_test_code {
    ($($method:ident: $node:ident),*) => {$(
        fn $method(&mut self, node: &syn::$node) {
            if !is_test_only(&node.attrs) {
                visit::$method(self, node);
            }
        }
    )*};
}

impl Visit<'_> for Scanner {
    skip_test_code!(visit_item_fn: ItemFn, visit_item_impl: ItemImpl, visit_impl_item_fn: ImplItemFn);
    skip_test_code!(visit_item_struct: ItemStruct, visit_item_enum: ItemEnum, visit_field: Field);
    skip_test_code!(visit_item_const: ItemConst, visit_item_static: ItemStatic, visit_item_type: ItemType);

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if is_test_only(&item.attrs) {
            return;
        }
        self.module.push(item.ident.to_string());
        self.folder.push(item.ident.to_string());
        self.modules.insert(self.module.clone());
        let beside_folder = self.folder.with_extension("rs");
        match item.content {
            Some(_) => visit::visit_item_mod(self, item),
            None if beside_folder.exists() => self.read_file(beside_folder),
            None => self.read_file(self.folder.join("mod.rs")),
        }
        self.folder.pop();
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if !is_test_only(&item.attrs) {
            self.read_use(&[], &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let written: Vec<_> = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        if matches!(written[0].as_str(), "crate" | "super" | "self") {
            self.import(&written);
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        for argument in call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated).unwrap_or_default() {
            self.visit_expr(&argument);
        }
    }
}

/// The modules on the shortest way from `start` back to it, with `start` at both ends.
fn shortest_circle<'a>(graph: &'a Graph, start: &'a ItemPath) -> Option<Vec<&'a ItemPath>> {
    let mut visited = BTreeSet::new();
    let mut routes = VecDeque::from([vec![start]]);
    while let Some(route) = routes.pop_front() {
        let Some(edges) = graph.get(route[route.len() - 1]) else { continue };
        for next in edges.keys().filter(|&next| visited.insert(next)) {
            let longer = [&route[..], &[next]].concat();
            if next == start {
                return Some(longer);
            }
            routes.push_back(longer);
        }
    }
    None
}

/// A circle for every module that is on one, with a line for each edge.
fn circles(crate_root: &Path) -> BTreeSet<String> {
    let mut scanner = Scanner { folder: crate_root.with_file_name(""), ..Scanner::default() };
    scanner.read_file(crate_root.into());
    let graph = scanner.graph();
    let mut circles = BTreeSet::new();
    for circle in graph.keys().filter_map(|start| shortest_circle(&graph, start)) {
        let describe = |[from, to]: &[&ItemPath; 2]| {
            format!("{} -> {} in {}\n", from.join("::"), to.join("::"), graph[*from][*to].display())
        };
        let mut edges: Vec<_> = circle.array_windows().map(describe).collect();
        // Each of its modules finds the same circle, so all must write it from the same start.
        let first = (0..edges.len()).min_by_key(|&index| &edges[index]).unwrap_or(0);
        edges.rotate_left(first);
        circles.insert(edges.concat());
    }
    circles
}

/// The root file of every library and program in the workspace.
fn crate_roots() -> Result<Vec<PathBuf>> {
    let metadata = output_of(Command::new(env!("CARGO")).args(["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut roots = Vec::new();
    for package in metadata["packages"].as_array().context("no packages")? {
        for target in package["targets"].as_array().context("no targets")? {
            if target["kind"][0] == "lib" || target["kind"][0] == "bin" {
                roots.push(target["src_path"].as_str().context("no path")?.into());
            }
        }
    }
    Ok(roots)
}

#[test]
fn no_modules_import_each_other() -> Result<()> {
    let found: Vec<_> = crate_roots()?.iter().flat_map(|root| circles(root)).collect();
    assert!(found.is_empty(), "imports run in circles:\n\n{}", found.join("\n"));
    Ok(())
}

#[test]
fn every_source_file_opens_with_its_job() -> Result<()> {
    let mut unvisited: Vec<_> = crate_roots()?.iter().map(|root| root.with_file_name("")).collect();
    let mut undocumented = BTreeSet::new();
    while let Some(path) = unvisited.pop() {
        if path.is_dir() {
            for entry in fs::read_dir(path)? {
                unvisited.push(entry?.path());
            }
        } else if path.extension().is_some_and(|it| it == "rs") && !fs::read_to_string(&path)?.starts_with("//!") {
            undocumented.insert(path);
        }
    }
    assert!(undocumented.is_empty(), "these do not open with a `//!` line: {undocumented:#?}");
    Ok(())
}

#[test]
fn a_circle_is_found_through_a_re_export_but_not_through_test_code() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path().join("lib.rs");
    let library = "
        pub use config::Config;
        mod config { mod file { fn load() { println!(\"{}\", super::super::worker::NAME) } } }
        mod worker;
    ";
    fs::write(&root, library)?;
    let worker = folder.path().join("worker.rs");

    fs::write(&worker, "use crate::Config;")?;
    let expected = format!("config -> worker in {}\nworker -> config in {}\n", root.display(), worker.display());
    assert_eq!(circles(&root), [expected].into());

    fs::write(&worker, "#[cfg(test)] mod tests { use crate::Config; }")?;
    assert_eq!(circles(&root), [].into());
    Ok(())
}
