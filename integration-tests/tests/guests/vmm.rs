//! A stock VMM as someone would start it who knows nothing of Bellows, and its own monitor.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result, bail, ensure};
use bellows_integration_tests::{
    Host, Terminal, Vm, Vmm, linux_cmdline, raw_terminal, scratch, spawn_tied, swap_device,
};
use bellows_process::rights;
use bellows_workload::Event;
use serde_json::{Value, json};
use tempfile::TempDir;

/// The bare guest in 256 MiB with no balloon, and its console on standard input and output.
pub struct Stock<'a> {
    host: &'a Host,
    dir: TempDir,
    words: Vec<String>,
    /// It stays open, since QEMU forgets the descriptors that it was given when its monitors close.
    monitor: RefCell<Option<BufReader<UnixStream>>>,
}

impl<'a> Stock<'a> {
    pub fn new(host: &'a Host, steps: &str) -> Result<Self> {
        let dir = scratch()?;
        fs::copy(bellows_images::bare_image()?, dir.path().join("kernel"))?;
        let options = match host.vmm() {
            Vmm::Qemu => {
                "-M q35 -cpu max -m 256 -nodefaults -display none -serial /dev/fd/0 \
                 -qmp unix:monitor,server=on,wait=off -kernel kernel -append"
            }
            _ => {
                "--memory size=256M --console off --serial tty --api-socket monitor \
                 --kernel kernel --cmdline"
            }
        };
        let program = host.stock_program()?;
        let words = [program.to_str().context("the VMM's path is not UTF-8")?];
        let words = words.into_iter().chain(options.split(' ')).chain([steps]);
        let stock = Self {
            host,
            words: words.map(str::to_owned).collect(),
            dir,
            monitor: RefCell::default(),
        };
        let is_qemu_in_lab = host.vmm() == Vmm::Qemu && swap_device().is_some();
        Ok(stock.with(if is_qemu_in_lab { "-accel kvm" } else { "" }))
    }

    /// Linux in a QEMU that has the options in `line`, as a shell splits them. `@` is its folder.
    pub fn linux(host: &'a Host, line: &str) -> Result<Self> {
        let (dir, image) = (scratch()?, bellows_images::default_image()?);
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let mut words = vec![text(&host.stock_program()?)];
        let options = shlex::split(line).context("the line has an open quote")?;
        words.extend(options.iter().map(|it| it.replace('@', &text(dir.path()))));
        let cmdline = format!("{} memhp_default_state=online", linux_cmdline());
        words.extend(["-kernel".to_owned(), text(&image.kernel)]);
        words.extend(["-initrd".to_owned(), text(&image.initrd)]);
        words.extend(["-append".to_owned(), cmdline]);
        let stock = Self {
            host,
            words,
            dir,
            monitor: RefCell::default(),
        };
        Ok(stock.with(
            "-accel tcg -cpu max -display none -serial /dev/fd/0 \
             -qmp unix:monitor,server=on,wait=off",
        ))
    }

    /// Adds options, which have no spaces of their own.
    pub fn with(mut self, options: &str) -> Self {
        (self.words).extend(options.split_whitespace().map(str::to_owned));
        self
    }

    /// A file in the VMM's working folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Appends the command line to `start`, runs that, and returns the guest's terminal.
    pub fn spawn(&self, mut start: Command) -> Result<(Child, File)> {
        let (ours, theirs) = raw_terminal()?;
        start.args(&self.words).current_dir(self.dir.path());
        start.stdin(theirs.try_clone()?).stdout(theirs);
        start.stderr(File::create(self.path("errors"))?);
        Ok((spawn_tied(&mut start)?, ours))
    }

    /// Like [`Self::spawn`], and returns at the guest's first `wait`.
    pub fn boot(&self, start: Command) -> Result<(Child, Vm<Terminal>)> {
        let (child, terminal) = self.spawn(start)?;
        let mut vm = Terminal::await_bare(self.host, terminal).with_context(|| self.errors())?;
        vm.await_event(Event::Waiting)?;
        Ok((child, vm))
    }

    /// What it has written to standard error.
    pub fn errors(&self) -> String {
        fs::read_to_string(self.path("errors")).unwrap_or_default()
    }

