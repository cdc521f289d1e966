//! Whether a wrapped Cloud Hypervisor's RAM can be made shared.
//!
//! Only in shared RAM does it punch holes for its balloon. But it also calls `fstat` on such RAM when it
//! migrates. glibc 2.33 to 2.38 make that a call which its own seccomp filter kills it for.

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub const CANNOT_SHARE: &str = "this build of Cloud Hypervisor dies if it migrates shared memory, so \
    the RAM is left as it is, and the balloon may free only pages that are out of RAM; use its static \
    build, or set shared=on for a VM that never migrates";

/// Where a program names the libraries that it needs.
const HEAD_BYTES: u64 = 1 << 20;

/// Whether `program` outlives a migration of shared RAM on this host.
pub fn is_safe(program: &Path) -> bool {
    let mut head = Vec::new();
    // Running it will say what is wrong with one that cannot be read.
    let _ = File::open(program).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
    is_safe_with(&head, glibc_version())
}

#[cfg(target_env = "gnu")]
fn glibc_version() -> &'static str {
    // SAFETY: glibc returns a constant string.
    let version = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
    version.to_str().unwrap_or_default()
}

/// It is not known, so it is taken for one of those.
#[cfg(not(target_env = "gnu"))]
fn glibc_version() -> &'static str {
    "2.36"
}

fn is_safe_with(head: &[u8], glibc: &str) -> bool {
    let minor = glibc.split('.').nth(1).and_then(|it| it.parse().ok());
    !matches!(minor, Some(33..=38)) || !head.windows(9).any(|it| it == b"libc.so.6")
}

/// The value of `--memory` or `--memory-zone`, for RAM that is shared. That rules out merging it.
pub fn shared(value: &str) -> String {
    let is_kept = |part: &&str| {
        !["", "shared", "mergeable"].contains(&part.split('=').next().unwrap_or_default().trim())
    };
    let parts = value.split(',').filter(is_kept).chain(["shared=on"]);
    parts.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::is_safe_with;

    #[test]
    fn only_a_dynamic_build_on_such_a_glibc_is_unsafe() {
        let versions = ["2.31", "2.36", "2.41"];
        assert_eq!(
            versions.map(|it| is_safe_with(b"\0libc.so.6\0", it)),
            [true, false, true]
        );
        assert!(is_safe_with(b"static", "2.36"));
    }
}
