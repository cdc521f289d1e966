//! Mounts and a network that only the calling thread and what it starts can see.

use std::fs;
use std::process::Command;

use anyhow::Result;
use nix::sched::{CloneFlags, unshare};

use crate::Skip;
use crate::programs::output;

/// Fails with [`Skip`] where there can be no such namespace.
pub(crate) fn private_mounts() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)
        .map_err(|errno| Skip(format!("cannot make a mount namespace: {errno}")))?;
    output(Command::new("mount").args(["--make-rprivate", "/"])).map(drop)
}

/// A network with only loopback. Fails with [`Skip`] where there can be none.
pub fn private_network() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)
        .map_err(|errno| Skip(format!("cannot make a network namespace: {errno}")))?;
    output(Command::new("ip").args(["link", "set", "lo", "up"])).map(drop)
}

/// Prepares for a server that takes a host for its own. It gets a private network and no cgroups,
/// and finds the folders in `empty` so.
pub fn isolate(empty: &[&str]) -> Result<()> {
    private_network()?;
    private_mounts()?;
    let mounts = fs::read_to_string("/proc/thread-self/mounts")?;
    for fields in mounts
        .lines()
        .rev()
        .map(|line| line.split(' ').collect::<Vec<_>>())
    {
        if let [_, path, kind, ..] = fields[..]
            && (kind.starts_with("cgroup") || path == "/sys/fs/cgroup")
        {
            output(Command::new("umount").args(["--no-mtab", "--lazy", path]))?;
        }
    }
    empty.iter().try_for_each(|folder| {
        let arguments = ["--no-mtab", "-t", "tmpfs", "-o", "mode=755", "none", folder];
        output(Command::new("mount").args(arguments)).map(drop)
    })
}
