//! Facts about the host that decide how a VM is run.

use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};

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

/// The resident memory of processes that run one program, apart from shared memory, where guest RAM
/// and the store live. The host has one copy of the program, so that counts once.
pub(crate) fn overhead_bytes(pids: &[u32]) -> Option<u64> {
    let (mut private, mut code) = (0, 0);
    for pid in pids {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        private += bytes_field(&status, "RssAnon:")? + bytes_field(&status, "VmPTE:")?;
        code = code.max(bytes_field(&status, "RssFile:")?);
    }
    Some(private + code)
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
        assert!(overhead_bytes(&[std::process::id()]).unwrap() > 0);
    }
}
