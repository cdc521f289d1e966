//! Runs `cargo test`, and ends with what was skipped or failed, and why. A skip fails the run unless
//! this machine really lacks what its reason names, which is found out without asking the product.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{installed, is_full_run, qemu_major, rust_vmm};
use procfs_core::FromRead;
use procfs_core::process::Status;

const CAP_SYS_ADMIN: u32 = 21;
const CAP_SYS_NICE: u32 = 23;
/// How much of a failure's report is repeated, with its heading.
const FAILURE_LINES: usize = 4;

/// Words of a reason, and whether that reason holds here.
type Excuse = (&'static str, fn() -> bool);

const EXCUSES: &[Excuse] = &[
    ("`make test-full` runs it", || !is_full_run()),
    ("/dev/kvm", || lacks_device("/dev/kvm")),
    ("/dev/fuse", || lacks_device("/dev/fuse")),
    ("/dev/net/tun", || lacks_device("/dev/net/tun")),
    ("loop device", || lacks_device("/dev/loop-control")),
    ("no vmx or svm flag", lacks_virtualization),
    ("nested state", lacks_virtualization),
    ("cloud-hypervisor is not on PATH", || {
        rust_vmm("cloud-hypervisor").is_err()
    }),
    ("firecracker is not on PATH", || {
        rust_vmm("firecracker").is_err()
    }),
    ("jailer is not on PATH", || installed("jailer").is_err()),
    ("nomad is not on PATH", || installed("nomad").is_err()),
    ("virtiofsd is not on PATH", || {
        installed("virtiofsd").is_err()
    }),
    ("systemctl is not on PATH", || {
        installed("systemctl").is_err()
    }),
    ("needs QEMU 9", || qemu_major().is_ok_and(|major| major < 9)),
    ("this Debian release has no Linux", || {
        !read("/etc/debian_version").starts_with("12.")
    }),
    ("swap", || read("/proc/swaps").lines().count() > 1),
    ("no cgroup", || {
        !has_word("/sys/fs/cgroup/cgroup.controllers", "memory")
    }),
    ("namespace", || lacks_capability(CAP_SYS_ADMIN)),
    ("CAP_SYS_ADMIN", || lacks_capability(CAP_SYS_ADMIN)),
    ("CAP_SYS_NICE", || lacks_capability(CAP_SYS_NICE)),
    ("CONFIG_NUMA", || {
        !Path::new("/sys/devices/system/node").exists()
    }),
    ("userfaultfd is denied", || lacks_device("/dev/userfaultfd")),
    ("ptrace is denied", || {
        has_word("/proc/sys/kernel/yama/ptrace_scope", "3")
    }),
];

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn has_word(path: &str, wanted: &str) -> bool {
    read(path).split_whitespace().any(|word| word == wanted)
}

/// The tests run as root, even if this program does not.
fn lacks_device(path: &str) -> bool {
    let is_root = nix::unistd::geteuid().is_root();
    fs::File::open(path).is_err_and(|error| is_root || error.kind() != ErrorKind::PermissionDenied)
}

fn lacks_virtualization() -> bool {
    !has_word("/proc/cpuinfo", "vmx") && !has_word("/proc/cpuinfo", "svm")
}

fn lacks_capability(number: u32) -> bool {
    let mask = Status::from_file("/proc/self/status").map_or(None, |status| status.capbnd);
    mask.is_some_and(|mask| mask >> number & 1 == 0)
}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    ignored: usize,
    /// Suites that began and gave no result, as when a test aborts its process.
    unfinished: usize,
    /// The tests that were skipped for each reason.
    skips: BTreeMap<String, Vec<String>>,
    /// The start of each failure's report, and how many lines the latest may still add.
    failures: Vec<String>,
    lines_wanted: usize,
}

