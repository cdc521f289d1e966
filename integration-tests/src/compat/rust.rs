//! The surface of library crates, read from rustdoc's JSON.
//!
//! cargo-semver-checks and public-api read one crate at a time, so both take an item that another
//! crate now defines for lost. Each also reads only some versions of the format, where this needs
//! no more than that one rustdoc described both sides.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::surface::Surface;

/// The compiler implements these, and stable Rust cannot name them.
const UNSTABLE_TRAITS: [&str; 4] = [
    "Freeze",
    "StructuralPartialEq",
    "TrivialClone",
    "UnsafeUnpin",
];

/// The library crates of one workspace.
pub struct Libraries(BTreeMap<String, Value>);

/// An item, in the crate that defines it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Item<'a> {
    library: &'a str,
    id: &'a Value,
}

fn list(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// The name and the content of a variant, as serde writes an enum.
fn variant(value: &Value) -> (&str, &Value) {
    let tagged = value.as_object().and_then(|object| object.iter().next());
    tagged.map_or((text(value), &Value::Null), |(tag, content)| (tag, content))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Libraries {
    /// Reads a folder of `CRATE.json`.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut libraries = BTreeMap::new();
        for entry in fs::read_dir(folder).with_context(|| format!("cannot read {folder:?}"))? {
            let name = entry?.file_name();
            if let Some(library) = name.to_string_lossy().strip_suffix(".json") {
                let json = serde_json::from_slice(&fs::read(folder.join(&name))?)?;
                libraries.insert(library.to_owned(), json);
            }
        }
        Ok(Self(libraries))
    }

    /// Every public item, field, variant and impl. A type goes by the path that it has in
    /// `released`, wherever and under whatever name it is defined.
    pub fn surface(&self, released: &Self) -> Surface {
        let (exports, released) = (self.exports(), released.exports());
        let kept = (exports.iter()).filter(|(path, _)| released.contains_key(*path));
        let names = (kept.rev()).filter_map(|(path, item)| Some(((*item)?, path.as_str())));
        let mut walk = Walk {
            libraries: self,
            names: names.collect(),
            surface: Surface::default(),
        };
        for (path, item) in &exports {
            match item {
                Some(item) => walk.item(path, *item, ""),
                None => walk.surface.offer(path, "another project's item"),
            }
        }
        walk.surface
    }

    fn get(&self, item: Item) -> &Value {
        &self.0[item.library]["index"][item.id.to_string()]
    }

    fn summary(&self, item: Item) -> &Value {
        &self.0[item.library]["paths"][item.id.to_string()]
    }

    /// Where an item that a crate mentions is defined, if that is in this workspace.
    fn definition<'a>(&'a self, mention: Item<'a>) -> Option<Item<'a>> {
        if self.get(mention)["crate_id"] == 0 {
            return Some(mention);
        }
        let wanted = self.summary(mention);
        let (library, json) = self.0.get_key_value(wanted["path"][0].as_str()?)?;
        let (id, _) = (json["paths"].as_object()?.iter())
            .find(|(_, has)| has["path"] == wanted["path"] && has["kind"] == wanted["kind"])?;
        let id = json["index"][id].get("id")?;
        Some(Item { library, id })
    }

    /// Each public path, with its item unless another project defines that.
    fn exports(&self) -> BTreeMap<String, Option<Item<'_>>> {
        let mut exports = BTreeMap::new();
        for (library, json) in &self.0 {
            let id = &json["root"];
            self.export(library, Item { library, id }, &mut exports);
        }
        exports
    }

    fn export<'a>(
        &'a self,
        path: &str,
        module: Item<'a>,
        exports: &mut BTreeMap<String, Option<Item<'a>>>,
    ) {
        for id in list(&self.get(module)["inner"]["module"]["items"]) {
            let member = Item { id, ..module };
            let (name, item) = match variant(&self.get(member)["inner"]) {
                ("use", import) => {
                    let id = &import["id"];
                    let item = self.definition(Item { id, ..module });
                    if let Some(source) = item.filter(|_| import["is_glob"] == true) {
                        self.export(path, source, exports);
                        continue;
                    }
                    (&import["name"], item)
                }
                _ => (&self.get(member)["name"], Some(member)),
            };
            let path = format!("{path}::{}", text(name));
            if let Some(item) = item {
                self.export(&path, item, exports);
            }
            exports.insert(path, item);
        }
    }
}

