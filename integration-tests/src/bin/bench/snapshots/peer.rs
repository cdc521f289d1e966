//! QEMU without Bellows, saved and moved by its own migration.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellows_integration_tests::{Host, Piped, Vm, installed, scratch, spawn_tied};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde_json::{Value, json};
use tempfile::TempDir;

const POLL: Duration = Duration::from_millis(2);
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Peer {
    pub vm: Vm<Piped>,
    monitor: BufReader<UnixStream>,
    sockets: TempDir,
}

impl Peer {
    pub fn boot(host: &Host, qemu: Command) -> Result<Self> {
        let mut peer = Self::start(host, qemu)?;
        peer.vm.await_boot()?;
        peer.ask(
            "migrate-set-parameters",
            json!({"max-bandwidth": 1_u64 << 40}),
        )?;
        Ok(peer)
    }

    /// Returns once the guest runs.
    pub fn restore(host: &Host, mut qemu: Command, file: &Path) -> Result<Self> {
        qemu.env("ZSTD", installed("zstd")?).env("FILE", file);
        qemu.args(["-incoming", r#"exec:exec "$ZSTD" -d <"$FILE""#]);
        let mut peer = Self::start(host, qemu)?;
        peer.await_status("query-status", "running")?;
        Ok(peer)
    }

    fn start(host: &Host, mut qemu: Command) -> Result<Self> {
        let sockets = scratch()?;
        let path = sockets.path().join("monitor");
        let listener = UnixListener::bind(&path)?;
        qemu.arg("-qmp").arg(format!("unix:{}", path.display()));
        // A restored guest then runs at once, although it was stopped to be saved.
        qemu.args(["-global", "migration.store-global-state=off"]);
        let vm = Piped::start(host, &mut qemu, None)?;
        let monitor = BufReader::new(accept(&listener)?);
        let mut peer = Self {
            vm,
            monitor,
            sockets,
        };
        peer.ask("qmp_capabilities", json!({}))?;
        Ok(peer)
    }

    /// Writes a synced file, and says how long that took. The guest is stopped, so no page is
    /// written twice.
    pub fn save(&mut self, file: &Path) -> Result<Duration> {
        let (output, started) = (File::create(file)?, Instant::now());
        self.ask("stop", json!({}))?;
        let mut zstd = Command::new(installed("zstd")?);
        zstd.arg("-3").stdin(OwnedFd::from(self.migrate()?));
        let exit = spawn_tied(zstd.stdout(output.try_clone()?))?.wait()?;
        ensure!(exit.success(), "zstd ended with {exit}");
        output.sync_all()?;
        let elapsed = started.elapsed();
        self.await_status("query-migrate", "completed")?;
        self.ask("cont", json!({}))?;
        Ok(elapsed)
    }

    /// The bytes that a migration of the running guest sends.
    pub fn count_migration(mut self) -> Result<u64> {
        let bytes = io::copy(&mut self.migrate()?, &mut io::sink())?;
        self.await_status("query-migrate", "completed")?;
        Ok(bytes)
    }

    fn migrate(&mut self) -> Result<UnixStream> {
        let path = self.sockets.path().join("stream");
        let listener = UnixListener::bind(&path)?;
        self.ask(
            "migrate",
            json!({"uri": format!("unix:{}", path.display())}),
        )?;
        let stream = accept(&listener)?;
        std::fs::remove_file(path)?;
        Ok(stream)
    }

    fn await_status(&mut self, query: &str, status: &str) -> Result<()> {
        let started = Instant::now();
        loop {
            let answer = self.ask(query, json!({}))?;
            if answer["status"] == status {
                return Ok(());
            }
            let may_come = answer["status"] != "failed" && started.elapsed() < TIMEOUT;
            ensure!(may_come, "QEMU answers {query} with {answer}");
            thread::sleep(POLL);
        }
    }

    fn ask(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments});
        (self.monitor.get_mut()).write_all(format!("{request}\n").as_bytes())?;
        loop {
            let mut line = String::new();
            ensure!(self.monitor.read_line(&mut line)? > 0, "QEMU has ended");
            let mut answer: Value = line.parse()?;
            ensure!(answer["error"].is_null(), "QEMU refused {command}: {line}");
            if let Some(value) = answer.get_mut("return") {
                return Ok(value.take());
            }
        }
    }
}

fn accept(listener: &UnixListener) -> Result<UnixStream> {
    set_socket_timeout(listener, Timeout::Recv, Some(TIMEOUT))?;
    let (stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(stream)
}
