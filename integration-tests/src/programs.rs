//! Finds and starts the host's programs.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{PathBuf, absolute};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::Signal;

use crate::Skip;

fn named_by(variable: &str) -> Option<PathBuf> {
    absolute(env::var_os(variable)?).ok()
}

/// A program on `PATH`, in the folders that only root's `PATH` has, or among QEMU's helpers.
pub(crate) fn require(name: &str) -> Result<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin", "/sbin", "/usr/libexec", "/usr/lib/qemu"].map(PathBuf::from))
        .filter_map(|folder| absolute(folder.join(name)).ok())
        .find(|path| path.is_file())
        .with_context(|| format!("{name} is not on PATH; run 'make deps'"))
}

/// Another project's program. Fails with [`Skip`] if it is not there.
pub fn installed(name: &str) -> Result<PathBuf> {
    require(name).map_err(|_| Skip(format!("{name} is not on PATH")).into())
}

/// The QEMU that tests use.
pub fn qemu() -> Result<PathBuf> {
    named_by("BELLOWS_QEMU").map_or_else(|| require("qemu-system-x86_64"), Ok)
}

/// QEMU's major version.
pub fn qemu_major() -> Result<u32> {
    let text = output(Command::new(qemu()?).arg("--version"))?;
    let version = text
        .split_once("version ")
        .and_then(|(_, rest)| rest.split_once('.'));
    Ok(version.context("QEMU gave no version")?.0.parse()?)
}

/// From now on, no pager that this thread starts can make the pin test.
pub fn withhold_pin_test() -> Result<()> {
    const CAP_SYS_ADMIN: libc::c_ulong = 21;
    // SAFETY: the call takes only integers.
    let dropped = unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_ADMIN) };
    Ok(nix::errno::Errno::result(dropped).map(drop)?)
}

/// Cloud Hypervisor or Firecracker, by its program's name. Fails with [`Skip`] if it is not there.
pub fn rust_vmm(name: &str) -> Result<PathBuf> {
    let variable = format!("BELLOWS_{}", name.to_uppercase().replace('-', "_"));
    let found = named_by(&variable).or_else(|| require(name).ok());
    found.ok_or_else(|| Skip(format!("{name} is not on PATH, and {variable} is not set")).into())
}

/// The `bellows` under test: `$BELLOWS_BIN`, or else one built now.
pub fn bellows_binary() -> Result<PathBuf> {
    named_by("BELLOWS_BIN").map_or_else(build_bellows, Ok)
}

/// Cargo builds no other package's binary for a test, so one that is lying around may be stale.
fn build_bellows() -> Result<PathBuf> {
    let output = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(["build", "--quiet", "-p", "bellows", "--bin", "bellows"])
        .args(["--features", "fail/failpoints"])
        .arg("--message-format=json-render-diagnostics")
        .args((!cfg!(debug_assertions)).then_some("--release"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo; set BELLOWS_BIN to a bellows binary")?;
    ensure!(output.status.success(), "cargo could not build bellows");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .find_map(|message| Some(message.ok()?["executable"].as_str()?.into()))
        .context("cargo named no executable")
}

/// Runs a command that must succeed, and returns all that it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.env("LC_ALL", "C").output();
    let output = output.with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{command:?} failed: {text}");
    Ok(text)
}

/// Starts a process that is killed when the calling thread ends.
pub fn spawn_tied(command: &mut Command) -> Result<Child> {
    // SAFETY: the closure makes one system call, which neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let child = command.spawn();
    child.with_context(|| format!("cannot start {:?}", command.get_program()))
}
