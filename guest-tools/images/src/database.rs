//! The image with Redis and PostgreSQL.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

use crate::bootstrap;
use crate::scratch::{Scratch, run};
use crate::{DEFAULT_KERNEL_PACKAGE, Image, Initramfs, Kernel};

/// Each script's path in the guest, and its text.
macro_rules! scripts {
    ($($name:literal),+) => {
        [$((concat!("/bin/", $name), include_str!(concat!("../guest/database/", $name, ".sh")))),+]
    };
}

/// The scripts are in the initrd, so that changing one does not rebuild the disk.
const SCRIPTS: [(&str, &str); 6] = scripts![
    "redis-start",
    "redis-load",
    "redis-digest",
    "postgres-start",
    "postgres-load",
    "postgres-scan"
];

const BOOTSTRAP_OPTIONS: [&str; 3] = [
    "--include=redis-server,postgresql",
    concat!(
        r#"--essential-hook=mkdir -p "$1/etc/postgresql-common/createcluster.d" && "#,
        r#"echo create_main_cluster=false >"$1/etc/postgresql-common/createcluster.d/none.conf""#,
    ),
    // initdb takes a second here and far longer in an emulated guest.
    concat!(
        r#"--customize-hook=chroot "$1" su postgres -c "#,
        r#"'/usr/lib/postgresql/*/bin/initdb --no-sync --no-locale /var/lib/postgresql/data'"#,
    ),
];

const MAKE_DISK: &str = "mkfs.ext4 -q -O ^has_journal -E lazy_itable_init=0 -d root entry 4G";

/// A guest with Redis and PostgreSQL. Boot it with a copy of its disk and `bellows.root=/dev/vda`.
#[derive(Clone, Debug)]
pub struct DatabaseImage {
    /// The kernel, a bzImage.
    pub kernel: PathBuf,
    /// The initramfs.
    pub initrd: PathBuf,
    disk: PathBuf,
}

impl DatabaseImage {
    /// Writes a sparse copy of the raw root disk to `path`, replacing any file there.
    pub fn copy_disk_to(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path::absolute(path)?;
        let copy = || -> Result<()> {
            let scratch = Scratch::new(path.parent().context("it has no parent folder")?)?;
            let options = ["--reflink=auto", "--sparse=always", "--no-preserve=mode"];
            run(
                scratch
                    .tool("cp")?
                    .args(options)
                    .arg(&self.disk)
                    .arg("disk"),
                "coreutils",
            )?;
            Ok(fs::rename(scratch.path().join("disk"), &path)?)
        };
        copy().with_context(|| format!("cannot copy the database disk to {}", path.display()))
    }
}

/// The default image with a root disk of the host's Debian release, built on first use.
pub fn database_image() -> Result<DatabaseImage> {
    build(&[])
}

/// The same with more of Debian's `packages`, and with what a shell `script` makes of the disk.
/// The script runs once, on the host's CPU, with the disk as its root.
pub fn database_image_with(packages: &[&str], script: &str) -> Result<DatabaseImage> {
    let quoted = script.replace('\'', r"'\''");
    build(&[
        format!("--include={}", packages.join(",")),
        format!(r#"--customize-hook=chroot "$1" sh -ec '{quoted}'"#),
    ])
}

fn build(more_options: &[String]) -> Result<DatabaseImage> {
    let options = BOOTSTRAP_OPTIONS.map(str::to_owned);
    let options = [&options, more_options].concat();
    let recipe = Initramfs::new(&Kernel::from_package(DEFAULT_KERNEL_PACKAGE)?);
    let Image { kernel, initrd } = SCRIPTS
        .into_iter()
        .fold(recipe, |recipe, (path, script)| {
            recipe.file(path, 0o755, script)
        })
        .build()?;
    let disk = bootstrap::disk(
        "database",
        "the Redis and PostgreSQL disk",
        &options,
        MAKE_DISK,
    )?;
    Ok(DatabaseImage {
        kernel,
        initrd,
        disk,
    })
}
