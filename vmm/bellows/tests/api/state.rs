//! The state directory. The fixtures are never regenerated.

use std::fs;
use std::path::Path;
use std::process::Command;

use bellows_process::{Denial, deny};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::host::{Host, MIB};

pub fn with_version_1() -> Host {
    let host = Host::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/fixtures/state-1");
    let mut copy = Command::new("cp");
    let copied = copy.args(["-r", fixture]).arg(host.path("state")).status();
    assert!(copied.unwrap().success());
    host
}

/// Each file's path and contents.
fn contents(folder: &Path) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|e| e.unwrap().path()) {
        match fs::read_to_string(&path) {
            Ok(text) => found.push((path.display().to_string(), text)),
            Err(_) => found.extend(contents(&path)),
        }
    }
    // A daemon must lock the directory before it can trust what it reads there.
    found.retain(|(path, _)| !path.ends_with("/lock"));
    found.sort();
    found
}

pub fn version_1_opens_whole() {
    let host = with_version_1().start(&["--dram", "1G"]);
    let shop = host.get("/v1/blocks/shop");
    let fields = ["dram_bytes", "keep_unused_bytes", "min_uncompressed_bytes"];
    assert_eq!(
        fields.map(|field| &shop[field]),
        [256 * MIB, 8 * MIB, 16 * MIB].map(|n| json!(n)).each_ref()
    );
    assert_eq!(
        (&shop["pages_per_visit"], &shop["vms"]),
        (&json!(64), &json!(["db"]))
    );
    let (db, web) = (host.get("/v1/vms/db"), host.get("/v1/vms/web"));
    assert!(
        db["state"] == "stopped" && db["spill_quota_bytes"] == MIB,
        "{db}"
    );
    assert!(
        web["state"] == "failed" && web["dram_bytes"] == 64 * MIB,
        "{web}"
    );
    assert_eq!(web["reason"], "the VMM ended while no daemon was running");
    for request in ["POST /v1/vms/web/start", "GET /v1/vms/web/definition"] {
        host.ask(request, "").assert_problem(409, None);
    }
    host.ask("POST /v1/vms/web/stop", "").expect(200);
    host.ask("DELETE /v1/vms/web", "").expect(204);
    assert_eq!(host.get("/v1/host")["sold_bytes"], 256 * MIB);
}

pub fn what_is_too_new_damaged_or_oversold_is_refused_untouched() {
    let too_new = r#"{"version": 2, "dram": "a new shape"}"#;
    for (file, text, dram, words) in [
        ("state.json", too_new, "1G", ["state.json", "version 2"]),
        (
            "vms/db.json",
            r#"{"version": 3}"#,
            "1G",
            ["db.json", "version 3"],
        ),
        ("blocks/web.json", "{\"vers", "1G", ["web.json", "EOF"]),
        ("unrelated", "", "200M", ["block \"shop\"", "for sale"]),
    ] {
        let host = with_version_1();
        host.write(&format!("state/{file}"), text);
        let before = contents(&host.path("state"));
        host.assert_refuses(&["--dram", dram], &words);
        assert_eq!(contents(&host.path("state")), before);
    }
}

pub fn blocks_outlive_a_kill_and_a_change_that_cannot_be_stored_is_refused() {
    let mut host = Host::selling("1G");
    for name in ["kept", "gone"] {
        let body = json!({"name": name, "dram": "128M"}).to_string();
        host.ask("POST /v1/blocks", &body).expect(201);
    }
    for block in ["kept", "implicit"] {
        host.ask(
            &format!("PATCH /v1/blocks/{block}"),
            r#"{"keep_unused": "5M"}"#,
        )
        .expect(200);
    }
    host.ask("DELETE /v1/blocks/gone", "").expect(204);
    let before = host.get("/v1/blocks");

    fs::create_dir(host.path("state/.draft")).unwrap();
    host.ask("PATCH /v1/blocks/kept", r#"{"dram": "256M"}"#)
        .assert_problem(500, None);
    host.ask("POST /v1/blocks", r#"{"name": "new", "dram": "1M"}"#)
        .assert_problem(500, None);
    assert_eq!(host.get("/v1/blocks"), before);

    host.signal(Signal::SIGKILL);
    assert_eq!(host.start(&["--dram", "1G"]).get("/v1/blocks"), before);
}

pub fn vms_that_have_ended_take_nothing_and_keep_their_terms() {
    let host = with_version_1().start(&["--dram", "256M"]);
    let books = host.get("/v1/host");
    assert_eq!(
        [&books["sold_bytes"], &books["reserved_bytes"]],
        [256 * MIB, 0]
    );
    assert_eq!(host.get("/v1/blocks/web")["dram_bytes"], 64 * MIB);
    host.ask("PATCH /v1/blocks/web", r#"{"dram": "1G"}"#)
        .expect(200);
    assert_eq!(host.get("/v1/host"), books);
    assert_eq!(host.get("/v1/vms/web")["dram_bytes"], 1024 * MIB);
}

/// Only folders get a full `fsync`, so each that is denied shows in the log.
pub fn each_change_syncs_its_folder() {
    let start = || {
        let (call, argument, mask, value) = (libc::SYS_fsync, 0, 0, 0);
        deny(&[Denial {
            call,
            argument,
            mask,
            value,
        }])
        .unwrap();
        Host::selling("1G")
    };
    let host = std::thread::spawn(start).join().unwrap();
    host.ask("POST /v1/blocks", r#"{"name": "a", "dram": "1M"}"#)
        .expect(201);
    host.ask("DELETE /v1/blocks/a", "").expect(204);
    assert_eq!(
        host.log().matches("state/blocks").count(),
        2,
        "{}",
        host.log()
    );
}
