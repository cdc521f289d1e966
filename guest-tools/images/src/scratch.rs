//! A folder for work in progress that goes away however this process ends.

use std::ffi::OsStr;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};

/// A library cannot take over its program's signals, so a janitor process does the removal. It
/// waits for the end of a socket that this process and every tool working in the folder hold.
pub(crate) struct Scratch {
    path: PathBuf,
    lifeline: UnixStream,
    janitor: Child,
}

impl Scratch {
    pub(crate) fn new(parent: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(".bellows-build-")
            .tempdir_in(parent)
            .with_context(|| format!("cannot write in {}", parent.display()))?;
        let (lifeline, janitor_end) = UnixStream::pair()?;
        // Tools get the lifeline as their standard input, which must read as empty.
        janitor_end.shutdown(Shutdown::Write)?;
        let janitor = Command::new("/bin/sh")
            .args([
                "-c",
                r#"read -r _; exec rm -rf --one-file-system -- "$1""#,
                "janitor",
            ])
            .arg(folder.path())
            .stdin(OwnedFd::from(janitor_end))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0) // Out of the reach of Ctrl-C.
            .spawn()
            .context("cannot start /bin/sh")?;
        Ok(Self {
            path: folder.keep(),
            lifeline,
            janitor,
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Prepares a tool to work in this folder.
    pub(crate) fn tool(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        // mkfs.ext4 needs no privilege, but is not on an ordinary user's path.
        let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        path.push(":/usr/sbin:/sbin");
        let mut command = Command::new(program);
        command
            .current_dir(&self.path)
            .env("PATH", path)
            .env("LC_ALL", "C")
            .stdin(OwnedFd::from(self.lifeline.try_clone()?));
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(|| {
                SigSet::empty().thread_set_mask()?;
                Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)
            });
        }
        Ok(command)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.lifeline.shutdown(Shutdown::Write);
        let _ = self.janitor.wait();
    }
}

/// Runs a tool from the Debian package `package`, and returns its output.
pub(crate) fn run(command: &mut Command, package: &str) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            anyhow!("{program} is missing; install Debian's {package} package")
        }
        _ => anyhow!("cannot start {program}: {error}"),
    })?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let cause = errors
            .lines()
            .find(|line| line.starts_with("E: "))
            .or(errors.lines().last());
        bail!(
            "{program} failed ({}): {}",
            output.status,
            cause.unwrap_or("no message")
        );
    }
    Ok(output.stdout)
}
