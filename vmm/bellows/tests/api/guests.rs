//! The routes that need a VM: the default image, under QEMU.

use std::fs::File;
use std::process::Command;

use bellows_images::READY_MARKER;
use tungstenite::Message;

use crate::host::{BELLOWS, Host, MIB, request, wait_for};

const VM: &str = r#"{"name": "a", "memory": "256M", "dram": "200M", "vmm": "qemu"}"#;

/// What this host denies or lacks, if anything. Any other failure is for the tests to find.
pub fn obstacle() -> Option<String> {
    let doctor = Command::new(BELLOWS).arg("doctor").output().unwrap();
    String::from_utf8_lossy(&doctor.stdout)
        .lines()
        .find(|line| {
            line.starts_with("FAIL")
                && (line.contains("is denied") || line.contains("CAP_SYS_PTRACE"))
        })
        .map(str::to_owned)
        .or_else(|| {
            bellows_images::default_image()
                .err()
                .map(|error| format!("{error:#}"))
        })
}

pub fn the_console_goes_both_ways_and_closes() {
    let host = Host::selling("1G");
    let created = host.ask("POST /v1/vms", VM).expect(201);
    assert_eq!(created.header("location"), Some("/v1/vms/a"));
    host.ask("GET /v1/vms/a/console", "")
        .assert_problem(400, None);
    let log = wait_for("the guest", || {
        Some(host.ask("GET /v1/vms/a/log", "")).filter(|log| log.body.contains(READY_MARKER))
    });
    assert_eq!(log.header("content-type"), Some("application/octet-stream"));

    let (mut console, _) =
        tungstenite::client("ws://localhost/v1/vms/a/console", host.send("")).unwrap();
    let scrollback = console.read().unwrap();
    assert!(scrollback.is_binary());
    assert!(String::from_utf8_lossy(&scrollback.into_data()).contains(READY_MARKER));
    console
        .send(Message::binary("echo answer-$((6 * 7))\n"))
        .unwrap();
    let mut output = Vec::new();
    while !String::from_utf8_lossy(&output).contains("answer-42") {
        output.extend(console.read().unwrap().into_data());
    }
    host.ask("DELETE /v1/vms/a", "").expect(204);
    while !console.read().unwrap().is_close() {}
}

pub fn a_client_that_hangs_up_leaves_the_books_right() {
    let host = Host::selling("1G");
    let client = host.send(&request("POST /v1/vms", "", VM));
    wait_for("admission", || {
        (host.get("/v1/host")["vms"] == 1).then_some(())
    });
    drop(client);
    assert_eq!(host.logged("method", "POST")["status"], 201);
    assert_eq!(host.get("/v1/vms/a")["state"], "running");
    assert_eq!(host.get("/v1/host")["sold_bytes"], 200 * MIB);
    host.ask("DELETE /v1/vms/a", "").expect(204);
    assert_eq!(host.get("/v1/host")["available_bytes"], 1024 * MIB);
}

pub fn promtool_accepts_the_metrics() {
    let host = Host::selling("1G");
    host.ask("POST /v1/vms", VM).expect(201);
    let labels = r#"{"labels": {"k8s.io/app": "\"} 1\n\\\té"}}"#;
    for path in ["/v1/vms/a", "/v1/blocks/a"] {
        host.ask(&format!("PATCH {path}"), labels).expect(200);
    }
    let metrics = host.ask("GET /metrics", "").expect(200).body;
    assert!(metrics.contains(r#"bellows_vm_state{vm="a",state="running"} 1"#));
    host.write("metrics", &metrics);
    let verdict = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(File::open(host.path("metrics")).unwrap())
        .output()
        .unwrap();
    assert!(verdict.status.success(), "{verdict:?}");
}
