//! The host's and a process's settings for transparent huge pages.

use std::{fs, io};

use nix::errno::Errno;

const SETTINGS: &str = "/sys/kernel/mm/transparent_hugepage";
/// `PR_THP_DISABLE_EXCEPT_ADVISED`, which Linux 6.18 has and libc lacks.
pub(crate) const EXCEPT_ADVISED: libc::c_ulong = 1 << 1;

/// The word in brackets in one of the host's settings, such as `never`.
pub fn setting(name: &str) -> io::Result<String> {
    let choices = fs::read_to_string(format!("{SETTINGS}/{name}"))?;
    let chosen = choices.split(['[', ']']).nth(1);
    Ok(chosen.unwrap_or_default().to_owned())
}

/// The first setting, if any, under which the kernel makes huge pages of shared memory unasked, or
/// refuses them. It is given as its file and its value. One that cannot be read may be such a setting.
pub fn shared_memory_override() -> Option<(String, String)> {
    let names = ["shmem_enabled", "hugepages-2048kB/shmem_enabled"];
    names.into_iter().find_map(|name| {
        let value = match setting(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && name != names[0] => None,
            value => Some(value.unwrap_or_else(|_| "unreadable".to_owned())),
        };
        let value = value.filter(|value| value != "never" && value != "inherit")?;
        Some((format!("{SETTINGS}/{name}"), value))
    })
}

/// Undoes the ban of [`prepare_for_guest_memory`](crate::child::prepare_for_guest_memory). Where the
/// kernel can tell them apart, it stays for memory that nobody asks huge pages for, which would only
/// bloat. Safe between fork and exec.
pub fn allow() -> io::Result<()> {
    let zero: libc::c_ulong = 0;
    // SAFETY: the call takes only integers.
    let set = unsafe {
        libc::prctl(
            libc::PR_SET_THP_DISABLE,
            zero + 1,
            EXCEPT_ADVISED,
            zero,
            zero,
        )
    };
    Ok((Errno::result(set).map(drop)).or_else(|_| nix::sys::prctl::set_thp_disable(false))?)
}
