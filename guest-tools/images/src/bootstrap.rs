//! Makes a disk of the host's Debian release.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::apt::Apt;
use crate::cache::{self, Cache};
use crate::scratch::{Scratch, run};

const OPTIONS: [&str; 4] = [
    "--variant=essential",
    // With nothing mounted in the tree, an interrupted build is safe to delete.
    "--skip=chroot/mount",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
];

/// The excluded file holds the host's proxy settings.
const UNPACK: &str = "mkdir root; tar -xpf root.tar -C root --numeric-owner --exclude='./dev/*' --exclude=99mmdebstrap";

/// The host's settings that apt needs to reach the same mirrors from a new root.
const APT_SETTINGS: [&str; 4] = [
    "Acquire::http",
    "Acquire::https",
    "Acquire::Check-Date",
    "Acquire::Check-Valid-Until",
];

/// A read-only disk in the cache, built on first use. mmdebstrap gets `options`, and then `script`
/// makes the file `entry` of the folder `root`.
pub(crate) fn disk(stem: &str, title: &str, options: &[String], script: &str) -> Result<PathBuf> {
    let options: Vec<_> = (OPTIONS
        .into_iter()
        .chain(options.iter().map(String::as_str)))
    .collect();
    let script = format!("{UNPACK}\n{script}");
    let name = format!("{stem}-{}.img", cache::key((&options, &script)));
    Cache::locate()?.entry("disks", &name, title, |scratch, draft| {
        bootstrap(scratch, &options)?;
        make_disk(scratch, &script, draft)
    })
}

/// Installs Debian into `root.tar`.
fn bootstrap(scratch: &Scratch, options: &[&str]) -> Result<()> {
    let suite = host_suite()?;
    let sources = Apt::with_fresh_lists(scratch)?.debian_sources(&suite)?;
    let settings = run(
        scratch
            .tool("apt-config")?
            .args(["dump", "--no-empty"])
            .args(APT_SETTINGS),
        "apt",
    )?;

    // Without root, mmdebstrap works as other users, who may not be able to enter the cache.
    let work = Scratch::new(&std::env::temp_dir())?;
    fs::set_permissions(work.path(), Permissions::from_mode(0o1777))?;
    let mut command = work.tool("mmdebstrap")?;
    command
        .env("TMPDIR", work.path())
        .args(options)
        .args(
            String::from_utf8(settings)?
                .lines()
                .map(|line| format!("--aptopt={line}")),
        )
        .args(["--format=tar", &suite, "-"])
        .args(sources)
        .stdout(fs::File::create(scratch.path().join("root.tar"))?);
    let result = run(&mut command, "mmdebstrap").map(drop);
    if nix::unistd::geteuid().is_root() {
        return result;
    }
    result.context("without root this needs Debian's uidmap package and a range in /etc/subuid")
}

fn make_disk(scratch: &Scratch, script: &str, disk: &Path) -> Result<()> {
    // fakeroot carries the files' owners from tar to mkfs.ext4.
    let (shell, package, prefix): (_, _, &[_]) = if nix::unistd::geteuid().is_root() {
        ("sh", "dash", &[])
    } else {
        ("fakeroot", "fakeroot", &["sh"])
    };
    run(
        scratch.tool(shell)?.args(prefix).args(["-ec", script]),
        package,
    )?;
    Ok(fs::set_permissions(disk, Permissions::from_mode(0o444))?)
}

fn host_suite() -> Result<String> {
    let release = fs::read_to_string("/etc/os-release").context("cannot read /etc/os-release")?;
    let suite = release
        .lines()
        .find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    Ok(suite
        .context("/etc/os-release names no Debian release")?
        .trim_matches('"')
        .to_owned())
}
