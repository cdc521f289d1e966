//! Whether a virtio-fs device is served by virtiofsd, the only back end that Bellows attaches to.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::findings::Findings;

pub const NAME: &str = "virtiofsd";
/// The flags of a listening socket in `/proc/net/unix`.
const LISTENING: &[u8] = b"00010000";

/// Refuses a device that `other` serves in virtiofsd's place.
pub fn judge(device: impl Display, other: Option<String>, findings: &mut Findings) {
    match other {
        Some(program) => findings.refuse(
            device,
            format!("is served by {program}, which Bellows cannot attach to"),
            format!("serve it with a program named {NAME}"),
        ),
        None => findings.change(format_args!(
            "{device} has Bellows attach to its {NAME}, which maps the guest's RAM too"
        )),
    }
}

/// The name of a program that listens at `path`, unless virtiofsd does too or none can be seen.
/// Whoever made the socket for virtiofsd may still hold it. This does not connect, since virtiofsd
/// serves only its first client.
pub fn other_at(path: &Path) -> Option<String> {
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
    let is_served = names.iter().any(|name| name == NAME);
    names.into_iter().next_back().filter(|_| !is_served)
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
