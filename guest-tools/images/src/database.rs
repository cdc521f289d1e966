//! The image with Redis and PostgreSQL.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

use crate::apt::Apt;
use crate::cache::{self, Cache};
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

const BOOTSTRAP_OPTIONS: [&str; 7] = [
    "--variant=essential",
    "--include=redis-server,postgresql",
    // With nothing mounted in the tree, an interrupted build is safe to delete.
    "--skip=chroot/mount",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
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

/// The excluded file holds the host's proxy settings.
const MAKE_DISK: &str = "mkdir root && \
    tar -xpf root.tar -C root --numeric-owner --exclude='./dev/*' --exclude=99mmdebstrap && \
    mkfs.ext4 -q -O ^has_journal -E lazy_itable_init=0 -d root entry 4G";

/// The host's settings that apt needs to reach the same mirrors from a new root.
const APT_SETTINGS: [&str; 4] = [
    "Acquire::http",
    "Acquire::https",
    "Acquire::Check-Date",
    "Acquire::Check-Valid-Until",
];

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
    let name = format!("database-{}.ext4", cache::key((&options, MAKE_DISK)));
    let disk = Cache::locate()?.entry(
        "disks",
        &name,
        "the Redis and PostgreSQL disk",
        |scratch, draft| {
            bootstrap(scratch, &options)?;
            make_disk(scratch, draft)
        },
    )?;
    Ok(DatabaseImage {
        kernel,
        initrd,
        disk,
    })
}

/// Installs Debian and the databases into `root.tar`.
fn bootstrap(scratch: &Scratch, options: &[String]) -> Result<()> {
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

fn make_disk(scratch: &Scratch, disk: &Path) -> Result<()> {
    // fakeroot carries the files' owners from tar to mkfs.ext4.
    let (shell, package, prefix): (_, _, &[_]) = if nix::unistd::geteuid().is_root() {
        ("sh", "dash", &[])
    } else {
        ("fakeroot", "fakeroot", &["sh"])
    };
    run(
        scratch.tool(shell)?.args(prefix).args(["-c", MAKE_DISK]),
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
