//! Facts about the host that decide how a VM is run.

use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use procfs_core::{CpuInfo, FromRead};
use which::which;

/// Succeeds if KVM can run a stock kernel here, and otherwise says why not.
pub fn hardware_kvm() -> Result<()> {
    // Some hosts have a /dev/kvm with no hardware behind it, on which stock Linux does not boot.
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    ensure!(
        has_virtualization_flag(&cpuinfo),
        "the CPU has no vmx or svm flag"
    );
    any_kvm()
}

/// Succeeds if there is a KVM, with hardware behind it or not.
pub fn any_kvm() -> Result<()> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .open("/dev/kvm")
        .context("cannot open /dev/kvm")?;
    Ok(())
}

fn has_virtualization_flag(cpuinfo: &str) -> bool {
    let cpus = CpuInfo::from_read(cpuinfo.as_bytes());
    cpus.is_ok_and(|cpus| (cpus.flags(0).iter().flatten()).any(|it| ["vmx", "svm"].contains(it)))
}

/// Finds a program: the one that `variable` names if it is set, else `name` on `PATH`.
pub fn find_program(name: &str, variable: &str) -> Result<PathBuf> {
    if let Some(path) = std::env::var_os(variable).filter(|value| !value.is_empty()) {
        let path = std::path::absolute(path)?;
        return (which(&path).ok()).with_context(|| {
            format!("{variable} names {path:?}, which is not an executable file")
        });
    }
    (which(name).ok()).with_context(|| format!("{name} is not on PATH, and {variable} is not set"))
}

/// Finds the program that a shell would run for `name`.
pub fn resolve_program(name: &OsStr) -> Result<PathBuf> {
    (which(name).ok()).with_context(|| match name.as_encoded_bytes().contains(&b'/') {
        true => format!("{name:?} is not an executable file"),
        false => format!("{name:?} is not on PATH"),
    })
}

#[cfg(test)]
mod tests {
    fn has_virtualization_flag(cpu: &str) -> bool {
        super::has_virtualization_flag(&format!("processor\t: 0\n{cpu}"))
    }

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
}
