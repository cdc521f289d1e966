//! No two files of a crate depend on each other, directly or in a ring.
//!
//! A file depends on the file that defines each item that it imports or names, in code or in a
//! macro's arguments. A path through a re-export leads to the definition. Declaring a module,
//! re-exporting from one's own children and anything under `#[cfg(test)]` are no dependence.
//! Method calls name no path, so they are not seen.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use syn::buffer::{Cursor, TokenBuffer};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, Lit, Meta, UseTree, Visibility};

/// The segments of a path, such as `["crate", "store", "Store"]`.
type Segments = Vec<String>;

/// For each file, the files that it depends on and the paths that make it so.
type Graph = BTreeMap<PathBuf, BTreeMap<PathBuf, BTreeSet<String>>>;

/// One name, or one `*`, of a `use` item.
struct Import {
    name: String,
    path: Segments,
    public: bool,
}

/// What one module defines, imports and names.
#[derive(Default)]
struct Module {
    file: PathBuf,
    defined: BTreeSet<String>,
    imports: Vec<Import>,
    named: BTreeSet<Segments>,
}

impl Module {
    fn import(&mut self, tree: &UseTree, mut path: Segments, public: bool) {
        let (last, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(&step.tree, path, public);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.import(tree, path.clone(), public);
                }
                return;
            }
            UseTree::Glob(_) => (None, "*".to_owned()),
            UseTree::Name(it) if it.ident == "self" => {
                (Some(&it.ident), path.last().unwrap().clone())
            }
            UseTree::Name(it) => (Some(&it.ident), it.ident.to_string()),
            UseTree::Rename(it) => (Some(&it.ident), it.rename.to_string()),
        };
        path.extend(last.map(ToString::to_string));
        self.imports.push(Import { name, path, public });
    }

    /// Finds the paths in tokens that have no grammar yet, such as a macro's arguments.
    fn scan(&mut self, mut cursor: Cursor) {
        let mut after_dot = false;
        while let Some((_, next)) = cursor.token_tree() {
            if let Some((first, mut rest)) = cursor.ident() {
                let mut path = vec![first.to_string()];
                while let Some((ident, next)) = skip(rest, "::").and_then(Cursor::ident) {
                    path.push(ident.to_string());
                    rest = next;
                }
                let is_field = after_dot || skip(rest, ":").is_some();
                if path.len() > 1 || !is_field {
                    self.named.insert(path);
                }
                (cursor, after_dot) = (rest, false);
                continue;
            }
            if let Some((inside, ..)) = cursor.any_group() {
                self.scan(inside);
            }
            (cursor, after_dot) = match skip(cursor, "..") {
                Some(rest) => (rest, false),
                None => (next, skip(cursor, ".").is_some()),
            };
        }
    }
}

/// What follows `punctuation`, if that comes next.
fn skip<'a>(cursor: Cursor<'a>, punctuation: &str) -> Option<Cursor<'a>> {
    punctuation.chars().try_fold(cursor, |cursor, wanted| {
        let (found, rest) = cursor.punct()?;
        (found.as_char() == wanted).then_some(rest)
    })
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        if !for_tests(name_and_attributes(item).1) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item_fn(&mut self, item: &syn::ImplItemFn) {
        if !for_tests(&item.attrs) {
            visit::visit_impl_item_fn(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let public = !matches!(item.vis, Visibility::Inherited);
        self.import(&item.tree, Vec::new(), public);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|it| it.ident.to_string());
        self.named.insert(segments.collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(TokenBuffer::new2(call.tokens.clone()).begin());
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.scan(TokenBuffer::new2(list.tokens.clone()).begin());
    }

    // The path in `pub(in ..)` says who may use the item, and uses nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn name_and_attributes(item: &Item) -> (Option<&syn::Ident>, &[Attribute]) {
    match item {
        Item::Const(it) => (Some(&it.ident), &it.attrs),
        Item::Enum(it) => (Some(&it.ident), &it.attrs),
        Item::Fn(it) => (Some(&it.sig.ident), &it.attrs),
        Item::Impl(it) => (None, &it.attrs),
        Item::Macro(it) => (it.ident.as_ref(), &it.attrs),
        Item::Mod(it) => (None, &it.attrs),
        Item::Static(it) => (Some(&it.ident), &it.attrs),
        Item::Struct(it) => (Some(&it.ident), &it.attrs),
        Item::Trait(it) => (Some(&it.ident), &it.attrs),
        Item::Type(it) => (Some(&it.ident), &it.attrs),
        Item::Union(it) => (Some(&it.ident), &it.attrs),
        Item::Use(it) => (None, &it.attrs),
        _ => (None, &[]),
    }
}

fn for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        matches!(&attribute.meta, Meta::List(list)
            if list.path.is_ident("cfg") && list.tokens.to_string() == "test")
    })
}

