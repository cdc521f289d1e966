//! `bellows doctor`. Where it can, it tries the real thing instead of reading a setting.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellows_api::{Size, VmmChoice};
use bellows_drivers::{Needs, hardware_kvm, probe, select};
use bellows_pager::AddressSpace;
use bellows_policy::Objectives;
use bellows_process::cgroup::{self, Cgroup};
use bellows_process::trace::TraceError;
use bellows_runtime::{Program, check_spill_dir};
use procfs_core::{FromRead, Meminfo};
use rustix::thread::{CapabilitySet, capabilities};

use super::machine::DEFAULT_SPILL_DIR;
use super::progress::print;

const MIN_KERNEL: (u32, u32) = (6, 1);
/// The first with `--no-shutdown`.
const MIN_CLOUD_HYPERVISOR: u32 = 52;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The spill directory to check
    #[arg(long, value_name = "DIR", default_value = DEFAULT_SPILL_DIR)]
    spill_dir: PathBuf,
}

/// The text of a `Warn` or a `Fail` says how to fix it.
#[derive(Debug, PartialEq)]
enum Finding {
    Ok(String),
    /// VMs run, but less well than they could.
    Warn(String),
    /// No VM can run.
    Fail(String),
    /// Something else failed first.
    Unknown(String),
}

pub(super) fn run(args: &Args) -> Result<()> {
    let system = nix::sys::utsname::uname()?;
    let release = system.release().to_string_lossy();
    let (ptrace, userfaultfd) = traced_launch();
    let swap_bytes = Meminfo::from_file("/proc/meminfo").map_or(0, |memory| memory.swap_total);
    let findings = [
        ("kernel", kernel(&release)),
        ("ptrace", ptrace),
        ("userfaultfd", userfaultfd),
        ("KVM", kvm()),
        ("swap", swap(swap_bytes, shield)),
        ("tracking", tracking()),
        ("pinned pages", pinned_pages()),
        ("huge pages", huge_pages()),
        ("spill", spill(&args.spill_dir)),
        ("QEMU", qemu()),
        ("Cloud Hypervisor", cloud_hypervisor()),
        ("Firecracker", firecracker()),
    ];
    let mut failed = Vec::new();
    for (subject, finding) in findings {
        let (label, text) = match finding {
            Finding::Ok(text) => ("ok", text),
            Finding::Warn(text) => ("warn", text),
            Finding::Unknown(text) => ("?", text),
            Finding::Fail(text) => {
                failed.push(subject);
                ("FAIL", text)
            }
        };
        print(&format!("{label:<5} {subject:<16} {text}\n"));
    }
    ensure!(
        failed.is_empty(),
        "this host cannot run VMs until you fix: {}",
        failed.join(", ")
    );
    Ok(())
}

fn kernel(release: &str) -> Finding {
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|n| n.parse().ok());
    let (major, minor) = MIN_KERNEL;
    match numbers.next().zip(numbers.next()) {
        Some(version) if version >= MIN_KERNEL => Finding::Ok(format!("Linux {release}")),
        _ => Finding::Fail(format!(
            "Linux {release}; upgrade to {major}.{minor} or later"
        )),
    }
}

/// Starts a program as a VMM is started, and returns the findings on ptrace and on userfaultfd.
fn traced_launch() -> (Finding, Finding) {
    let traced = || Finding::Ok("a VMM can be started traced".into());
    let handshake = probe(|pid, userfaultfd| {
        AddressSpace::new(pid, userfaultfd)?;
        Ok(())
    });
    let Err(error) = handshake else {
        let faults = "missing and write-protect faults on shared memory";
        return (traced(), Finding::Ok(faults.into()));
    };
    let failure = Finding::Fail(format!("{error:#}"));
    let untried = Finding::Unknown("cannot be tried until ptrace works".into());
    match error.downcast_ref() {
        Some(TraceError::UserfaultfdDenied(_)) | None => (traced(), failure),
        Some(_) => (failure, untried),
    }
}

fn huge_pages() -> Finding {
    let flags = || std::fs::File::open("/proc/kpageflags").context("cannot open /proc/kpageflags");
    let tried = (bellows_pager::huge_pages().map_err(Into::into))
        .and_then(|()| flags())
        .and_then(|_| match pinned_pages() {
            Finding::Ok(_) => Ok(()),
            _ => Err(anyhow!("they need the test for pinned pages")),
        });
    match tried {
        Ok(()) => Finding::Ok("memory that fits or is hot stays on 2 MiB pages".into()),
        Err(error) => Finding::Warn(format!(
            "guests run on 4 KiB pages, which is slower: {error:#}"
        )),
    }
}

fn kvm() -> Finding {
    match hardware_kvm() {
        Ok(()) => Finding::Ok("hardware virtualization through /dev/kvm".into()),
        Err(error) => Finding::Warn(format!(
            "{error:#}, so guests are emulated; turn on VT-x or AMD-V (in a VM, nested \
             virtualization), load kvm_intel or kvm_amd, and join the kvm group"
        )),
    }
}

