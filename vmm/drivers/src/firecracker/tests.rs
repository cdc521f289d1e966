//! What Bellows says to Firecracker, against the schema of v1.16, and what becomes of its command line.

use std::ffi::OsString;
use std::os::unix::net::UnixStream;

use bellows_api::MIB;
use bellows_process::PidFd;
use serde_json::{Value, json};

use super::monitor::{FireMonitor, Own};
use super::{config, line};
use crate::disk_locks::DiskLocks;
use crate::driver::{Monitor, Wanted};
use crate::findings::Findings;
use crate::mock_api::{self, assert_shape, full_spec};
use crate::plan::Plan;
use crate::relay::{Relay, raw_terminal};

fn schema() -> Value {
    let drive = json!({
        "drive_id!": "string", "is_root_device!": "boolean", "path_on_host": "string",
        "is_read_only": "boolean", "cache_type": "Writeback", "io_engine": "Sync|Async",
    });
    json!({
        "GET /vm/config": {
            "boot-source": {"kernel_image_path!": "string", "initrd_path": "string", "boot_args": "string"},
            "machine-config": {"vcpu_count!": "integer", "mem_size_mib!": "integer"},
            "drives": [drive],
            "network-interfaces": [{"iface_id!": "string", "host_dev_name!": "string", "guest_mac": "string"}],
            "balloon": {
                "amount_mib!": "integer", "deflate_on_oom!": "boolean",
                "free_page_reporting": "boolean", "stats_polling_interval_s": "integer",
            },
            "entropy": {},
        },
        "PATCH /balloon": {"amount_mib!": "integer"},
        "PATCH /vm": {"state!": "Paused|Resumed"},
        "PUT /actions": {"action_type!": "SendCtrlAltDel"},
    })
}

#[test]
fn a_vm_has_its_disks_its_cards_and_a_way_to_reset() {
    let config = config::of(&full_spec(), "/vmlinux".as_ref()).unwrap();
    assert_shape(&config, &schema()["GET /vm/config"]);
    assert_eq!(
        [0, 1].map(|at| &config["drives"][at]["io_engine"]),
        ["Sync", "Async"]
    );
    assert_eq!(
        config["network-interfaces"][1]["guest_mac"],
        "52:54:00:00:00:01"
    );
    assert!(
        config["boot-source"]["boot_args"]
            .as_str()
            .unwrap()
            .starts_with("reboot=k ")
    );
}

#[test]
fn a_relative_kernel_and_initrd_are_found_from_our_folder() {
    let (mut spec, here) = (full_spec(), std::env::current_dir().unwrap());
    spec.initrd = Some("initrd".into());
    let boot = config::of(&spec, "vmlinux".as_ref()).unwrap()["boot-source"].take();
    assert_eq!(boot["kernel_image_path"], json!(here.join("vmlinux")));
    assert_eq!(boot["initrd_path"], json!(here.join("initrd")));
}

#[test]
fn a_vm_is_ballooned_paused_and_asked_to_shut_down() {
    let (mut state, mut amount) = ("Running", json!(0));
    let (api, requests) = mock_api::serve(move |request, body| {
        match request {
            "PATCH /balloon" => amount = body["amount_mib"].clone(),
            "PATCH /vm" => {
                state = if body["state"] == "Paused" {
                    "Paused"
                } else {
                    "Running"
                }
            }
            _ => {}
        }
        match request {
            "GET /" => json!({"state": state}),
            "GET /balloon" => {
                json!({"amount_mib": amount, "deflate_on_oom": true, "stats_polling_interval_s": 1})
            }
            "GET /balloon/statistics" => json!({"actual_pages": 512, "available_memory": 7}),
            _ => Value::Null,
        }
    });
    let mut child = std::process::Command::new("sleep")
        .arg("60")
        .spawn()
        .unwrap();
    let ((serial, agent), (terminal, _theirs)) =
        (UnixStream::pair().unwrap(), raw_terminal().unwrap());
    let serial = Relay::start(serial.into(), terminal).unwrap();
    let own = Own::new(
        child.id(),
        PidFd::open(child.id()).unwrap(),
        serial,
        agent.into(),
        DiskLocks::new(child.id(), PidFd::open(child.id()).unwrap(), None),
    );
    let mut monitor = FireMonitor::start(api, Some(own), true, 0).unwrap();
    let next = || requests.next(&schema()).1;
    let mut wanted = Wanted {
        running: true,
        balloon_bytes: 8 * MIB,
        ..Wanted::default()
    };
    monitor.poll(wanted).unwrap();
    assert_eq!(next(), json!({"amount_mib": 8}));
    for state in ["Paused", "Resumed"] {
        wanted.running = !wanted.running;
        let balloon = monitor.poll(wanted).unwrap().balloon;
        assert_eq!(
            (balloon.size_bytes, balloon.available_bytes),
            (2 * MIB, Some(7))
        );
        assert_eq!(next()["state"], state);
    }
    monitor.press_power_button();
    assert_eq!(next()["action_type"], "SendCtrlAltDel");
    monitor.quit();
    assert!(!child.wait().unwrap().success());
}