/// The file that a `#[path = ".."]` among `attributes` names.
fn explicit_path(attributes: &[Attribute]) -> Option<String> {
    let attribute = attributes.iter().find(|it| it.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(syn::ExprLit {
            lit: Lit::Str(path),
            ..
        }) => Some(path.value()),
        _ => None,
    }
}

/// The modules of one library or program, by their paths from its root.
#[derive(Default)]
struct Crate {
    modules: BTreeMap<Segments, Module>,
    /// The `#[macro_export]` macros, which are named from the root, and where each is defined.
    macros: BTreeMap<String, Segments>,
}

/// Where a path leads.
#[derive(Clone)]
enum Target {
    Module(Segments),
    ItemIn(Segments),
}

impl Crate {
    fn read(root: &Path) -> Self {
        let mut this = Self::default();
        this.read_file(&[], root, root.parent().unwrap());
        this
    }

    /// Reads the module `at`, whose children's files are in `folder`.
    fn read_file(&mut self, at: &[String], file: &Path, folder: &Path) {
        let name = file.display();
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{name}: {error}"));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
        self.read_items(at, file, folder, &syntax.items);
    }

    fn read_items(&mut self, at: &[String], file: &Path, folder: &Path, items: &[Item]) {
        let mut module = Module {
            file: file.to_owned(),
            ..Module::default()
        };
        for item in items {
            let (name, attributes) = name_and_attributes(item);
            if for_tests(attributes) {
                continue;
            }
            let Item::Mod(child) = item else {
                if attributes
                    .iter()
                    .any(|it| it.path().is_ident("macro_export"))
                {
                    self.macros
                        .extend(name.map(|name| (name.to_string(), at.to_vec())));
                }
                module.defined.extend(name.map(ToString::to_string));
                module.visit_item(item);
                continue;
            };
            let name = child.ident.to_string();
            let (at, folder) = (join(at, &name), folder.join(&name));
            if let Some((_, items)) = &child.content {
                self.read_items(&at, file, &folder, items);
            } else if let Some(path) = explicit_path(attributes) {
                let file = file.with_file_name(path);
                self.read_file(&at, &file, file.parent().unwrap());
            } else if folder.with_extension("rs").exists() {
                self.read_file(&at, &folder.with_extension("rs"), &folder);
            } else {
                self.read_file(&at, &folder.join("mod.rs"), &folder);
            }
        }
        self.modules.insert(at.to_vec(), module);
    }

