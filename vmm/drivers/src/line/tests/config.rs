//! `-readconfig`.

use std::fs;

use super::*;

const INCUS: &str = r#"# A comment
[memory]
size = "1024M"
slots = "8"
maxmem = "8192M"

[object "mem0"]
  qom-type = "memory-backend-memfd"
  size = "512M"
  share = "on"
  host-nodes.0 = "1"
  policy = "bind"

[numa]
type = "node"
memdev = "mem0"
"#;

/// A line in which each `@` reads the next of these files.
fn reading(text: &str, files: &[&str]) -> (Plan, Findings) {
    let (folder, mut text) = (tempfile::tempdir().unwrap(), text.to_owned());
    for (index, contents) in files.iter().enumerate() {
        let path = folder.path().join(format!("{index}.conf"));
        fs::write(&path, contents).unwrap();
        text = text.replacen('@', &format!("-readconfig {}", path.display()), 1);
    }
    line(&text).review(false)
}

#[test]
fn backends_are_rewritten_in_copies_of_their_files() {
    let second = "[numa]\ntype = \"node\"\nmemdev = \"mem1\"\n[object]\nid = \"mem1\"\n\
                  qom-type = \"memory-backend-memfd\"\nsize = \"512M\"";
    let (plan, findings) = reading("@ -nodefaults @", &[INCUS, second]);
    assert_eq!(findings.objections, []);
    assert_eq!((plan.memory_bytes, plan.ram_bytes), (1024 * MIB, 512 * MIB));
    let start = "-readconfig /proc/self/fd/10 -nodefaults -readconfig /proc/self/fd/11 -device";
    assert!(spell(&plan.words, " ").starts_with(start));
    let (head, _) = INCUS.split_once("[object").unwrap();
    let ram = r#"[object]
qom-type = "memory-backend-file"
id = "mem0"
size = "536870912"
share = "off"
host-nodes.0 = "1"
policy = "bind"
align = "2097152"
mem-path = "/proc/self/fd/7"

[numa]
type = "node"
memdev = "mem0"
"#;
    assert_eq!(spell(&plan.configs[0], ""), format!("{head}{ram}"));
    assert!(spell(&plan.configs[1], "").ends_with("size = \"536870912\"\nshare = \"off\"\n"));
}

#[test]
fn a_file_counts_where_it_stands_on_the_line() {
    let memory = "[memory]\r\nsize = \"512\"\r\n";
    assert_eq!(reading("-m 1G @", &[memory]).0.memory_bytes, 512 * MIB);
    assert_eq!(reading("@ -m 1G", &[memory]).0.memory_bytes, 1024 * MIB);
    let spare = "[object \"d\"]\nqom-type = \"memory-backend-ram\"\nsize = \"1G\"\n";
    let (plan, _) = reading("-S @", &[spare]);
    assert!(spell(&plan.words, " ").starts_with("-S -object memory-backend-file,id=pc.ram,"));
    // QEMU keeps its default monitor beside one that is in a file.
    let (plan, _) = reading("-nographic @", &["[mon]\nchardev = \"c\"\n"]);
    assert!(spell(&plan.words, " ").contains("-serial mon:stdio"));
    let (plan, _) = reading("@", &["[drive \"d\"]\ncache = \"none\"\n"]);
    assert!(plan.direct_io.unwrap().starts_with("[drive \"d\"] at "));
}

#[test]
fn a_file_hides_nothing_and_its_faults_have_a_line_number() {
    let long = format!("# {}\n", "x".repeat(1024));
    for (contents, expected) in [
        (
            "\n[device]\ndriver = \"vfio-pci\"",
            ":2 writes guest memory",
        ),
        (
            "[netdev \"n\"]\ntype = \"vhost-user\"",
            ":1 has a vhost-user",
        ),
        ("[overcommit]\nmem-lock = \"on\"", ":1 keeps all"),
        (
            "[global]\nproperty = \"blob\"\nvalue = \"on\"",
            ":1 keeps all",
        ),
        ("[machine]\ntype = \"none\"", ":1 is a machine"),
        ("size = \"1G\"", ":1 comes before any [group]"),
        ("[memory]\nsize=\"1G\"", ":2 is not a heading"),
        (
            "[memory]\nsize = 1G",
            ":2 has a value that QEMU would read as empty",
        ),
        ("[memory]\r\n\r\n\r\n", ":2 is blank but not empty"),
        ("[memory]\n  # More\n", ":2 is an indented comment"),
        ("\u{feff}[memory]\n", ":1 starts with a byte order mark"),
        ("[memory]\rsize = \"1G\"\r", ":1 has carriage returns"),
        ("[\0m\0", " is not plain text"),
        (&long, ":1 is too long"),
        (&"\n".repeat((1 << 20) + 1), " is longer than 1 MiB"),
    ] {
        let (_, findings) = reading("@", &[contents]);
        let [objection] = &findings.objections[..] else {
            panic!("{expected}: {findings:?}");
        };
        let error = objection.to_string();
        assert!(error.contains(&format!("0.conf{expected}")), "{error}");
    }
}
