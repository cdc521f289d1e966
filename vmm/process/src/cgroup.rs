//! A cgroup for a block's pager and VMMs, which keeps their memory out of swap.
//!
//! It sets no memory limit: the pager enforces the purchase, and the kernel would do so by killing.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use procfs_core::{FromRead, MountEntry, ProcessCGroups};

const PREFIX: &str = "bellows-";
/// The daemon's own cgroup, in one that was delegated to it.
const DAEMON_LEAF: &str = "daemon";

/// Removed when dropped, if its processes have ended.
pub struct Cgroup {
    path: PathBuf,
    procs: Arc<File>,
}

impl Cgroup {
    /// Makes a cgroup as close to this process's own as one can be.
    pub fn create() -> Result<Self> {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let (root, own) = locate_own()?;
        ensure!(
            lists_memory(&root.join("cgroup.controllers")),
            "cgroup v2 has no memory controller"
        );
        let parent = choose_parent(&root, &own)?;
        remove_abandoned(parent);

        let path = loop {
            let number = CREATED.fetch_add(1, Ordering::Relaxed);
            let path = parent.join(format!("{PREFIX}{}-{number}", std::process::id()));
            // An earlier daemon may have had this process id.
            if !path.exists() {
                break path;
            }
        };
        fs::create_dir(&path).with_context(|| format!("cannot create {path:?}"))?;
        let procs = fs::write(path.join("memory.swap.max"), "0")
            .and_then(|()| File::options().write(true).open(path.join("cgroup.procs")))
            .inspect_err(|_| drop(fs::remove_dir(&path)))
            .with_context(|| format!("cannot set memory.swap.max in {path:?}"))?;
        let cgroup = Self {
            path,
            procs: Arc::new(procs),
        };
        cgroup
            .try_out()
            .with_context(|| format!("cannot move a process into {:?}", cgroup.path))?;
        Ok(cgroup)
    }

    /// Opens one that an earlier daemon made.
    pub fn adopt(path: &Path) -> Result<Self> {
        // A restart of the service turns the controller off, and its own limit on swap holds instead.
        let _ = fs::write(path.with_file_name("cgroup.subtree_control"), "+memory")
            .and_then(|()| fs::write(path.join("memory.swap.max"), "0"));
        let procs = File::options().write(true).open(path.join("cgroup.procs"));
        Ok(Self {
            procs: Arc::new(procs.with_context(|| format!("cannot open {path:?}"))?),
            path: path.to_owned(),
        })
    }

    /// The right to create a cgroup is not the right to enter it.
    fn try_out(&self) -> std::io::Result<()> {
        let mut command = Command::new("/proc/self/exe");
        self.admit(command.arg("--version"));
        command.output().map(drop)
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has a command join the cgroup before it runs, so that all of its memory is charged there.
    pub fn admit(&self, command: &mut Command) {
        let procs = Arc::clone(&self.procs);
        // SAFETY: the hook makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || Ok(nix::unistd::write(&*procs, b"0").map(drop)?)) };
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // If this fails, the next cgroup that is made beside it clears it away.
        let _ = fs::remove_dir(&self.path);
    }
}

/// If systemd has delegated this process's cgroup, moves into a child of it. Only a cgroup with no
/// process of its own can give the blocks' cgroups a controller.
pub fn vacate_if_delegated() -> Result<()> {
    let Some((_, own)) = locate_own().ok().filter(|(_, own)| is_delegated(own)) else {
        return Ok(());
    };
    let leaf = own.join(DAEMON_LEAF);
    fs::create_dir_all(&leaf)
        .and_then(|()| fs::write(leaf.join("cgroup.procs"), "0"))
        .with_context(|| format!("cannot move into {leaf:?}"))
}

/// systemd marks the cgroup of a unit that has `Delegate=`.
fn is_delegated(dir: &Path) -> bool {
    let marks = ["trusted.delegate", "user.delegate"];
    (marks.iter()).any(|mark| xattr::get(dir, mark).is_ok_and(|value| value == Some(b"1".into())))
}

fn locate_own() -> Result<(PathBuf, PathBuf)> {
    let mounts = fs::read_to_string("/proc/self/mounts").context("cannot list mounts")?;
    let own = fs::read_to_string("/proc/self/cgroup").context("the kernel has no cgroups")?;
    locate(&mounts, &own).context("cgroup v2 is not mounted")
}

/// The root of the cgroup v2 hierarchy, and this process's cgroup in it.
fn locate(mounts: &str, own: &str) -> Option<(PathBuf, PathBuf)> {
    let mounts = Vec::<MountEntry>::from_read(mounts.as_bytes()).ok()?;
    let root = PathBuf::from(&mounts.iter().find(|it| it.fs_vfstype == "cgroup2")?.fs_file);
    let own = ProcessCGroups::from_read(own.as_bytes()).ok()?;
    let unified = own.into_iter().find(|it| it.hierarchy == 0)?;
    let own = root.join(unified.pathname.strip_prefix('/')?);
    Some((root, own))
}

fn lists_memory(file: &Path) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.split_whitespace().any(|word| word == "memory"))
}