    /// Where `path` leads from the module `from`, unless it leaves the crate or names a local.
    ///
    /// `open` holds the look-ups under way, so that imports that lead to themselves end.
    fn resolve(
        &self,
        from: &[String],
        path: &[String],
        open: &mut Vec<Segments>,
    ) -> Option<Target> {
        let mut at = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => at.clear(),
                "self" => {}
                "super" => drop(at.pop()),
                _ => match self.look_up(&at, name, index + 1 == path.len(), open) {
                    Some(Target::Module(module)) => at = module,
                    Some(item) => return Some(item),
                    // A macro made the item, or the module imports it from another crate.
                    None if index > 0 && !self.imports(&at, name) => {
                        return Some(Target::ItemIn(at));
                    }
                    None => return None,
                },
            }
        }
        Some(Target::Module(at))
    }

    fn imports(&self, at: &[String], name: &str) -> bool {
        self.modules[at].imports.iter().any(|it| it.name == name)
    }

    /// What `name` means in the module `at`. A function and a module may share a name: the last
    /// segment of a path is then the function, and any other the module.
    fn look_up(
        &self,
        at: &[String],
        name: &str,
        last: bool,
        open: &mut Vec<Segments>,
    ) -> Option<Target> {
        let (module, full) = (&self.modules[at], join(at, name));
        let mut meanings = Vec::new();
        if self.modules.contains_key(&full) {
            meanings.push(Target::Module(full.clone()));
        }
        if module.defined.contains(name) {
            meanings.push(Target::ItemIn(at.to_vec()));
        }
        if at.is_empty() {
            meanings.extend(self.macros.get(name).cloned().map(Target::ItemIn));
        }
        if !open.contains(&full) {
            open.push(full);
            for import in module.imports.iter().filter(|it| it.name == name) {
                meanings.extend(self.resolve(at, &import.path, open));
            }
            for glob in module.imports.iter().filter(|it| it.name == "*") {
                if meanings.is_empty()
                    && let Some(Target::Module(source)) =
                        self.resolve(at, &join(&glob.path, "self"), open)
                {
                    meanings.extend(self.look_up(&source, name, last, open));
                }
            }
            open.pop();
        }
        meanings
            .into_iter()
            .min_by_key(|it| matches!(it, Target::Module(_)) == last)
    }

    fn graph(&self) -> Graph {
        let mut graph = Graph::new();
        for (at, module) in &self.modules {
            let imports = module
                .imports
                .iter()
                .map(|it| (&it.path, it.public, it.name == "*"));
            let named = module.named.iter().map(|path| (path, false, false));
            for (path, public, glob) in imports.chain(named) {
                let definer = match self.resolve(at, path, &mut Vec::new()) {
                    Some(Target::ItemIn(definer)) => definer,
                    Some(Target::Module(definer)) if glob => definer,
                    // Importing a module uses nothing yet: the paths through it count.
                    _ => continue,
                };
                let file = &self.modules[&definer].file;
                let re_export = public && definer.starts_with(at);
                if !re_export && *file != module.file {
                    let edges = graph.entry(module.file.clone()).or_default();
                    edges
                        .entry(file.clone())
                        .or_default()
                        .insert(path.join("::"));
                }
            }
        }
        graph
    }
}

fn join(path: &[String], name: &str) -> Segments {
    [path, &[name.to_owned()]].concat()
}

/// The shortest ring through each edge that is in one, each starting at its first file by name.
fn rings(graph: &Graph) -> BTreeSet<Vec<&PathBuf>> {
    let mut rings = BTreeSet::new();
    for (from, edges) in graph {
        for to in edges.keys() {
            let mut seen = BTreeSet::from([to]);
            let mut routes = VecDeque::from([vec![to]]);
            while let Some(mut route) = routes.pop_front() {
                let end = *route.last().unwrap();
                if end == from {
                    let first = (0..route.len()).min_by_key(|&index| route[index]).unwrap();
                    route.rotate_left(first);
                    rings.insert(route);
                    break;
                }
                for next in graph.get(end).into_iter().flat_map(BTreeMap::keys) {
                    if seen.insert(next) {
                        routes.push_back([&route[..], &[next]].concat());
                    }
                }
            }
        }
    }
    rings
}

/// Describes each ring in the crate whose root file is `root`, one line for each step.
fn describe_rings(workspace: &Path, root: &Path) -> Vec<String> {
    let graph = Crate::read(root).graph();
    let short = |file: &Path| file.strip_prefix(workspace).unwrap().display().to_string();
    let step = |(&from, &to): (&&PathBuf, &&PathBuf)| {
        let paths: Vec<_> = graph[from][to].iter().map(String::as_str).collect();
        format!("  {} -> {}: {}\n", short(from), short(to), paths.join(", "))
    };
    let describe = |ring: &Vec<_>| {
        ring.iter()
            .zip(ring.iter().cycle().skip(1))
            .map(step)
            .collect()
    };
    rings(&graph).iter().map(describe).collect()
}

