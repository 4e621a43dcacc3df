//! Holds the code to what ARCHITECTURE.md says of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{UseTree, visit::Visit};

/// A module's path from the crate's root.
type Module = Vec<String>;
/// For each file, the files that it declares or imports from.
type Imports = BTreeMap<Module, BTreeSet<Module>>;

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn page(name: &str) -> String {
    fs::read_to_string(workspace().join(name)).unwrap()
}

/// Every path that a file names outside its tests.
#[derive(Default)]
struct Mentions(Vec<Module>);

impl Mentions {
    fn add_tree(&mut self, tree: &UseTree, mut path: Module) {
        match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                self.add_tree(&step.tree, path);
            }
            UseTree::Group(group) => {
                (group.items.iter()).for_each(|item| self.add_tree(item, path.clone()))
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.push(ident.to_string());
                self.0.push(path);
            }
            UseTree::Glob(_) => self.0.push(path),
        }
    }
}

impl Visit<'_> for Mentions {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&item.tree, Vec::new());
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path
            .segments
            .iter()
            .map(|segment| segment.ident.to_string());
        self.0
            .extend((path.segments.len() > 1).then(|| segments.collect()));
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.0.push(vec![item.ident.to_string()]);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn read_sources(folder: &Path, module: &Module, sources: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let inner = match name {
            "tests" => continue,
            // Beside a `main.rs` it only declares modules.
            "lib" if path.with_file_name("main.rs").exists() => continue,
            "mod" | "lib" | "main" => module.clone(),
            _ => [module.as_slice(), &[name.to_owned()]].concat(),
        };
        if path.is_dir() {
            read_sources(&path, &inner, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            *sources.entry(inner).or_default() += &fs::read_to_string(&path).unwrap();
        }
    }
}

fn imports(sources: &BTreeMap<Module, String>) -> Imports {
    let resolve = |from: &Module, path: &Module| {
        let mut at = from.clone();
        for segment in path {
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ if sources
                    .contains_key(&[at.as_slice(), std::slice::from_ref(segment)].concat()) =>
                {
                    at.push(segment.clone())
                }
                _ => break,
            }
        }
        Some(at).filter(|to| to != from)
    };
    let of_file = |(module, text): (&Module, &String)| {
        let mut mentions = Mentions::default();
        mentions.visit_file(&syn::parse_file(text).unwrap());
        let targets = mentions.0.iter().filter_map(|path| resolve(module, path));
        (module.clone(), targets.collect())
    };
    sources.iter().map(of_file).collect()
}

fn imports_of(name: &str) -> Imports {
    let mut sources = BTreeMap::new();
    read_sources(
        &workspace().join(name).join("src"),
        &Vec::new(),
        &mut sources,
    );
    imports(&sources)
}

/// The row of each module, in the table whose first column has this heading.
fn rows(heading: &str) -> BTreeMap<String, usize> {
    let page = page("ARCHITECTURE.md");
    let table = page
        .lines()
        .skip_while(|line| !line.starts_with(&format!("| {heading} |")));
    let mut rows = BTreeMap::new();
    for (row, line) in table
        .take_while(|line| line.starts_with('|'))
        .skip(2)
        .enumerate()
    {
        let names = line
            .split('|')
            .nth(1)
            .unwrap()
            .split('`')
            .skip(1)
            .step_by(2);
        rows.extend(names.map(|name| (name.to_owned(), row)));
    }
    rows
}

/// The imports that do not lead to a lower row.
fn upward(imports: &Imports, rows: &BTreeMap<String, usize>) -> Vec<String> {
    let mut found = Vec::new();
    for (from, targets) in imports.iter().filter(|(from, _)| !from.is_empty()) {
        for to in targets.iter().filter(|to| to.first() != from.first()) {
            if to.first().is_none_or(|top| rows[top] <= rows[&from[0]]) {
                found.push(format!("{} imports {}", from.join("::"), to.join("::")));
            }
        }
    }
    found
}

/// The files that are part of a cycle, or import from one.
fn in_cycles(mut imports: Imports) -> Vec<String> {
    loop {
        let left: BTreeSet<Module> = imports.keys().cloned().collect();
        imports.retain(|_, targets| !targets.is_disjoint(&left));
        if imports.len() == left.len() {
            return left.iter().map(|module| module.join("::")).collect();
        }
    }
}

#[test]
fn a_module_imports_only_from_the_rows_below_its_own() {
    for name in ["proxy-ebpf", "proxy-userspace"] {
        let (imports, rows) = (imports_of(name), rows(&format!("in `{name}`")));
        let modules: BTreeSet<_> = imports.keys().filter_map(|module| module.first()).collect();
        assert_eq!(modules, rows.keys().collect(), "the table of {name}");
        assert_eq!(upward(&imports, &rows), [""; 0], "in {name}");
    }
}

#[test]
fn no_files_of_the_ebpf_programs_import_each_other() {
    assert_eq!(in_cycles(imports_of("proxy-ebpf")), [""; 0]);
}

#[test]
fn an_upward_import_and_a_cycle_are_found() {
    let source =
        |(module, text): (&str, &str)| (module.split("::").map(Into::into).collect(), text.into());
    let sources = [
        ("high", "use crate::low::{self, Thing};"),
        ("low", "mod inner;"),
        ("low::inner", "fn call() { super::super::high::go() }"),
    ];
    let imports = imports(&sources.map(source).into());
    let rows = [("high".into(), 0), ("low".into(), 1)].into();
    assert_eq!(upward(&imports, &rows), ["low::inner imports high"]);
    assert_eq!(in_cycles(imports), ["high", "low", "low::inner"]);
}

#[test]
fn the_files_that_the_guides_link_to_exist() {
    for name in ["ARCHITECTURE.md", "CONTRIBUTING.md", "README.md"] {
        let page = page(name);
        let targets = page
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.starts_with("http")) {
            assert!(
                workspace().join(target).exists(),
                "{name} links to {target}"
            );
        }
    }
}
