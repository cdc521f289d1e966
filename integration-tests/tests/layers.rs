//! The crates depend one way, as `ARCHITECTURE.md` has them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use toml::Table;

/// The folders under `vmm/`, from the top down.
const ROWS: [&[&str]; 8] = [
    &["bellows"],
    &["daemon"],
    &["runtime"],
    &["drivers"],
    &["pager", "microvm"],
    &["virtio"],
    &["api"],
    &["process"],
];
/// The crates outside `vmm/` that any row may use. They use none of ours.
const COMMON: [&str; 3] = ["compressor", "policy", "guest-tools/agent"];

fn manifest(folder: &str) -> Table {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let text = fs::read_to_string(root.join(folder).join("Cargo.toml"));
    text.unwrap().parse().unwrap()
}

/// The folder of each of our crates, and the folders of those that it links.
fn links() -> BTreeMap<String, Vec<String>> {
    let workspace = &manifest(".")["workspace"];
    let folder_of = |name: &String| {
        let path = workspace["dependencies"].get(name)?.get("path")?;
        path.as_str().map(str::to_owned)
    };
    let members = workspace["members"].as_array().unwrap().iter();
    let entry = |folder: &str| {
        let manifest = manifest(folder);
        let linked = manifest.get("dependencies").and_then(|it| it.as_table());
        let names = linked.into_iter().flat_map(Table::keys);
        (folder.to_owned(), names.filter_map(folder_of).collect())
    };
    members.map(|it| entry(it.as_str().unwrap())).collect()
}

fn row(folder: &str) -> Option<usize> {
    let name = folder.strip_prefix("vmm/")?;
    let row = ROWS.iter().position(|row| row.contains(&name));
    Some(row.unwrap_or_else(|| panic!("{folder} has no row")))
}

#[test]
fn each_crate_uses_only_the_rows_below_it() {
    let links = links();
    assert!(links["vmm/daemon"].contains(&"vmm/runtime".to_owned()));
    for (folder, linked) in &links {
        let Some(own) = row(folder) else { continue };
        for other in linked {
            // So only the command line can link the image builder.
            let is_allowed =
                row(other).map_or(own == 0 || COMMON.contains(&&**other), |it| it > own);
            assert!(is_allowed, "{folder} links {other}");
        }
    }
    for folder in COMMON {
        assert_eq!(links[folder], [""; 0], "{folder}");
    }
}