    /// One command of QMP.
    pub fn qmp(&self, command: &str, arguments: Value) -> Result<Value> {
        self.qmp_with(command, arguments, &[])
    }

    /// Hands QEMU a file, as one of `/dev/fdset/SET`.
    pub fn add_fd(&self, set: u32, file: &File) -> Result<()> {
        let added = self.qmp_with("add-fd", json!({"fdset-id": set}), &[file.as_fd()]);
        added.map(drop)
    }

    /// Turns on capabilities of QEMU's migration.
    pub fn enable(&self, names: &[&str]) -> Result<Value> {
        let on = |name| json!({"capability": name, "state": true});
        let capabilities: Value = names.iter().map(on).collect();
        self.qmp(
            "migrate-set-capabilities",
            json!({"capabilities": capabilities}),
        )
    }

    fn qmp_with(&self, command: &str, arguments: Value, fds: &[BorrowedFd]) -> Result<Value> {
        let mut monitor = self.monitor.borrow_mut();
        let monitor = match &mut *monitor {
            Some(monitor) => monitor,
            none => {
                let mut socket = UnixStream::connect(self.path("monitor"))?;
                socket.set_read_timeout(Some(self.host.timeout()))?;
                writeln!(socket, "{}", json!({"execute": "qmp_capabilities"}))?;
                none.insert(BufReader::new(socket))
            }
        };
        let request = json!({"execute": command, "arguments": arguments, "id": 1});
        rights::send(monitor.get_ref(), format!("{request}\n").as_bytes(), fds)?;
        for line in monitor.lines() {
            let mut reply: Value = line?.parse()?;
            if reply["id"] == 1 {
                ensure!(reply["error"].is_null(), "{}", reply["error"]["desc"]);
                return Ok(reply["return"].take());
            }
        }
        bail!("QEMU closed its monitor")
    }

    /// One call of Cloud Hypervisor's API.
    pub fn call(&self, method: &str, endpoint: &str, body: Value) -> Result<Value> {
        let mut api = UnixStream::connect(self.path("monitor"))?;
        api.set_read_timeout(Some(self.host.timeout()))?;
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let head = format!(
            "{method} /api/v1/{endpoint} HTTP/1.1\r\nContent-Length: {}",
            body.len()
        );
        api.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        // It keeps the connection open. An answer with a body has JSON there.
        let (mut answer, mut head) = (BufReader::new(api), String::new());
        while !head.ends_with("\r\n\r\n") {
            ensure!(answer.read_line(&mut head)? > 0, "the API hung up");
        }
        if head.starts_with("HTTP/1.1 204") {
            return Ok(Value::Null);
        }
        let body = serde_json::Deserializer::from_reader(answer)
            .into_iter()
            .next();
        let body: Value = body.context("the API hung up")??;
        ensure!(head.starts_with("HTTP/1.1 200"), "{body}");
        Ok(body)
    }

    /// The memory that the balloon has left the guest, by the VMM's own word.
    pub fn guest_bytes(&self) -> Result<u64> {
        let size = match self.host.vmm() {
            Vmm::Qemu => self.qmp("query-balloon", json!({}))?["actual"].take(),
            _ => self.call("GET", "vm.info", Value::Null)?["memory_actual_size"].take(),
        };
        size.as_u64().context("the monitor gave no size")
    }

    /// Stops or restarts the vCPUs.
    pub fn set_running(&self, running: bool) -> Result<()> {
        match (self.host.vmm(), running) {
            (Vmm::Qemu, true) => self.qmp("cont", json!({})),
            (Vmm::Qemu, false) => self.qmp("stop", json!({})),
            (_, true) => self.call("PUT", "vm.resume", Value::Null),
            (_, false) => self.call("PUT", "vm.pause", Value::Null),
        }
        .map(drop)
    }
}

/// With no daemon, standard error is where the death of a pager is told.
impl Drop for Stock<'_> {
    fn drop(&mut self) {
        let errors = self.errors();
        assert!(
            !errors.contains("a pager died") || std::thread::panicking(),
            "{errors}"
        );
    }
}