#[test]
fn a_busy_api_does_not_pass_for_a_vm_with_no_balloon() {
    let mut is_busy = true;
    let (api, requests) = mock_api::serve(move |request, _| match request {
        "GET /" => json!({"state": "Running"}),
        "GET /balloon" if std::mem::take(&mut is_busy) => json!(503),
        _ => json!({"amount_mib": 0, "deflate_on_oom": true}),
    });
    let mut monitor = FireMonitor::start(api, None, true, 0).unwrap();
    let wanted = Wanted {
        balloon_bytes: 8 * MIB,
        ..Wanted::default()
    };
    monitor.poll(wanted).unwrap();
    assert_eq!(requests.next(&schema()).1, json!({"amount_mib": 9}));
}

/// `@` in the line is a folder whose `jail/fc/a/root` has `config` in the file `c`.
fn review(text: &str, config: &str) -> (Plan, Findings, String) {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().to_str().unwrap();
    std::fs::create_dir_all(dir.path().join("jail/fc/a/root")).unwrap();
    std::fs::write(dir.path().join("jail/fc/a/root/c"), config).unwrap();
    std::fs::write(dir.path().join("fc"), "").unwrap();
    let words: Vec<_> = text
        .split(' ')
        .map(|it| OsString::from(it.replace('@', folder)))
        .collect();
    let mut findings = Findings::default();
    let plan = line::plan(&words, false, &mut findings);
    let words: Vec<_> = plan
        .words
        .iter()
        .map(|it| it.spell(|_| -1).into_string().unwrap())
        .collect();
    let text = words
        .join(" ")
        .replace(folder, "@")
        .replace(&format!("-api-{}", std::process::id()), "-api-PID");
    (plan, findings, text)
}

#[test]
fn a_jailers_line_is_read_in_its_jail_and_gets_an_api() {
    let jailer = "--id a --exec-file @/fc --chroot-base-dir @/jail --daemonize --new-pid-ns --";
    let config = "\u{feff}{\"machine-config\": {\"mem_size_mib\": 300}}\r\n";
    let (plan, findings, text) = review(&format!("{jailer} --no-api --config-file /c"), config);
    assert_eq!(
        text,
        format!("{jailer} --config-file /c --api-sock /run/bellows-api-PID --level Warning")
    );
    assert_eq!(
        (plan.memory_bytes, plan.forks, plan.name.as_deref()),
        (300 * MIB, 3, Some("a"))
    );
    assert!(
        findings.objections.is_empty() && findings.changes.contains(&"a balloon is added".into())
    );

    let own = "--api-sock s --level Debug";
    let (_, findings, text) = review(own, "");
    assert!(text == own && findings.notes[0].contains("balloon"));
}

#[test]
fn each_obstacle_in_a_file_is_named() {
    for (config, words) in [
        (r#"{"machine-config": {"huge_pages": "2M"}}"#, "huge_pages"),
        (
            r#"{"memory-hotplug": {"total_size_mib": 128}}"#,
            "memory-hotplug",
        ),
        (
            r#"{"drives": [{"drive_id": "d", "socket": "s"}]}"#,
            "vhost-user",
        ),
        (
            r#"{"pmem": [{"id": "p"}, {"id": "q", "read_only": true}]}"#,
            "pmem \"p\"",
        ),
        ("{\"drives\": [],\n}", "line 2"),
        (
            r#"{"machine-config": {"mem_size_mib": "1024"}}"#,
            "not an integer",
        ),
        ("[]", "not a JSON object"),
    ] {
        let (_, findings, _) = review("--config-file @/jail/fc/a/root/c", config);
        let found: Vec<_> = findings
            .objections
            .iter()
            .map(ToString::to_string)
            .collect();
        assert!(found.len() == 1 && found[0].contains(words), "{found:?}");
    }
}