struct Walk<'a> {
    libraries: &'a Libraries,
    names: HashMap<Item<'a>, &'a str>,
    surface: Surface,
}

impl<'a> Walk<'a> {
    /// `owner` is what `Self` means there.
    fn item(&mut self, path: &str, item: Item<'a>, owner: &str) {
        let json = self.libraries.get(item);
        let (kind, inner) = variant(&json["inner"]);
        let shape = match kind {
            "struct_field" => self.show(item, inner, owner),
            _ => ["generics", "sig", "type", "bounds"]
                .map(|part| self.show(item, &inner[part], owner))
                .concat(),
        };
        let is_unsafe = inner["header"]["is_unsafe"] == true || inner["is_unsafe"] == true;
        let safety = if is_unsafe { "unsafe " } else { "" };
        self.surface.offer(path, format!("{safety}{kind} {shape}"));
        if inner["header"]["is_const"] == true {
            self.surface.offer(format!("{path} as const"), "");
        }

        let owner = if owner.is_empty() { path } else { owner };
        let (layout, fields) = variant(&inner["kind"]);
        let (members, is_partial) = match (kind, layout) {
            ("enum", _) => (&inner["variants"], inner["has_stripped_variants"] == true),
            ("trait", _) => (&inner["items"], false),
            ("struct" | "variant", "tuple") => (fields, list(fields).any(Value::is_null)),
            ("struct" | "variant", _) => (&fields["fields"], fields["has_stripped_fields"] == true),
            _ => return,
        };
        // Users' literals, patterns and impls name every member of such an item.
        let whole = format!("{path} in full");
        if !is_partial && !json["attrs"].to_string().contains("non_exhaustive") {
            self.surface.offer(&whole, layout);
        }
        for id in list(members).filter(|id| !id.is_null()) {
            let member = Item { id, ..item };
            let json = self.libraries.get(member);
            let name = text(&json["name"]);
            if json["inner"]["function"]["has_body"] != true {
                self.surface.demand(&whole, name);
            }
            self.item(&format!("{path}::{name}"), member, owner);
        }
        for id in list(&inner["impls"]).chain(list(&inner["implementations"])) {
            self.implementation(path, Item { id, ..item });
        }
    }

    fn implementation(&mut self, path: &str, block: Item<'a>) {
        let inner = &self.libraries.get(block)["inner"]["impl"];
        let of = &inner["trait"];
        let is_unstable = UNSTABLE_TRAITS.contains(&text(&of["path"]));
        if is_unstable || inner["is_negative"] == true || !inner["blanket_impl"].is_null() {
            return;
        }
        let owner = self.show(block, &inner["for"], "");
        let mut path = path.to_owned();
        if !of.is_null() {
            path = format!("impl {} for {owner}", self.show(block, of, &owner));
            let bounds = self.show(block, &inner["generics"], &owner);
            self.surface.offer(&path, bounds);
        }
        for id in list(&inner["items"]) {
            let member = Item { id, ..block };
            let json = self.libraries.get(member);
            // A trait fixes all but the types of its impls.
            if of.is_null() || variant(&json["inner"]).0 == "assoc_type" {
                self.item(&format!("{path}::{}", text(&json["name"])), member, &owner);
            }
        }
    }

    /// A type or a signature as text, with no ids, parameter names or private paths.
    fn show(&self, within: Item<'a>, value: &'a Value, owner: &str) -> String {
        let show = |value| self.show(within, value, owner);
        let join = |parts: Vec<String>| match &parts[..] {
            [] => String::new(),
            _ => format!("({})", parts.join(", ")),
        };
        match (value, variant(value)) {
            (Value::Null | Value::Bool(false), _) => String::new(),
            (Value::String(word), _) => word.clone(),
            (Value::Array(pair), _) if pair.len() == 2 && pair[0].is_string() => {
                let receiver = if pair[0] == "self" { "self: " } else { "" };
                format!("{receiver}{}", show(&pair[1]))
            }
            (Value::Array(values), _) => join(values.iter().map(show).collect()),
            (_, ("generic", name)) if name == "Self" => owner.to_owned(),
            (_, ("resolved_path" | "primitive" | "generic" | "angle_bracketed", inner)) => {
                show(inner)
            }
            (_, ("tuple", members)) => format!("tuple{}", show(members)),
            (Value::Object(object), _) if object.contains_key("id") => {
                let id = &value["id"];
                self.name(Item { id, ..within }) + &show(&value["args"])
            }
            (Value::Object(object), _) => {
                let parts = object.iter().map(|(key, value)| (key, show(value)));
                let parts = parts.filter(|(_, shown)| !shown.is_empty());
                join(parts.map(|(key, shown)| format!("{key} {shown}")).collect())
            }
            _ => value.to_string(),
        }
    }

