//! A stock VMM as someone would start it who knows nothing of Bellows, and its own monitor.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use bellows_integration_tests::{
    Host, Terminal, Vm, Vmm, linux_cmdline, raw_terminal, scratch, spawn_tied, swap_device,
};
use bellows_process::rights;
use bellows_workload::Event;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::kvm;

/// The bare guest in 256 MiB with no balloon, and its console on standard input and output.
pub struct Stock<'a> {
    host: &'a Host,
    dir: TempDir,
    words: Vec<String>,
    /// It stays open, since QEMU forgets the descriptors that it was given when its monitors close.
    monitor: Mutex<Option<BufReader<UnixStream>>>,
}

impl<'a> Stock<'a> {
    pub fn new(host: &'a Host, steps: &str) -> Result<Self> {
        let dir = scratch()?;
        fs::copy(bellows_images::bare_image()?, dir.path().join("kernel"))?;
        if host.vmm() == Vmm::Firecracker {
            let stock = Self::of(
                host,
                dir,
                "--api-sock monitor --log-path log --config-file config.json",
            )?;
            let boot = json!({"kernel_image_path": "kernel", "boot_args": steps});
            let machine = json!({"vcpu_count": 1, "mem_size_mib": 256});
            return (stock
                .configure("boot-source", boot)?
                .configure("machine-config", machine)?)
            .configure("drives", json!([]));
        }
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
        let stock = Self::of(host, dir, options)?.with_word(steps);
        let is_qemu_in_lab = host.vmm() == Vmm::Qemu && swap_device().is_some();
        Ok(stock.with(if is_qemu_in_lab { "-accel kvm" } else { "" }))
    }

    /// The VMM with these options alone, in the folder `dir`.
    pub fn of(host: &'a Host, dir: TempDir, options: &str) -> Result<Self> {
        let program = host.stock_program()?.into_os_string().into_string();
        let stock = Self {
            host,
            words: vec![program.ok().context("the VMM's path is not UTF-8")?],
            dir,
            monitor: Mutex::default(),
        };
        Ok(stock.with(options))
    }

    /// Cloud Hypervisor or Firecracker with no VM yet.
    pub fn empty(host: &'a Host) -> Result<Self> {
        let is_firecracker = host.vmm() == Vmm::Firecracker;
        Self::of(
            host,
            scratch()?,
            if is_firecracker {
                // On the console its log would split the guest's lines.
                "--api-sock monitor --log-path log"
            } else {
                "--api-socket monitor"
            },
        )
    }

    /// Linux on one of those two, with one vCPU and `memory`, which is Cloud Hypervisor's option or
    /// Firecracker's number of MiB.
    pub fn linux_on_kvm(host: &'a Host, memory: &str) -> Result<Self> {
        host.require_linux()?;
        let (stock, image) = (Self::empty(host)?, bellows_images::default_image()?);
        let cmdline = format!(
            "{} memhp_default_state=online {}",
            linux_cmdline(),
            kvm::parameters()
        );
        // Cloud Hypervisor opens it again when it restores a snapshot, in another folder.
        let initrd = image.initrd.to_str().context("its path is not UTF-8")?;
        if host.vmm() == Vmm::CloudHypervisor {
            fs::copy(&image.kernel, stock.path("kernel"))?;
            let options = "--console off --serial tty --kernel kernel --cmdline";
            let stock = stock.with("--initramfs").with_word(initrd);
            return Ok(stock.with(options).with_word(&cmdline).with(memory));
        }
        let unpacked = bellows_drivers::firecracker::unpack(&image.kernel, &stock.path(""))?;
        io::copy(
            &mut unpacked.context("it is no bzImage")?,
            &mut File::create(stock.path("kernel"))?,
        )?;
        let boot = json!({"kernel_image_path": "kernel", "initrd_path": initrd, "boot_args": format!("reboot=k {cmdline}")});
        let machine = json!({"vcpu_count": 1, "mem_size_mib": memory.parse::<u64>()?});
        (stock
            .with("--config-file config.json")
            .configure("boot-source", boot)?)
        .configure("machine-config", machine)?
        .configure("drives", json!([]))
    }

    /// Sets a part of Firecracker's configuration file.
    pub fn configure(self, key: &str, value: Value) -> Result<Self> {
        let text = fs::read_to_string(self.path("config.json"));
        let mut config: Value = text.as_deref().unwrap_or("{}").parse()?;
        config[key] = value;
        fs::write(self.path("config.json"), config.to_string())?;
        Ok(self)
    }

    /// Adds one word, which may have spaces.
    pub fn with_word(mut self, word: &str) -> Self {
        self.words.push(word.to_owned());
        self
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
            monitor: Mutex::default(),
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
        let mut monitor = self.monitor.lock().expect("no holder panics");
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

    /// Waits for the API of Cloud Hypervisor or Firecracker to listen.
    pub fn await_api(&self) -> Result<()> {
        (self.host).wait_for("the VMM's API", || {
            Ok(UnixStream::connect(self.path("monitor")).is_ok())
        })
    }

    /// One call of that.
    pub fn call(&self, method: &str, endpoint: &str, body: Value) -> Result<Value> {
        let root = if self.host.vmm() == Vmm::Firecracker {
            ""
        } else {
            "/api/v1"
        };
        let body = Some(body)
            .filter(|it| !it.is_null())
            .map(|it| it.to_string());
        let (api, path) = (
            UnixStream::connect(self.path("monitor"))?,
            format!("{root}/{endpoint}"),
        );
        let (status, answer) = bellows_api::http::call(
            api,
            (method, &path),
            body.unwrap_or_default(),
            Some(self.host.timeout()),
        )?;
        ensure!(status < 300, "{}", String::from_utf8_lossy(&answer));
        Ok(serde_json::from_slice(&answer).unwrap_or_default())
    }

    /// The memory that the balloon has left the guest, by the VMM's own word.
    pub fn guest_bytes(&self) -> Result<u64> {
        let size = match self.host.vmm() {
            Vmm::Qemu => self.qmp("query-balloon", json!({}))?["actual"].take(),
            Vmm::Firecracker => {
                let statistics = self.call("GET", "balloon/statistics", Value::Null)?;
                json!((statistics["actual_mib"].as_u64()).map(|mib| (256 - mib) << 20))
            }
            _ => self.call("GET", "vm.info", Value::Null)?["memory_actual_size"].take(),
        };
        size.as_u64().context("the monitor gave no size")
    }

    /// Stops or restarts the vCPUs.
    pub fn set_running(&self, running: bool) -> Result<()> {
        match (self.host.vmm(), running) {
            (Vmm::Qemu, true) => self.qmp("cont", json!({})),
            (Vmm::Qemu, false) => self.qmp("stop", json!({})),
            (Vmm::Firecracker, true) => self.call("PATCH", "vm", json!({"state": "Resumed"})),
            (Vmm::Firecracker, false) => self.call("PATCH", "vm", json!({"state": "Paused"})),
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

/// `bellows wrap` for a VM that buys 64 MiB, up to the VMM's command line.
pub fn wrap(command: Command, name: &str) -> Command {
    wrap_in(command, name, 64 << 20)
}

/// The same for one that buys `dram` bytes.
pub fn wrap_in(mut command: Command, name: &str, dram: u64) -> Command {
    command.args([
        "--dram",
        &format!("{}M", dram >> 20),
        "--name",
        name,
        "--spill-dir",
        ".",
        "--",
    ]);
    command
}
