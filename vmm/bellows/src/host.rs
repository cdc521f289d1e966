//! Facts about the host that decide how a VM is run.

use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bellows_policy::PAGE_BYTES;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, access};

/// More than the start of a VM has open at any time.
const DESCRIPTORS_TO_START: u64 = 64;

/// Succeeds if KVM can run a stock kernel here, and otherwise says why not.
pub(crate) fn hardware_kvm() -> Result<()> {
    // Some hosts have a /dev/kvm with no hardware behind it, on which stock Linux does not boot.
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    ensure!(
        has_virtualization_flag(&cpuinfo),
        "the CPU has no vmx or svm flag"
    );
    any_kvm()
}

/// Succeeds if there is a KVM, with hardware behind it or not.
pub(crate) fn any_kvm() -> Result<()> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .open("/dev/kvm")
        .context("cannot open /dev/kvm")?;
    Ok(())
}

fn has_virtualization_flag(cpuinfo: &str) -> bool {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags"));
    flags
        .unwrap_or_default()
        .split_whitespace()
        .any(|flag| flag == "vmx" || flag == "svm")
}

/// Finds a program: the one that `variable` names if it is set, else `name` on `PATH`.
pub(crate) fn find_program(name: &str, variable: &str) -> Result<PathBuf> {
    if let Some(path) = std::env::var_os(variable).filter(|value| !value.is_empty()) {
        let path = std::path::absolute(path)?;
        ensure!(
            is_executable(&path),
            "{variable} names {path:?}, which is not an executable file"
        );
        return Ok(path);
    }
    on_path(name.as_ref())
        .with_context(|| format!("{name} is not on PATH, and {variable} is not set"))
}

/// Finds the program that a shell would run for `name`.
pub(crate) fn resolve_program(name: &OsStr) -> Result<PathBuf> {
    if !name.as_encoded_bytes().contains(&b'/') {
        return on_path(name).with_context(|| format!("{name:?} is not on PATH"));
    }
    ensure!(
        is_executable(name.as_ref()),
        "{name:?} is not an executable file"
    );
    Ok(name.into())
}

fn on_path(name: &OsStr) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .filter_map(|dir| std::path::absolute(dir.join(name)).ok())
        .find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// A process's resident memory, apart from shared memory, where guest RAM and the store live.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    /// Its heap, stacks and page tables.
    pub private: u64,
    /// Its program and libraries.
    pub code: u64,
}

impl Footprint {
    /// There is none once the process has begun to exit.
    pub fn of(pid: u32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        Some(Self {
            private: bytes_field(&status, "RssAnon:")? + bytes_field(&status, "VmPTE:")?,
            code: bytes_field(&status, "RssFile:")?,
        })
    }
}

/// The most that the host's kernel takes in tables for a guest's memory. For each page, KVM has 10
/// bytes and a little in its slot's arrays, and once it is touched the VMM's page tables and KVM's
/// have 8 each.
pub(crate) fn kernel_table_bytes(memory_bytes: u64) -> u64 {
    (memory_bytes / PAGE_BYTES * 27).next_multiple_of(PAGE_BYTES)
}

/// The limit on this process's descriptors, if too few are left to start a VM.
pub(crate) fn exhausted_file_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    let open = fs::read_dir("/proc/self/fd").map_or(limit, |entries| entries.count() as u64);
    (open + DESCRIPTORS_TO_START > limit).then_some(limit)
}

/// Reads a `Key: 123 kB` line of a file in `/proc`.
pub(crate) fn bytes_field(text: &str, key: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_flags_mean_hardware_support() {
        assert!(has_virtualization_flag(
            "model\t: 1\nflags\t: fpu svm sse\n"
        ));
        assert!(has_virtualization_flag("flags\t: vmx\n"));
        assert!(!has_virtualization_flag(
            "model name\t: svm\nflags\t: fpu svm_lock\n"
        ));
    }

    #[test]
    fn proc_fields_are_read_in_bytes() {
        assert_eq!(
            bytes_field("A:\t1 kB\nRssAnon:\t  12 kB\n", "RssAnon:"),
            Some(12 * 1024)
        );
        assert!(Footprint::of(std::process::id()).unwrap().private > 0);
    }

    #[test]
    fn the_kernels_tables_cover_what_large_guests_were_seen_to_take() {
        for (gib, slot_mib) in [(64, 161), (512, 1286)] {
            let seen = (slot_mib + 4 * gib) << 20;
            assert!((seen..seen * 11 / 10).contains(&kernel_table_bytes(gib << 30)));
        }
    }
}
