//! Options, files and signals.

use std::io::Read;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use nix::unistd::{getegid, geteuid};

use crate::host::{Host, MIB, read_until, request};

pub fn file_errors_name_the_line_and_key() {
    let host = Host::new();
    for (line, key) in [
        ("drum = \"1G\"", "key drum"),
        ("dram = \"lots\"", "key dram"),
        ("dram = 64", "key dram"),
        ("dram = 64G", "key dram"),
        ("ring_cpu_percent = 0", "key ring_cpu_percent"),
        ("listen = \"nowhere\"", "key listen"),
        ("log_format = \"xml\"", "key log_format"),
        ("state_dir = \"\"", "key state_dir: the path is empty"),
        ("state_dir = \"~/x\"", "key state_dir: only a shell"),
        ("tls_key = \"~root/key\"", "key tls_key: only a shell"),
        ("[server]", "`server`"),
    ] {
        host.write("host.toml", &format!("\u{feff}# A host\r\n\r\n{line}\r\n"));
        host.assert_refuses(&["--config", "host.toml"], &["host.toml", "line 3", key]);
    }
    host.assert_refuses(&["--config", "absent.toml"], &["absent.toml"]);
    host.assert_refuses(
        &["--dram", "1G", "--spill-dir=~/x"],
        &["--spill-dir", "whole path"],
    );
    host.assert_refuses(&[], &["--dram"]);
    host.assert_refuses(&["--dram", "0M"], &["dram"]);
    host.assert_refuses(&["--dram", "1G", "--socket-group", "no such"], &["no such"]);
    assert!(!host.path("state").exists());
}

pub fn flags_override_the_file() {
    let host = Host::new();
    std::fs::create_dir(host.path("etc")).unwrap();
    host.write("etc/host.toml", "\u{feff}dram = \"1G\"\r\nvm_overhead = \"30M\"\r\nspill_dir = \"cold\"\r\nlog_format = \"json\"\r\n");
    let host = host.start(&["--config", "etc/host.toml", "--dram", "1000T"]);
    let status = host.get("/v1/host");
    assert_eq!(status["dram_bytes"], 1000u64 << 40);
    assert_eq!(status["reserved_per_vm_bytes"], 40 * MIB);
    assert!(host.path("etc/cold").is_dir());
    assert!(
        host.logged("level", "WARN")["message"]
            .as_str()
            .unwrap()
            .contains("more than this host's")
    );
}

pub fn the_socket_and_state_are_private() {
    let group = if geteuid().is_root() {
        54321
    } else {
        getegid().as_raw()
    };
    let host = Host::new().start(&["--dram", "1G", "--socket-group", &group.to_string()]);
    let (socket, state) = (
        host.path("api").metadata().unwrap(),
        host.path("state").metadata().unwrap(),
    );
    assert_eq!(
        (socket.mode() & 0o777, socket.gid(), state.mode() & 0o777),
        (0o660, group, 0o700)
    );
    host.assert_refuses(
        &["--dram", "1G", "--socket", "other"],
        &["state", "another daemon"],
    );
    assert_eq!(host.get("/v1/host")["dram_bytes"], 1024 * MIB);

    let other = Host::new();
    other.write("file", "");
    other.assert_refuses(&["--dram", "1G", "--spill-dir", "file"], &["\"file\""]);
    other.assert_refuses(&["--dram", "1G", "--socket", "file"], &["not a socket"]);
}

pub fn signals_end_streams_and_remove_the_socket() {
    let mut host = Host::selling("1G");
    // What a killed daemon leaves is no obstacle to the next.
    host.signal(Signal::SIGKILL);
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        host = host.start(&["--dram", "1G"]);
        let mut events = host.send(&request("GET /v1/events", "", ""));
        read_until(&mut events, ": listening");
        assert!(host.signal(signal).unwrap().success());
        let mut rest = String::new();
        events.read_to_string(&mut rest).unwrap();
        assert!(
            rest.ends_with("0\r\n\r\n"),
            "the stream was cut short: {rest:?}"
        );
        assert!(!host.path("api").exists());
    }
}