/// The nearest cgroup whose children can have the memory controller. One with processes of its own
/// cannot, so this is usually a step up; but never up out of a limit that was put on us, or out of
/// what was delegated to us.
fn choose_parent<'a>(root: &Path, own: &'a Path) -> Result<&'a Path> {
    for dir in own.ancestors().take_while(|dir| dir.starts_with(root)) {
        let control = dir.join("cgroup.subtree_control");
        if lists_memory(&control) || fs::write(&control, "+memory").is_ok() {
            return Ok(dir);
        }
        let limited =
            fs::read_to_string(dir.join("memory.max")).is_ok_and(|max| max.trim() != "max");
        ensure!(
            !limited,
            "a new cgroup would escape the memory limit of {dir:?}"
        );
        ensure!(
            !is_delegated(dir),
            "cannot enable the memory controller in {dir:?}"
        );
    }
    bail!("may not enable the memory controller in {own:?} or above")
}

/// Whether a process, and so all that it starts, is kept out of swap.
pub fn cannot_swap(pid: u32) -> bool {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let own = read(&format!("/proc/{pid}/cgroup"));
    locate(&read("/proc/self/mounts"), &own).is_some_and(|(root, own)| {
        let mut dirs = own.ancestors().take_while(|dir| dir.starts_with(&root));
        dirs.any(|dir| {
            fs::read_to_string(dir.join("memory.swap.max")).is_ok_and(|max| max.trim() == "0")
        })
    })
}

/// Removes the cgroups of supervisors that were killed. One that still has processes stays.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let rest = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        let owner = rest.and_then(|rest| rest.split_once('-')?.0.parse::<u32>().ok());
        if owner.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unified_hierarchy_is_found_beside_version_1() {
        let mounts = "cgroup /sys/fs/cgroup/cpu cgroup rw 0 0\ncgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n";
        let (root, own) = locate(mounts, "1:cpu:/a\n0::/b.slice/c\n").unwrap();
        assert_eq!(
            (root.to_str(), own.to_str()),
            (
                Some("/sys/fs/cgroup/unified"),
                Some("/sys/fs/cgroup/unified/b.slice/c")
            )
        );
        assert_eq!(locate("cgroup /c cgroup rw 0 0\n", "0::/\n"), None);
    }

    #[test]
    fn the_parent_is_the_nearest_that_works_and_inside_any_limit() {
        let root = tempfile::tempdir().unwrap();
        let (slice, own) = (root.path().join("slice"), root.path().join("slice/own"));
        // A directory in its place refuses the write, as a cgroup with processes does.
        fs::create_dir_all(own.join("cgroup.subtree_control")).unwrap();
        fs::write(slice.join("cgroup.subtree_control"), "cpu memory\n").unwrap();
        assert_eq!(choose_parent(root.path(), &own).unwrap(), slice);
        fs::write(own.join("memory.max"), "1073741824\n").unwrap();
        assert!(
            choose_parent(root.path(), &own)
                .unwrap_err()
                .to_string()
                .contains("escape")
        );
    }
}
