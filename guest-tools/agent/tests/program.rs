//! Runs the program against a pseudo-terminal that plays the host.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Output};
use std::thread;
use std::time::{Duration, Instant};

use bellows_guest::{Decoder, Figures, Message};
use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use serde_json::Value;

fn command(arguments: &[&str], dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellows-guest"));
    command.args(arguments).arg("--state-dir").arg(dir);
    command
}

fn expect(arguments: &[&str], dir: &Path, code: i32, words: &str) {
    let output: Output = command(arguments, dir).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(text.contains(words), "{arguments:?} printed {text}");
    assert_eq!(output.status.code(), Some(code), "{text}");
}

fn await_state(dir: &Path, state: &str, mut meanwhile: impl FnMut()) -> Value {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let output = command(&["status", "--json"], dir).output().unwrap();
        let status: Value = serde_json::from_slice(&output.stdout).unwrap();
        if status["state"] == state {
            return status;
        }
        assert!(Instant::now() < deadline, "{status} is not {state}");
        meanwhile();
        thread::sleep(Duration::from_millis(50));
    }
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn status_follows_the_agent_and_the_host() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    expect(&["status"], dir, 1, "the agent is not running");

    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
    let mut host = posix_openpt(flags).unwrap();
    grantpt(&host).and_then(|()| unlockpt(&host)).unwrap();
    // The port appears only after the agent has started.
    let port = dir.join("port");
    let agent = command(&["agent", "--port", port.to_str().unwrap()], dir).spawn();
    let agent = Running(agent.unwrap());
    await_state(dir, "waiting", || ());
    expect(&["agent", "--port", "/dev/null"], dir, 2, "already runs");
    std::os::unix::fs::symlink(ptsname_r(&host).unwrap(), port).unwrap();

    let answer = Message::Figures(Figures {
        dram_bytes: 256 << 20,
        compressed_bytes: 100 << 20,
        compressed_original_bytes: 350 << 20,
        ..Figures::default()
    });
    let (mut decoder, mut byte) = (Decoder::default(), [0]);
    let status = await_state(dir, "current", || {
        while let Ok(1) = host.read(&mut byte) {
            if let Some(message) = decoder.push(byte[0]) {
                assert!(matches!(message, Message::Report(r) if r.available_bytes > 0));
                write!(host, "\x03$noise{}", answer.encode()).unwrap();
            }
        }
    });
    assert_eq!(status["dram_bytes"], 256 << 20);
    assert_eq!(status["compression_ratio"], 3.5);

    await_state(dir, "stale", || ());
    expect(&["status"], dir, 1, "the host has stopped answering");
    drop(agent);
    await_state(dir, "not_running", || ());
    expect(&["status"], dir, 1, "350.0 MiB into 100.0 MiB (3.5x)");
}

#[test]
fn bad_input_is_named_and_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, file) = (dir.path(), dir.path().join("figures"));
    write!(File::create(&file).unwrap(), "mine").unwrap();
    let port = file.to_str().unwrap();
    expect(&["agent", "--port", port], dir, 2, "is not a terminal");
    expect(&["status"], dir, 2, "damaged");
    expect(&["status", "--jsno"], dir, 2, "\"--jsno\"");
    expect(&["stats"], dir, 2, "\"stats\"");
    assert_eq!(fs::read_to_string(file).unwrap(), "mine");
}