/// The root files of the libraries and programs in the `src/` of every member of `workspace`.
fn crate_roots(workspace: &Path) -> Vec<PathBuf> {
    let manifest = fs::read_to_string(workspace.join("Cargo.toml")).unwrap();
    let manifest: toml::Table = manifest.parse().unwrap();
    let mut all = Vec::new();
    for member in manifest["workspace"]["members"].as_array().unwrap() {
        let member = member.as_str().unwrap();
        let src = workspace.join(member).join("src");
        let mut roots = vec![src.join("lib.rs"), src.join("main.rs")];
        for program in fs::read_dir(src.join("bin")).into_iter().flatten() {
            let path = program.unwrap().path();
            roots.extend([path.join("main.rs"), path]);
        }
        roots.retain(|root| root.is_file() && root.extension().is_some_and(|it| it == "rs"));
        assert!(!roots.is_empty(), "{member} has no library or program");
        all.extend(roots);
    }
    all
}

#[test]
fn no_files_depend_on_each_other() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let roots = crate_roots(workspace);
    let rings: Vec<_> = roots
        .iter()
        .flat_map(|root| describe_rings(workspace, root))
        .collect();
    assert!(
        rings.is_empty(),
        "{} rings; move what each shares into a module that needs neither side:\n\n{}",
        rings.len(),
        rings.join("\n")
    );
}

/// The rings in a crate with this `lib.rs`, `a.rs` and `b.rs`.
fn planted(lib: &str, a: &str, b: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("lib.rs"), format!("mod a; mod b; {lib}")).unwrap();
    fs::write(folder.join("a.rs"), format!("pub struct A; {a}")).unwrap();
    fs::write(folder.join("b.rs"), format!("pub struct B; {b}")).unwrap();
    describe_rings(folder, &folder.join("lib.rs"))
}

#[test]
fn planted_rings_are_found() {
    assert_eq!(
        planted("pub use a::A;", "use super::b::B;", "use crate::A;"),
        ["  a.rs -> b.rs: super::b::B\n  b.rs -> a.rs: crate::A\n"]
    );
    for (lib, a, b) in [
        ("struct L(a::A);", "use crate::b::B;", "use crate::L;"),
        ("pub use a::A; struct L(A);", "use crate::L;", ""),
        ("pub use a::*; struct L(A);", "use super::*;", ""),
        (
            "pub use a::a; fn l() { a() }",
            "pub fn a() { crate::l() }",
            "",
        ),
        (
            "",
            "use crate::b::{self as c}; type T = c::B;",
            "use crate::a::A;",
        ),
        (
            "",
            "fn f() { dbg!(crate::b::B); }",
            "mod inner { use super::super::a::A; }",
        ),
        (
            "",
            "#[macro_export] macro_rules! m { () => { $crate::b::B } }",
            "crate::m!();",
        ),
    ] {
        assert_eq!(planted(lib, a, b).len(), 1, "{lib} | {a} | {b}");
    }
}

#[test]
fn declarations_re_exports_and_tests_make_no_ring() {
    for (lib, a, b) in [
        (
            "pub use a::A; struct L;",
            "use crate::L;",
            "use crate::{A, L};",
        ),
        ("pub use b::B; struct L(a::A);", "use crate::B;", ""),
        ("fn l(a: u8) -> u8 { a }", "use crate::l;", ""),
        (
            "",
            "use crate::b::B;",
            "#[cfg(test)] mod tests { use crate::a::A; }",
        ),
    ] {
        assert_eq!(planted(lib, a, b), [""; 0], "{lib} | {a} | {b}");
    }
}
