//! Requests, good and bad.

use std::io::Read;
use std::sync::Barrier;
use std::thread;

use serde_json::json;

use crate::host::{Host, MIB, Reply, read_until, request};

pub fn a_block_lives_and_is_announced() {
    let host = Host::selling("1G");
    let mut events = host.send(&request("GET /v1/events", "", ""));
    assert!(read_until(&mut events, ": listening").contains("text/event-stream"));
    let block = r#"{"name": "a", "dram": "64M"}"#;
    let created = host.ask("POST /v1/blocks", block).expect(201);
    assert_eq!(
        host.get(created.header("location").unwrap()),
        created.json()
    );
    host.ask("POST /v1/blocks", block)
        .assert_problem(409, Some("name"));
    let patched = host
        .ask("PATCH /v1/blocks/a", r#"{"dram": 1048576}"#)
        .expect(200);
    assert_eq!(patched.json()["dram_bytes"], MIB);
    assert_eq!(host.get("/v1/blocks/implicit")["dram_bytes"], 1023 * MIB);
    assert_eq!(host.get("/v1/blocks").as_array().unwrap().len(), 2);
    assert!(
        host.ask("GET /metrics", "")
            .body
            .contains("\nbellows_block_dram_bytes{block=\"a\"} 1048576\n")
    );
    host.ask("DELETE /v1/blocks/a", "").expect(204);
    host.ask("GET /v1/blocks/a", "").assert_problem(404, None);
    for event in ["block_created", "block_changed", "block_deleted"] {
        read_until(&mut events, &format!("event: {event}\ndata: "));
        assert!(read_until(&mut events, "\n").contains(r#""block":"a""#));
        assert_eq!(host.logged("event", event)["block"], "a");
    }
    assert_eq!(host.logged("method", "DELETE")["status"], 204);
}

pub fn bad_requests_name_the_field_and_change_nothing() {
    let host = Host::selling("1G");
    let state = || ["/v1/host", "/v1/blocks", "/v1/vms"].map(|path| host.get(path));
    let before = state();
    for (body, status, field) in [
        ("", 400, None),
        (r#"{"name": "a", "dram": "1M""#, 400, None),
        (r#"{"name": "a", "dram": "1M"} x"#, 400, None),
        (r#"["a", "1M", null, null, null]"#, 422, None),
        (r#"{"name": "a"}"#, 422, Some("dram")),
        (
            r#"{"name": "a", "dram": "1M", "dr`um": 1}"#,
            422,
            Some("dr`um"),
        ),
        (
            r#"{"name": "a", "dram": "1M", "dram": "2M"}"#,
            422,
            Some("dram"),
        ),
        (r#"{"name": "a", "dram": -1}"#, 422, Some("dram")),
        (r#"{"name": "a", "dram": 1e999}"#, 422, Some("dram")),
        (r#"{"name": 1, "dram": "1M"}"#, 422, Some("name")),
        (
            r#"{"name": "a", "dram": "1M", "pages_per_visit": 0}"#,
            422,
            Some("pages_per_visit"),
        ),
        (
            r#"{"name": "a", "dram": "1M", "promotion_target_percent": -1}"#,
            422,
            Some("promotion_target_percent"),
        ),
        (r#"{"name": "a", "dram": "2G"}"#, 409, Some("dram")),
    ] {
        host.ask("POST /v1/blocks", body)
            .assert_problem(status, field);
    }
    for (field, value) in [
        ("disks", json!([1])),
        ("disks", json!(["relative"])),
        ("vmm", json!("other")),
        ("cpus", json!(0)),
        ("memory", json!("1M")),
        ("kernel", json!(host.path("absent"))),
    ] {
        let mut body = json!({"name": "a", "memory": "128M"});
        body[field] = value;
        host.ask("POST /v1/vms", &body.to_string())
            .assert_problem(422, Some(field));
    }
    for (line, status) in [
        ("GET /v2", 404),
        ("GET /v1/vms/%ff", 404),
        ("GET /v1/vms/a/log", 404),
        ("GET /v1/vms/a/console", 404),
        ("POST /v1/vms/a/pause", 404),
        ("PUT /v1/vms", 405),
        ("DELETE /v1/blocks/implicit", 409),
    ] {
        host.ask(line, "").assert_problem(status, None);
    }
    assert_eq!(state(), before);
}

pub fn names_cannot_escape_a_path_or_break_a_metric() {
    let host = Host::new().start(&["--dram", "1G"]);
    let metrics = host.ask("GET /metrics", "").body;
    for name in [
        "",
        ".",
        "..",
        "../x",
        "a/b",
        "a\"} 1",
        "a\\",
        "a\nforged",
        "a\0",
        "-a",
        "é",
        &"a".repeat(64),
    ] {
        let block = json!({"name": name, "dram": "1M"});
        host.ask("POST /v1/blocks", &block.to_string())
            .assert_problem(422, Some("name"));
        let vm = json!({"name": name, "memory": "128M"});
        host.ask("POST /v1/vms", &vm.to_string())
            .assert_problem(422, Some("name"));
    }
    for line in [
        "GET /v1/vms/..%2flock/log",
        "DELETE /v1/vms/..",
        "DELETE /v1/blocks/a%0aforged",
    ] {
        host.ask(line, "").assert_problem(404, None);
    }
    host.ask("POST /v1/blocks", r#"{"a\nforged": 1}"#)
        .expect(422);
    assert!(!host.log().contains("\nforged"));
    assert_eq!(host.ask("GET /metrics", "").body, metrics);
    let entries = |folder| host.path(folder).read_dir().unwrap().count();
    assert_eq!(
        ["state", "state/blocks", "state/vms"].map(entries),
        [6, 0, 0]
    );
}

pub fn concurrent_admission_is_exact() {
    let host = &Host::selling("1G");
    let start = &Barrier::new(64);
    let mut statuses: Vec<u16> = thread::scope(|scope| {
        let buy = |index| {
            scope.spawn(move || {
                let block = json!({"name": format!("b{index}"), "dram": "64M"});
                start.wait();
                host.ask("POST /v1/blocks", &block.to_string()).status
            })
        };
        let buyers: Vec<_> = (0..64).map(buy).collect();
        buyers
            .into_iter()
            .map(|buyer| buyer.join().unwrap())
            .collect()
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [&[201; 16][..], &[409; 48]].concat());
    let status = host.get("/v1/host");
    assert_eq!(
        (&status["sold_bytes"], &status["blocks"]),
        (&json!(1024 * MIB), &json!(16))
    );
}

pub fn bodies_and_heads_are_bounded() {
    let host = Host::selling("1G");
    let head = "POST /v1/blocks HTTP/1.1\r\nHost: localhost\r\n";
    let mut stalled_head = host.send(head);
    let stalled_body = host.send(&format!("{head}Content-Length: 10\r\n\r\n{{"));
    let padded = |length: usize| {
        let block = r#"{"name": "a", "dram": "1M"}"#;
        block.to_owned() + &" ".repeat(length - block.len())
    };
    for length in [65537, 4 << 20] {
        host.ask("POST /v1/blocks", &padded(length))
            .assert_problem(413, None);
    }
    for rest in [
        "Content-Length: 99999999999\r\n\r\n".to_owned(),
        format!(
            "Transfer-Encoding: chunked\r\n\r\n10001\r\n{}\r\n",
            padded(65537)
        ),
    ] {
        Reply::read(host.send(&format!("{head}{rest}"))).assert_problem(413, None);
    }
    host.ask("POST /v1/blocks", &padded(65536)).expect(201);
    Reply::read(stalled_body).assert_problem(408, None);
    assert_eq!(stalled_head.read(&mut [0]).unwrap(), 0);
}

pub fn the_schema_is_whole() {
    let host = Host::selling("1G");
    let document = host.get("/openapi.json");
    for rest in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = rest.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is missing");
    }
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/vms/{name}/console"));
    for (path, operations) in paths {
        for (method, operation) in operations.as_object().unwrap() {
            let line = format!(
                "{} {}",
                method.to_uppercase(),
                (path.replace("{name}", "implicit")).replace("{ticket}", "none")
            );
            let status = host.ask(&line, "").status.to_string();
            assert!(
                operation["responses"][&status].is_object(),
                "{line} gave {status}"
            );
        }
    }
}