    fn name(&self, mention: Item<'a>) -> String {
        let path: Vec<_> = (list(&self.libraries.summary(mention)["path"]).map(text)).collect();
        let is_ours = (path.first()).is_some_and(|&first| self.libraries.0.contains_key(first));
        let definition = self.libraries.definition(mention);
        match definition.and_then(|item| self.names.get(&item)) {
            Some(&released) => released.to_owned(),
            // Users cannot name it, so it may move.
            None if is_ours => path[path.len() - 1].to_owned(),
            None => path.join("::"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::programs::output;

    const SOURCE: &str = "
        #[derive(Clone)] pub struct Page { pub index: u32 }
        pub struct Store { pub pages: u64, secret: u8 }
        impl Store { pub const fn get(&self, at: u32) -> Option<Page> { None } }
        pub enum Rung { Within, Spilling(u8) }
        #[non_exhaustive] pub enum Error { Full }
        pub trait Codec { fn encode(&self); }
        pub mod limits { pub const MOST: u16 = 1; }";

    /// A workspace of `base`, and `top`, which may use it.
    fn workspace(base: &str, top: &str) -> Libraries {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("base.rs"), base).unwrap();
        fs::write(dir.path().join("top.rs"), top).unwrap();
        let json = "-Zunstable-options --output-format=json -o .";
        for (program, words) in [
            ("rustc", "base.rs --emit=metadata".to_owned()),
            ("rustdoc", format!("base.rs {json}")),
            ("rustdoc", format!("top.rs {json} --extern=base -L.")),
        ] {
            let mut command = Command::new(program);
            command.current_dir(&dir).env("RUSTC_BOOTSTRAP", "1");
            command.args(["--edition=2024", "--crate-type=lib"]);
            output(command.args(words.split(' '))).unwrap();
        }
        Libraries::read(dir.path()).unwrap()
    }

    fn breaks(base: &str, top: &str) -> Vec<String> {
        let released = workspace("", SOURCE);
        let next = workspace(base, top).surface(&released);
        released.surface(&released).breaks(&next)
    }

    fn edited(edits: &[(&str, &str)]) -> String {
        edits.iter().fold(SOURCE.to_owned(), |source, (from, to)| {
            assert!(source.contains(from), "{from}");
            source.replace(from, to)
        })
    }

    #[test]
    fn what_would_break_a_dependent_crate_is_found_also_behind_a_re_export() {
        let cases = [
            (("#[derive(Clone)]", ""), "Clone for top::Page"),
            (("index: u32", "index: u32, pub age: u8"), "in full: age"),
            (("pub pages", "pages"), "gone: top::Store::pages"),
            (("secret: u8", "secret: *mut u8"), "Send for top::Store"),
            (("at: u32", "at: u64"), "changed: top::Store::get"),
            (("const fn", "fn"), "gone: top::Store::get as const"),
            (("Within", "Ballooning"), "gone: top::Rung::Within"),
            (("(u8)", "(u8), Over"), "top::Rung in full: Over"),
            (("(u8)", "(i8)"), "changed: top::Rung::Spilling::0"),
            (("fn encode", "fn decode(); fn encode"), "in full: decode"),
            (("MOST", "MAX"), "gone: top::limits::MOST"),
        ];
        let source = edited(&cases.map(|(edit, _)| edit));
        let found = breaks(&source, "pub use base::*;").join("\n");
        for (_, words) in cases {
            assert!(found.contains(words), "{words} is not in {found}");
        }
    }

    #[test]
    fn items_may_be_added_to_renamed_and_moved() {
        let source = edited(&[
            ("Page", "Frame"),
            ("at:", "index:"),
            ("secret", "pub more: u8, hidden"),
            ("Full", "Full, Damaged"),
            ("fn encode", "fn name() {} fn encode"),
        ]);
        let base = format!("mod private {{ {source} }} pub use private::*;");
        let top = "pub use base::{Codec, Error, Frame as Page, Rung, Store, limits};";
        assert_eq!(breaks(&base, top), [""; 0]);
    }
}
