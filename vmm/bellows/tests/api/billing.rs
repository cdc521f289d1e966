//! Labels and usage, without a guest. The fixture is never regenerated.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::host::{BELLOWS, Host, wait_for};
use crate::state::with_version_1;

const DAY: &str = include_str!("fixtures/usage-1/2026-11-30.json");
const DAY_FILE: &str = "state/usage/2026-11-30.json";
const AWKWARD: &str = "=cmd|\"x\\\" 1\n2";

fn with_a_day(text: &str) -> Host {
    let host = Host::new();
    fs::create_dir_all(host.path("state/usage")).unwrap();
    host.write(DAY_FILE, text);
    host
}

/// What a command prints, or its error.
fn bellows(host: &Host, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(BELLOWS);
    command
        .args(arguments)
        .env("BELLOWS_SOCKET", host.path("api"));
    let output = command.output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

pub fn labels_are_set_removed_kept_and_stay_text() {
    let mut host = with_version_1().start(&["--dram", "1G"]);
    let run = |arguments: &[&str]| bellows(&host, arguments).unwrap();
    run(&[
        "block",
        "create",
        "b",
        "--dram=1M",
        "--label=a=1",
        "--label=b=2",
    ]);
    run(&["set", "b", "--label=c=3", "--remove-label=a"]);
    let note = format!("note={AWKWARD}");
    // `db` is in the block `shop`, and `web` has a block of its own.
    run(&["set", "db", "--label", &note]);
    run(&["set", "web", "--label=team=x", "--dram=80M"]);
    let refusal = bellows(&host, &["set", "db", "--label=note=y", "--dram=9G"]);
    assert!(refusal.unwrap_err().contains("for sale"));
    let shown = run(&["show", "db"]);
    assert!(shown.contains(r#"  note="=cmd|\"x\\\" 1\n2""#), "{shown}");

    host.signal(Signal::SIGKILL);
    let host = host.start(&["--dram", "1G"]);
    for (path, labels) in [
        ("blocks/b", json!({"b": "2", "c": "3"})),
        ("blocks/shop", json!({})),
        ("vms/db", json!({"note": AWKWARD})),
        ("vms/web", json!({"team": "x"})),
    ] {
        assert_eq!(host.get(&format!("/v1/{path}"))["labels"], labels);
    }
    assert_eq!(host.get("/v1/vms/db")["state"], "stopped");
    assert_eq!(host.get("/v1/vms/web")["dram_bytes"], 80 << 20);
    let metrics = host.ask("GET /metrics", "").body;
    for line in [
        r#"bellows_vm_labels{vm="db",key="note",value="=cmd|\"x\\\" 1\n2"} 1"#,
        r#"bellows_block_labels{block="b",key="c",value="3"} 1"#,
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line}");
    }
}

pub fn labels_past_a_limit_are_refused_everywhere() {
    let host = with_version_1().start(&["--dram", "1G"]);
    let many: Value = (0..33).map(|n| (n.to_string(), "x")).collect();
    let long = json!({"a": "x".repeat(256)});
    for labels in [
        many,
        long,
        json!({"a b": "x"}),
        json!({"a": 1}),
        json!(["a=b"]),
    ] {
        for (line, mut body) in [
            ("POST /v1/blocks", json!({"name": "a", "dram": "1M"})),
            ("POST /v1/vms", json!({"name": "a", "memory": "1G"})),
            ("PATCH /v1/blocks/shop", json!({"dram": "300M"})),
            ("PATCH /v1/vms/db", json!({})),
        ] {
            body["labels"] = labels.clone();
            (host.ask(line, &body.to_string())).assert_problem(422, Some("labels"));
        }
    }
    assert_eq!(host.get("/v1/host")["sold_bytes"], 256 << 20);
}

pub fn a_stored_day_gives_the_same_figures_in_each_form() {
    let host = with_a_day(DAY).start(&["--dram", "1G"]);
    let csv = "\
\"kind\",\"name\",\"block\",\"created\",\"from\",\"to\",\"hours\",\"unmeasured_hours\",\"memory_gib_hours\",\
\"dram_bought_gib_hours\",\"dram_used_gib_hours\",\"label:note\",\"label:team\"\r
\"block\",\"pool\",\"pool\",\"\",\"2026-11-30T22:00:00.000Z\",\"2026-12-01T00:00:00.000Z\",\
2.000000,0.000000,0.000000,4.000000,0.000000,\"\",\"\"\r
\"vm\",\"web\",\"web\",\"2026-11-30T22:00:00.000Z\",\"2026-11-30T22:00:00.000Z\",\"2026-12-01T00:00:00.000Z\",\
2.000000,1.000000,12.000000,2.000000,0.500000,\"a \"\"b\"\",\nc\",\"'=1+1\"\r\n";
    assert_eq!(bellows(&host, &["usage", "2026-11", "--csv"]).unwrap(), csv);
    let table = r#"GiB-hours from 2026-11-30T00:00:00Z to 2026-12-01T00:00:00Z
NAME   KIND   HOURS  MEMORY  DRAM-BOUGHT  DRAM-USED  LABELS
pool   block  2.000   0.000        4.000      0.000
web    vm     2.000  12.000        2.000      0.500  note="a \"b\",\nc" team="=1+1"
total                12.000        6.000      0.500
This host has no records from before 2026-11-30T22:00:00Z.
DRAM-USED leaves out up to 3600 s of a row, in which no daemon watched.
"#;
    assert_eq!(bellows(&host, &["usage", "2026-11-30"]).unwrap(), table);
    let usage = host.get("/v1/usage?from=2026-12-01T04:00:00%2B05:30&to=2026-11");
    let web = &usage["rows"][1];
    assert_eq!(usage["from"], "2026-11-30T22:30:00Z");
    assert!(
        web["memory_gib_hours"] == 10.0 && web["labels"]["team"] == "=1+1",
        "{usage}"
    );

    for (query, field) in [
        ("from=01/02/2026", Some("from")),
        ("to=soon", Some("to")),
        ("from=2026-12&to=2026-11", Some("from")),
        ("form=2026-11", None),
        ("format=xls", None),
    ] {
        (host.ask(&format!("GET /v1/usage?{query}"), "")).assert_problem(422, field);
    }
}

pub fn a_day_that_is_too_new_or_damaged_is_refused_untouched() {
    for (text, cause) in [(r#"{"version": 2}"#, "version 2"), (&DAY[..99], "EOF")] {
        let host = with_a_day(text);
        host.assert_refuses(&["--dram", "1G"], &["2026-11-30.json", cause]);
        assert_eq!(fs::read_to_string(host.path(DAY_FILE)).unwrap(), text);
    }
}

pub fn an_older_directory_is_metered_from_its_first_daemon_on() {
    let mut host = with_version_1().start(&["--dram", "1G"]);
    let first = wait_for("a reading", || {
        Some(host.get("/v1/usage?from=2020-01")).filter(|usage| usage["rows"] != json!([]))
    });
    wait_for("a save", || {
        let mut files = fs::read_dir(host.path("state/usage")).ok()?.flatten();
        files.find(|file| file.file_name() != ".draft")
    });
    host.signal(Signal::SIGKILL);
    let usage = host.start(&["--dram", "1G"]).get("/v1/usage?from=2020-01");
    assert_eq!(usage["recorded_since"], first["recorded_since"]);
    // Both VMs have ended, so only the block that was bought by itself has a row.
    let [row] = &usage["rows"].as_array().unwrap()[..] else {
        panic!("{usage}");
    };
    assert_eq!(row["name"], "shop");
    let figure = |field: &str| row[field].as_f64().unwrap();
    assert!((figure("dram_bought_gib_hours") / figure("hours") - 0.25).abs() < 1e-9);
    assert!(figure("memory_gib_hours") == 0.0 && figure("unmeasured_hours") > 0.0);
}
