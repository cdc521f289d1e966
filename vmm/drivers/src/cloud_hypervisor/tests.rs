//! What Bellows says to Cloud Hypervisor, against the schema of v54.

use std::os::unix::net::UnixStream;

use bellows_api::{DiskFormat, Firmware, MIB};
use bellows_process::PidFd;
use serde_json::{Value, json};

use super::driver::config;
use super::monitor::{CloudMonitor, Origin, Ports};
use crate::disk_locks::DiskLocks;
use crate::driver::{Monitor, Wanted};
use crate::mock_api::{self, assert_shape, full_spec};
use crate::relay::{Relay, raw_terminal};

fn schema() -> Value {
    let zone = json!({"id!": "string", "size!": "integer", "file": "string", "shared": "boolean"});
    let disk = json!({
        "path": "string", "readonly": "boolean", "direct": "boolean", "backing_files": "boolean",
        "image_type": "Raw|Qcow2",
    });
    json!({
        "PUT /api/v1/vm.create": {
            "cpus": {"boot_vcpus!": "integer", "max_vcpus!": "integer"},
            "memory": {"size!": "integer", "thp": "boolean", "zones": [zone]},
            "payload!": {"kernel": "string", "initramfs": "string", "cmdline": "string", "firmware": "string"},
            "disks": [disk],
            "net": [{"tap": "string", "mac": "string"}],
            "balloon": {"size!": "integer", "deflate_on_oom": "boolean", "free_page_reporting": "boolean"},
            "serial": {"mode!": "Tty"},
            "console": {"mode!": "Pty"},
        },
        "PUT /api/v1/vm.resize": {"desired_balloon": "integer"},
        "PUT /api/v1/vm.boot": null,
        "PUT /api/v1/vm.pause": null,
        "PUT /api/v1/vm.resume": null,
        "PUT /api/v1/vm.power-button": null,
        "PUT /api/v1/vmm.shutdown": null,
    })
}

#[test]
fn firmware_and_a_qcow2_disk_are_stated() {
    let mut spec = full_spec();
    spec.firmware = Firmware::File("/fw".into());
    spec.disks[0].format = Some(DiskFormat::Qcow2);
    let config = config(&spec, 7, false).unwrap();
    assert_shape(&config, &schema()["PUT /api/v1/vm.create"]);
    assert_eq!(config["payload"], json!({"firmware": "/fw"}));
    assert_eq!(
        [0, 1].map(|at| &config["disks"][at]["image_type"]),
        ["Qcow2", "Raw"]
    );
    assert_eq!(
        config["net"][1],
        json!({"tap": "b", "mac": "52:54:00:00:00:01"})
    );
}

#[test]
fn a_vm_is_booted_ballooned_paused_and_asked_to_shut_down() {
    let mut info = json!({"state": "Running", "memory_actual_size": 256 * MIB});
    let (api, requests) = mock_api::serve(move |request, body| {
        match request.rsplit('.').next() {
            Some("create") => info["config"] = body.clone(),
            Some("resize") => info["config"]["balloon"]["size"] = body["desired_balloon"].clone(),
            Some("pause") => info["state"] = json!("Paused"),
            Some("resume") => info["state"] = json!("Running"),
            _ => {}
        }
        info.clone()
    });
    let ((serial, agent), (terminal, _theirs)) =
        (UnixStream::pair().unwrap(), raw_terminal().unwrap());
    let ports = Ports::new(Relay::start(serial.into(), terminal).unwrap(), agent.into());
    let origin = Origin::New(config(&full_spec(), 7, false).unwrap());
    let pid = std::process::id();
    let locks = DiskLocks::new(pid, PidFd::open(pid).unwrap(), None);
    let mut monitor = CloudMonitor::start(api, origin, None, Some((ports, locks))).unwrap();
    let expect = |endpoint| {
        let (request, body) = requests.next(&schema());
        assert_eq!(request, format!("PUT /api/v1/{endpoint}"));
        body
    };
    expect("vm.create");
    expect("vm.boot");
    let mut wanted = Wanted {
        running: true,
        balloon_bytes: 8 * MIB,
        ..Wanted::default()
    };
    monitor.poll(wanted).unwrap();
    assert_eq!(expect("vm.resize")["desired_balloon"], 8 * MIB);
    for endpoint in ["vm.pause", "vm.resume"] {
        wanted.running = !wanted.running;
        monitor.poll(wanted).unwrap();
        expect(endpoint);
    }
    monitor.press_power_button();
    expect("vm.power-button");
    monitor.quit();
    expect("vmm.shutdown");
}
