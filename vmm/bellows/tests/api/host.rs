//! A daemon in a folder of its own, and an HTTP client that sends exactly what it is given.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use bellows_pager::GuestMemory;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows");
pub const PATIENCE: Duration = Duration::from_secs(90);
pub const MIB: u64 = 1 << 20;
/// On a disk, as a spill directory must be, and short enough for a socket's path.
const PARENT: &str = "/var/tmp";

/// Why no daemon can start here, if none can.
pub fn obstacle() -> Option<String> {
    GuestMemory::create("test", 64 * MIB, Path::new(PARENT))
        .err()
        .map(|error| error.to_string())
}

pub fn wait_for<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub struct Host {
    folder: TempDir,
    daemon: Option<Child>,
}

impl Host {
    /// A folder with no daemon yet.
    pub fn new() -> Self {
        Self {
            folder: tempfile::tempdir_in(PARENT).unwrap(),
            daemon: None,
        }
    }

    pub fn selling(dram: &str) -> Self {
        Self::new().start(&["--dram", dram, "--log-format", "json"])
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn spawn(&self, flags: &[&str], log: &str) -> Child {
        Command::new(BELLOWS)
            .args(["serve", "--state-dir", "state", "--stop-vms-on-exit"])
            .args(flags)
            .env("BELLOWS_SOCKET", "api")
            .current_dir(&self.folder)
            .stderr(File::create(self.path(log)).unwrap())
            .spawn()
            .unwrap()
    }

    pub fn start(mut self, flags: &[&str]) -> Self {
        self.daemon = Some(self.spawn(flags, "log"));
        wait_for("the daemon", || {
            let ended = self.daemon.as_mut().unwrap().try_wait().unwrap();
            assert!(ended.is_none(), "{}", self.log());
            self.log().contains("listening").then_some(())
        });
        self
    }

    /// Checks that a daemon ends at once, with one line that has all of `words`.
    pub fn assert_refuses(&self, flags: &[&str], words: &[&str]) {
        let mut daemon = self.spawn(flags, "refusal");
        let log = || fs::read_to_string(self.path("refusal")).unwrap();
        wait_for("a refusal", || {
            (log().contains("error:") || log().contains(" listening socket")).then_some(())
        });
        if !log().contains("error:") {
            daemon.kill().unwrap();
        }
        assert!(
            matches!(daemon.wait().unwrap().code(), Some(1 | 2)),
            "{}",
            log()
        );
        let log = log();
        let line = log.lines().last().unwrap();
        assert!(
            line.starts_with("bellows: error:") && words.iter().all(|word| line.contains(word)),
            "{words:?} in {log}"
        );
    }

    pub fn signal(&mut self, signal: Signal) -> Option<ExitStatus> {
        let mut daemon = self.daemon.take()?;
        if daemon.try_wait().unwrap().is_none() {
            kill(Pid::from_raw(daemon.id().cast_signed()), signal).unwrap();
        }
        Some(wait_for("the daemon to end", || daemon.try_wait().unwrap()))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// The first line of a JSON log in which `key` is `value`.
    pub fn logged(&self, key: &str, value: &str) -> Value {
        wait_for(value, || {
            self.log()
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .find(|line| line[key] == value)
        })
    }

    pub fn send(&self, text: &str) -> UnixStream {
        let mut stream = UnixStream::connect(self.path("api")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    pub fn ask(&self, line: &str, body: &str) -> Reply {
        Reply::read(self.send(&request(line, "", body)))
    }

    pub fn get(&self, path: &str) -> Value {
        self.ask(&format!("GET {path}"), "").expect(200).json()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.signal(Signal::SIGTERM);
    }
}

/// A request with the content type that `curl -d` sends.
pub fn request(line: &str, headers: &str, body: &str) -> String {
    format!(
        "{line} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Type: application/x-www-form-urlencoded\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Reads up to the end of `marker`, and no further.
pub fn read_until(stream: &mut impl Read, marker: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(marker.as_bytes()) {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        bytes.extend(byte);
    }
    String::from_utf8(bytes).unwrap()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Reply {
    pub fn read(mut stream: impl Read) -> Self {
        let head = read_until(&mut stream, "\r\n\r\n");
        let mut reply = Self {
            status: head[9..12].parse().unwrap(),
            head,
            body: String::new(),
        };
        let mut body = vec![
            0;
            reply
                .header("content-length")
                .map_or(0, |length| length.parse().unwrap())
        ];
        stream.read_exact(&mut body).unwrap();
        reply.body = String::from_utf8_lossy(&body).into_owned();
        reply
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_problem(&self, status: u16, field: Option<&str>) {
        assert_eq!(
            (self.status, self.header("content-type")),
            (status, Some("application/problem+json")),
            "{self:?}"
        );
        let problem = self.json();
        assert!(
            problem["status"] == status
                && problem["title"].is_string()
                && problem["detail"].is_string(),
            "{problem}"
        );
        assert_eq!(problem.get("field"), Some(&field.into()), "{problem}");
    }
}
