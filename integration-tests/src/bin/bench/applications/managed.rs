//! The guest under a daemon of its own, driven with the commands that an operator would type.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellows_integration_tests::{Host, Piped, Status, Vm, output, scratch, spawn_tied};
use tempfile::TempDir;

use super::guest::{Image, MEMORY};

const POLL: Duration = Duration::from_secs(1);

/// Dropping it ends the daemon and its VM.
pub struct Managed {
    daemon: Child,
    program: PathBuf,
    folder: TempDir,
}

impl Managed {
    pub fn boot(host: &Host, image: &Image, dram: u64, format: &str) -> Result<(Self, Vm<Piped>)> {
        let folder = scratch()?;
        let mut serve = command(host.binary(), folder.path(), "serve");
        serve.args([
            "--dram",
            "1200M",
            "--stop-vms-on-exit",
            "--ring-cpu-percent",
            "100",
        ]);
        serve.arg("--state-dir").arg(folder.path().join("state"));
        serve.stderr(File::create(folder.path().join("log"))?);
        let mut managed = Self {
            daemon: spawn_tied(&mut serve)?,
            program: host.binary().to_owned(),
            folder,
        };
        let socket = socket(managed.folder.path());
        while !socket.exists() {
            ensure!(
                managed.daemon.try_wait()?.is_none(),
                "the daemon did not start"
            );
            thread::sleep(POLL);
        }
        let mut create = managed.command("create");
        create.args([
            "vm",
            "--vmm",
            "qemu",
            "--format",
            format,
            "--cmdline",
            &Image::cmdline(),
        ]);
        create.args([
            "--memory",
            &format!("{MEMORY}B"),
            "--dram",
            &format!("{dram}B"),
        ]);
        create.arg("--kernel").arg(&image.kernel);
        create.arg("--initrd").arg(&image.initrd);
        for disk in [&image.root, &image.functions] {
            create.args([
                "--disk",
                &format!("{},cache=none,aio=native", disk.display()),
            ]);
        }
        output(&mut create)?;
        let vm = Piped::boot(host, managed.command("console").arg("vm"), Some(socket))?;
        Ok((managed, vm))
    }

    pub fn command(&self, name: &str) -> Command {
        command(&self.program, self.folder.path(), name)
    }

    /// Lowers the VM's DRAM, and waits until it is inside that. It also waits with `patience` for the spill
    /// file to empty, as a rival's reclaim is over when its limit has been set.
    pub fn shrink(&self, vm: &mut Vm<Piped>, dram: u64, patience: Duration) -> Result<()> {
        output(
            self.command("set")
                .args(["vm", "--dram", &format!("{dram}B")]),
        )?;
        let deadline = Instant::now() + patience;
        let is_busy = |it: Status| {
            it.used_bytes > dram || (it.spilled_bytes > 0 && Instant::now() < deadline)
        };
        while is_busy(vm.status()?) {
            thread::sleep(POLL);
        }
        Ok(())
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        let _ = self.command("rm").arg("vm").output();
        let _ = self.daemon.kill();
        let _ = self.daemon.wait();
    }
}

fn socket(folder: &Path) -> PathBuf {
    folder.join("api.sock")
}

fn command(program: &Path, folder: &Path, name: &str) -> Command {
    let mut command = Command::new(program);
    command.arg(name).arg("--socket").arg(socket(folder));
    command
}
