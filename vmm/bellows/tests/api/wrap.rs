//! `bellows wrap` and its socket, up to where a VMM would start.

use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use bellows_process::channel;
use serde_json::{Value, json};

use crate::host::{BELLOWS, Host, wait_for};

pub fn its_socket_only_sells_dram() {
    let host = Host::selling("1G");
    assert_eq!(
        host.path("api.wrap").metadata().unwrap().mode() & 0o777,
        0o660
    );
    let ask = |version: u64, key: &str, value: Value| {
        let link = UnixStream::connect(host.path("api.wrap")).unwrap();
        let mut vm = json!({"name": "vm", "memory": "1G", "dram": "256M"});
        vm[key] = value;
        let request = json!({"version": version, "vm": vm, "vault_fd": 9});
        channel::send(&link, &request, &[]).unwrap();
        let (verdict, files) = channel::receive::<Result<(), String>>(&link).unwrap();
        verdict.map(|()| files.len())
    };
    for (version, key, value, reason) in [
        (3, "name", json!("vm"), "protocol 3"),
        (1, "dram", Value::Null, "DRAM of its own"),
        (1, "block", json!("implicit"), "no block or file"),
        (1, "kernel", json!("/etc/passwd"), "no block or file"),
        (1, "disks", json!(["/etc/passwd"]), "no block or file"),
        (1, "name", json!("../vm"), "a name has"),
        (1, "dram", json!("2G"), "for sale"),
    ] {
        let refusal = ask(version, key, value).unwrap_err();
        assert!(refusal.contains(reason), "{key}: {refusal}");
    }
    // One that is admitted and then hangs up gives its DRAM back.
    assert_eq!(ask(1, "name", json!("vm")), Ok(2));
    wait_for("the DRAM", || {
        (host.get("/v1/host")["sold_bytes"] == 0).then_some(())
    });
}

pub fn rm_frees_the_dram_of_a_stalled_wrapper() {
    let host = Host::selling("1G");
    let link = UnixStream::connect(host.path("api.wrap")).unwrap();
    let vm = json!({"name": "vm", "memory": "1G", "dram": "256M"});
    channel::send(&link, &json!({"version": 1, "vm": vm, "vault_fd": 9}), &[]).unwrap();
    channel::receive::<Result<(), String>>(&link)
        .unwrap()
        .0
        .unwrap();
    assert_eq!(host.get("/v1/host")["sold_bytes"], 256 << 20);
    host.ask("DELETE /v1/vms/vm", "").expect(204);
    assert_eq!(host.get("/v1/host")["available_bytes"], 1 << 30);
}

pub fn refusals_are_one_line_and_questions_pass() {
    let host = Host::new();
    symlink(BELLOWS, host.path("bellows-qemu")).unwrap();
    symlink("/bin/echo", host.path("qemu")).unwrap();
    let run = |program: &str, arguments: &str| {
        let mut command = Command::new(host.path("").join(program));
        command
            .args(arguments.split(' '))
            .current_dir(host.path(""));
        let settings = [("BELLOWS_QEMU", "qemu"), ("BELLOWS_SOCKET", "api")];
        let output = command.envs(settings).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(text.lines().count(), 1, "{text}");
        (output.status.code(), text)
    };
    let probe = "-S -machine none,accel=kvm:tcg -daemonize";
    assert_eq!(run("bellows-qemu", probe), (Some(0), format!("{probe}\n")));
    for (program, arguments, reason) in [
        ("bellows-qemu", "-m 1G", "BELLOWS_DRAM"),
        (BELLOWS, "wrap --dram 64M -- ./absent", "not an executable"),
        (BELLOWS, "wrap --dram 64M -- echo", "--vmm"),
        (BELLOWS, "wrap --dram 1M -- ./qemu", "below the minimum"),
        (
            BELLOWS,
            "wrap --dram 64M -- ./qemu -device virtio-gpu,blob=true",
            "blob=true keeps",
        ),
        (
            BELLOWS,
            "wrap --dram 64M --require-daemon -- ./qemu",
            "no daemon",
        ),
    ] {
        let (code, text) = run(program, arguments);
        assert!(
            code == Some(1) && text.contains(reason),
            "{arguments}: {text}"
        );
    }
}

pub fn labels_reach_the_daemon() {
    let host = Host::new();
    symlink("/bin/true", host.path("qemu")).unwrap();
    let daemon = UnixListener::bind(host.path("api.wrap")).unwrap();
    let mut wrapper = Command::new(BELLOWS)
        .args("wrap --dram 64M --socket api --label team=a,b -- ./qemu".split(' '))
        .env("BELLOWS_LABELS", "team=web, tier=gold,")
        .current_dir(host.path(""))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    daemon.set_nonblocking(true).unwrap();
    wait_for("the wrapper to look for a daemon", || daemon.accept().ok());
    let (link, _) = wait_for("its request", || daemon.accept().ok());
    let (request, _) = channel::receive::<Value>(&link).unwrap();
    drop(link);
    wrapper.wait().unwrap();
    assert_eq!(
        request["vm"]["labels"],
        json!({"team": "a,b", "tier": "gold"})
    );
}

pub fn a_refusal_waits_for_libvirt_to_connect() {
    let host = Host::new();
    symlink(BELLOWS, host.path("bellows-qemu")).unwrap();
    let monitor = UnixListener::bind(host.path("monitor")).unwrap();
    let emulator = Command::new(host.path("bellows-qemu"))
        .args(["-chardev", "socket,id=charmonitor,fd=0,server=on,wait=off"])
        .env("BELLOWS_QEMU", "/bin/echo")
        .stdin(OwnedFd::from(monitor))
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    std::thread::sleep(Duration::from_millis(200));
    let connected = UnixStream::connect(host.path("monitor"));
    let output = emulator.wait_with_output().unwrap();
    connected.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("BELLOWS_DRAM"));
}
