//! Whether Bellows' own memory can stand in for the file that a backend names.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, absolute};

use nix::sys::statfs::{HUGETLBFS_MAGIC, statfs};
use procfs_core::FromRead;
use procfs_core::process::MountInfos;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use crate::findings::HUGE_PAGES;

pub const PERSISTENT: &str = "puts guest RAM in a device or in persistent memory, which Bellows \
    cannot page";
pub const USE_RAM: &str = "use ordinary memory, with memory-backend-ram or -m alone";

/// Why it cannot, and the fix. It can if the guest would have started with zeros in ordinary pages.
pub fn objection(path: &Path) -> Option<(String, &'static str)> {
    let whole = absolute(path).unwrap_or_default();
    // QEMU would create a file that is absent.
    let nearest = whole.ancestors().find(|path| path.exists());
    let nearest = nearest.unwrap_or(path);
    if statfs(nearest).is_ok_and(|it| it.filesystem_type() == HUGETLBFS_MAGIC) {
        return Some((HUGE_PAGES.into(), USE_RAM));
    }
    if is_dax(nearest) {
        return Some((PERSISTENT.into(), USE_RAM));
    }
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => Some((
            format!("names {path:?}, which cannot be examined: {error}"),
            "check the path",
        )),
        Ok(file) if file.is_dir() || file.is_file() && file.len() == 0 => None,
        Ok(file) if file.is_file() => Some((
            format!("names {path:?}, which holds data that the guest would not see"),
            "delete the file if it is left from an earlier run, or name a directory",
        )),
        Ok(_) => Some((PERSISTENT.into(), USE_RAM)),
    }
}

/// Whether the file, or a new one in this directory, is mapped straight from persistent memory.
fn is_dax(path: &Path) -> bool {
    let Ok(file) = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID) else {
        return false;
    };
    let mounts = MountInfos::from_file("/proc/self/mountinfo");
    let mut mounts = mounts.into_iter().flatten();
    let mount = mounts.find(|mount| u64::try_from(mount.mnt_id) == Ok(file.stx_mnt_id));
    let option = mount.and_then(|mut mount| mount.super_options.remove("dax"));
    file.stx_attributes.contains(StatxAttributes::DAX)
        || option.is_some_and(|mode| matches!(mode.as_deref(), None | Some("always")))
}