impl Tally {
    fn read(&mut self, line: &str) {
        if line.starts_with("---- ") && line.ends_with(" ----") {
            self.lines_wanted = FAILURE_LINES;
        } else if line == "failures:" {
            self.lines_wanted = 0;
        }
        if self.lines_wanted > 0 && !line.is_empty() {
            self.lines_wanted -= 1;
            self.failures.push(line.to_owned());
        }
        if line.starts_with("running ") && line.trim_end_matches('s').ends_with(" test") {
            self.unfinished += 1;
        } else if let Some(result) = line.strip_prefix("test result: ") {
            self.unfinished = self.unfinished.saturating_sub(1);
            let count = |kind| -> Option<usize> {
                let part = result.split(';').find_map(|part| part.strip_suffix(kind))?;
                part.rsplit(' ').next()?.parse().ok()
            };
            self.passed += count(" passed").unwrap_or(0);
            self.failed += count(" failed").unwrap_or(0);
            self.ignored += count(" ignored").unwrap_or(0);
        } else if let Some((name, reason)) =
            (line.strip_prefix("test ")).and_then(|rest| rest.split_once(" ... ignored ("))
        {
            let reason = reason.strip_suffix(')').unwrap_or(reason).to_owned();
            self.skips
                .entry(reason)
                .or_default()
                .push(name.trim().to_owned());
        }
    }

    fn check(&self, excuses: &[Excuse]) -> Result<()> {
        let explained: usize = self.skips.values().map(Vec::len).sum();
        ensure!(
            explained == self.ignored,
            "{} tests were skipped, {explained} with a reason",
            self.ignored
        );
        for (reason, names) in &self.skips {
            ensure!(
                (excuses.iter()).any(|(words, holds)| reason.contains(words) && holds()),
                "this machine can run {names:?}, which were skipped: {reason}"
            );
        }
        ensure!(self.passed > 0, "no test ran");
        Ok(())
    }
}

fn main() -> Result<ExitCode> {
    let mut words = env::args_os().skip(1);
    let mut command = Command::new(words.next().context("usage: tally COMMAND...")?);
    let mut child = command.args(words).stdout(Stdio::piped()).spawn()?;
    let mut tally = Tally::default();
    for line in BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        tally.read(&line);
    }
    let status = child.wait()?;
    for (reason, names) in &tally.skips {
        println!("\nSkipped {}: {reason}", names.len());
        names.iter().for_each(|name| println!("    {name}"));
    }
    tally.failures.iter().for_each(|line| println!("{line}"));
    println!(
        "\n{} passed, {} failed, {} skipped",
        tally.passed, tally.failed, tally.ignored
    );
    if tally.unfinished > 0 {
        let suites = tally.unfinished;
        println!("Suites that ended without a result, and are not counted: {suites}");
    }
    if !status.success() {
        return Ok(ExitCode::FAILURE);
    }
    tally.check(EXCUSES).map(|()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_of_each_failure_is_kept() {
        let mut tally = Tally::default();
        let output =
            "failures:\n\n---- a stdout ----\n\n1\n2\n3\n4\n---- b ----\nwhy\n\nfailures:\n    a";
        output.lines().for_each(|line| tally.read(line));
        let kept = "---- a stdout ----|1|2|3|---- b ----|why";
        assert_eq!(tally.failures.join("|"), kept);
    }

    #[test]
    fn a_suite_with_no_result_is_noticed() {
        let mut tally = Tally::default();
        let output = "running 65 tests\ntest a ... ok\nrunning 1 test\ntest result: ok. 1 passed;";
        output.lines().for_each(|line| tally.read(line));
        assert_eq!((tally.passed, tally.unfinished), (1, 1));
    }

    #[test]
    fn a_skip_needs_a_reason_that_holds() {
        let check = |outcome: &str| {
            let mut tally = Tally::default();
            tally.read(&format!("test a::b   ... {outcome}"));
            tally.read("test result: ok. 3 passed; 0 failed; 1 ignored; 0 measured");
            let outcome = tally.check(&[("no KVM", || true), ("no FUSE", || false)]);
            outcome.map_err(|error| error.to_string())
        };
        assert_eq!(check("ignored (there is no KVM (os error 2))"), Ok(()));
        for (outcome, words) in [
            ("ignored (no FUSE)", "can run [\"a::b\"]"),
            ("ignored (a whim)", "a whim"),
            ("ignored", "0 with a reason"),
        ] {
            assert!(check(outcome).unwrap_err().contains(words), "{outcome}");
        }
    }
}
