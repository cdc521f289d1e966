//! Follows a wrapped Firecracker, or its jailer, to where it has mapped its RAM.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bellows_process::trace::{Call, Tracee};
use rustix::fs::{MemfdFlags, memfd_create};

use super::config;
use super::ram::Ram;
use crate::api;
use crate::findings::Findings;

/// What a command line says of how Firecracker is set up. Its paths are as Firecracker sees them.
#[derive(Clone, Debug)]
pub struct Setup {
    pub(super) config_file: Option<PathBuf>,
    pub(super) api_socket: PathBuf,
    /// The operator asked for no API, so the socket is to lose its name.
    pub(super) hides_api: bool,
    /// It leaves its standard error behind.
    pub daemonizes: bool,
}

/// The same file from outside the process, which may be in a jail.
fn from_outside(pid: u32, path: &Path) -> PathBuf {
    let own = ["/proc/self", "/dev"]
        .iter()
        .find_map(|it| path.strip_prefix(it).ok());
    match (own, path.strip_prefix("/")) {
        (Some(rest), _) if rest == Path::new("stdin") => format!("/proc/{pid}/fd/0").into(),
        (Some(rest), _) if rest.starts_with("fd") => Path::new(&format!("/proc/{pid}")).join(rest),
        (_, Ok(rest)) => Path::new(&format!("/proc/{pid}/root")).join(rest),
        (_, Err(_)) => Path::new(&format!("/proc/{pid}/cwd")).join(path),
    }
}

impl Setup {
    /// Returns with it held there, and with a handle on its API. `forked` is called after its last fork.
    pub fn follow(&self, tracee: &mut Tracee, forked: impl FnOnce()) -> Result<(Ram, OwnedFd)> {
        tracee.await_exec_of_launcher()?;
        let (mut config_file, mut forked) = (self.config_file.as_deref(), Some(forked));
        let mut api = None;
        let ram = Ram::await_mapping(tracee, |tracee, call| {
            forked
                .take_if(|_| tracee.has_forked())
                .into_iter()
                .for_each(|forked| forked());
            if let Some(path) = config_file.take_if(|path| opens(tracee.pid(), call, path)) {
                (replace_config(tracee, call.result.try_into()?))
                    .with_context(|| format!("cannot wrap the VM of {path:?}"))?;
            }
            if call.number == libc::SYS_listen && api.is_none() {
                api = Some(self.open_api(tracee.pid())?);
            }
            Ok(())
        })?;
        Ok((ram, api.context("Firecracker has opened no API socket")?))
    }

    fn open_api(&self, pid: u32) -> Result<OwnedFd> {
        let path = from_outside(pid, &self.api_socket);
        let api = api::open(&path)
            .with_context(|| format!("cannot reach the VMM's API at {:?}", self.api_socket))?;
        if self.hides_api {
            fs::remove_file(path)?;
        }
        Ok(api)
    }
}

fn opens(pid: u32, call: &Call, path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let opened = || identity(format!("/proc/{pid}/fd/{}", call.result).as_ref());
    [libc::SYS_open, libc::SYS_openat].contains(&call.number)
        && opened().is_some_and(|opened| identity(&from_outside(pid, path)) == Some(opened))
}

/// Has it read an amended copy through its descriptor `number`.
fn replace_config(tracee: &mut Tracee, number: i32) -> Result<()> {
    let mut findings = Findings::default();
    let config = config::amend(File::from(tracee.copy_descriptor(number)?), &mut findings)?;
    if let Some(objection) = findings.objections.pop() {
        bail!(objection);
    }
    let mut copy = File::from(memfd_create("bellows-config", MemfdFlags::CLOEXEC)?);
    copy.write_all(config.to_string().as_bytes())?;
    copy.rewind()?;
    let given = tracee.give(copy.as_fd())?;
    Ok(tracee.move_descriptor(given, number)?)
}