/// Succeeds if VMs would be kept out of swap.
fn shield() -> Result<()> {
    if cgroup::cannot_swap(std::process::id()) {
        Ok(())
    } else {
        Cgroup::create().map(drop)
    }
}

fn swap(bytes: u64, shield: impl FnOnce() -> Result<()>) -> Finding {
    if bytes == 0 {
        return Finding::Ok("none".into());
    }
    let size = Size(bytes);
    match shield() {
        Ok(()) => Finding::Ok(format!("{size} is on, and a cgroup keeps VMs out of it")),
        Err(error) => Finding::Warn(format!(
            "{size} is on and {error:#}, so guest pages can reach it and access tracking cannot \
             see reads; run as root on cgroup v2, or run swapoff -a"
        )),
    }
}

fn tracking() -> Finding {
    if capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_NICE)) {
        Finding::Ok("CAP_SYS_NICE lets the pager see reads".into())
    } else {
        Finding::Warn("the pager sees only writes; run as root, or with CAP_SYS_NICE".into())
    }
}

fn pinned_pages() -> Finding {
    let try_out = || -> Result<()> {
        let program = Program::open("/proc/self/exe".as_ref())?;
        Ok(program.spawn(Objectives::new(0), None)?.pin_test()?)
    };
    match try_out() {
        Ok(()) => Finding::Ok("they stay in RAM, so disks may use O_DIRECT".into()),
        Err(error) => Finding::Warn(format!(
            "{error:#}; only the built-in VMM may use O_DIRECT, and a disk on FUSE with \
             direct_io is unsafe; run as root, on a kernel with CONFIG_NUMA and CONFIG_MIGRATION"
        )),
    }
}

fn spill(dir: &Path) -> Finding {
    match check_spill_dir(dir) {
        Ok(()) => Finding::Ok(format!("{dir:?} takes unlinked O_DIRECT files")),
        Err(error) => Finding::Fail(error.to_string()),
    }
}

/// Only a host without hardware KVM depends on QEMU.
fn qemu() -> Finding {
    match version(VmmChoice::Qemu) {
        Ok(text) => Finding::Ok(text),
        Err(error) if hardware_kvm().is_ok() => {
            Finding::Warn(format!("{error:#}; only --vmm qemu needs it"))
        }
        Err(error) => Finding::Fail(format!("{error:#}")),
    }
}

fn cloud_hypervisor() -> Finding {
    version(VmmChoice::CloudHypervisor).map_or_else(
        |error| Finding::Warn(format!("{error:#}")),
        judge_cloud_hypervisor,
    )
}

fn firecracker() -> Finding {
    version(VmmChoice::Firecracker)
        .map_or_else(|error| Finding::Warn(format!("{error:#}")), Finding::Ok)
}

/// `text` ends in the likes of `cloud-hypervisor v52.0.0`.
fn judge_cloud_hypervisor(text: String) -> Finding {
    let word = text.rsplit(' ').next().unwrap_or_default();
    let major = word.trim_start_matches('v').split('.').next();
    match major.and_then(|major| major.parse::<u32>().ok()) {
        Some(MIN_CLOUD_HYPERVISOR..) => Finding::Ok(text),
        _ => Finding::Warn(format!(
            "{text}; --vmm cloud-hypervisor needs v{MIN_CLOUD_HYPERVISOR} or later, for --no-shutdown"
        )),
    }
}

fn version(vmm: VmmChoice) -> Result<String> {
    let program = select(vmm, Needs::AnyKvm)?.program();
    let output = Command::new(&program).arg("--version").output();
    let answer = output.ok().filter(|output| output.status.success());
    let text = answer.map_or(Vec::new(), |output| output.stdout);
    match String::from_utf8_lossy(&text).lines().next() {
        Some(version) => Ok(format!("{program:?}, {version}")),
        None => bail!("{program:?} does not answer --version; reinstall it"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        for release in ["6.1.0-18-amd64", "6.12.3", "7.0-rc1", "10.0"] {
            assert!(matches!(kernel(release), Finding::Ok(_)), "{release}");
        }
        for release in ["5.15.0", "6.0.19", "odd"] {
            assert!(matches!(kernel(release), Finding::Fail(_)), "{release}");
        }
    }

    #[test]
    fn cloud_hypervisor_needs_no_shutdown() {
        let judge =
            |version| judge_cloud_hypervisor(format!("\"/v9\", cloud-hypervisor {version}"));
        for version in ["v52.0", "v53.0-412-gae44c29", "v100.0.0"] {
            assert!(matches!(judge(version), Finding::Ok(_)), "{version}");
        }
        for version in ["v51.2", "v9.0", "odd"] {
            assert!(matches!(judge(version), Finding::Warn(text) if text.contains("v52")));
        }
    }

    #[test]
    fn swap_is_a_warning_with_a_fix() {
        let no_cgroup = || bail!("no cgroup");
        assert!(matches!(swap(0, no_cgroup), Finding::Ok(_)));
        assert!(matches!(swap(1 << 20, || Ok(())), Finding::Ok(_)));
        assert!(
            matches!(swap(1 << 20, no_cgroup), Finding::Warn(text) if text.contains("swapoff"))
        );
    }
}
