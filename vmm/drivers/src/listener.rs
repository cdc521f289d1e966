//! Which program listens on a Unix socket, found without connecting to it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The flags of a listening socket in `/proc/net/unix`.
const LISTENING: &[u8] = b"00010000";

/// The name of a program that listens at `path`, unless `wanted` does too or none can be seen.
/// Whoever made the socket for `wanted` may still hold it.
pub fn other_than(wanted: &str, path: &Path) -> Option<String> {
    let sockets = sockets_at(&path.canonicalize().ok()?);
    if sockets.is_empty() {
        return None;
    }
    let holds_one = |process: &PathBuf| {
        let files = fs::read_dir(process.join("fd")).into_iter().flatten();
        let mut targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        targets.any(|target| sockets.contains(&target))
    };
    let entries = fs::read_dir("/proc").ok()?.flatten();
    let processes = entries.filter(|it| it.file_name().as_bytes().iter().all(u8::is_ascii_digit));
    let names: Vec<_> = (processes.map(|it| it.path()).filter(holds_one))
        .filter_map(|process| fs::read(process.join("comm")).ok())
        .map(|name| String::from_utf8_lossy(name.trim_ascii_end()).into_owned())
        .collect();
    let is_wanted = names.iter().any(|name| name == wanted);
    names.into_iter().next_back().filter(|_| !is_wanted)
}

/// The listeners that were bound to this path, each as a link in `/proc/PID/fd` names it.
/// procfs-core leaves out the flags, and cuts a path at its first space.
fn sockets_at(path: &Path) -> Vec<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let listener = |row: &[u8]| {
        let (fields, bound) = row.split_at(row.iter().position(|&byte| byte == b'/')?);
        let fields = fields.split(|&byte| byte == b' ');
        let fields: Vec<_> = fields.filter(|field| !field.is_empty()).collect();
        let [_, _, _, LISTENING, _, _, inode] = fields[..] else {
            return None;
        };
        let bound = Path::new(OsStr::from_bytes(bound));
        let is_it = bound.file_name() == path.file_name() && bound.canonicalize().ok()? == path;
        is_it.then(|| format!("socket:[{}]", inode.escape_ascii()).into())
    };
    let rows = table.split(|&byte| byte == b'\n');
    rows.filter_map(listener).collect()
}
