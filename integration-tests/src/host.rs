//! The machine that tests run on, and the VMM under test.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellows_pager::Pager;
use bellows_policy::Objectives;

use crate::{Skip, programs};

/// A value of `--vmm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vmm {
    /// Bellows' own.
    Builtin,
    /// Cloud Hypervisor.
    CloudHypervisor,
    /// Firecracker.
    Firecracker,
    /// QEMU.
    Qemu,
}

impl Vmm {
    /// The built-in VMM where it can run the bare guest, else QEMU.
    pub fn for_bare() -> Self {
        open_kvm().map_or(Self::Qemu, |_| Self::Builtin)
    }

    /// The built-in VMM where it can run Linux, else QEMU.
    pub fn for_linux() -> Self {
        if has_hardware_kvm() {
            Self::for_bare()
        } else {
            Self::Qemu
        }
    }

    /// As the command line spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Builtin => "builtin",
            Self::CloudHypervisor => "cloud-hypervisor",
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        }
    }
}

fn open_kvm() -> std::io::Result<File> {
    File::options().read(true).write(true).open("/dev/kvm")
}

fn has_hardware_kvm() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut words = cpuinfo.split_whitespace();
    words.any(|flag| flag == "vmx" || flag == "svm")
}

/// What is the same for every test.
struct Machine {
    binary: PathBuf,
    timeout: Duration,
    /// Why no guest can run here, if none can.
    unfit: Option<String>,
}

impl Machine {
    fn detect() -> Result<Self> {
        let binary = programs::bellows_binary()?;
        let timeout = env::var("BELLOWS_TEST_TIMEOUT").unwrap_or_else(|_| "480".to_owned());
        let seconds: u32 = timeout
            .parse()
            .with_context(|| format!("BELLOWS_TEST_TIMEOUT is {timeout:?}, not seconds"))?;
        // One stray failure must not skip every test.
        let mut unfit = ask_doctor(&binary)?;
        for _ in 0..2 {
            if unfit.is_some() {
                unfit = ask_doctor(&binary)?;
            }
        }
        Ok(Self {
            binary,
            timeout: Duration::from_secs(seconds.into()),
            unfit,
        })
    }
}

/// The check that fails, if no guest can be paged here.
fn ask_doctor(binary: &Path) -> Result<Option<String>> {
    let doctor = Command::new(binary)
        .arg("doctor")
        .output()
        .with_context(|| format!("cannot run {binary:?}"))?;
    // A missing QEMU or scratch folder is a fault of the set-up, and fails the tests instead.
    Ok(String::from_utf8_lossy(&doctor.stdout)
        .lines()
        .find(|line| {
            let has = |word| line.split_whitespace().take(2).any(|start| start == word);
            has("FAIL") && ["kernel", "ptrace", "userfaultfd"].into_iter().any(has)
        })
        .map(str::to_owned))
}

/// The binary and the VMM under test.
pub struct Host {
    machine: &'static Machine,
    pub(crate) vmm: Vmm,
}

impl Host {
    /// Fails with [`Skip`] if the VMM is not installed.
    pub fn new(vmm: Vmm) -> Result<Self> {
        static MACHINE: OnceLock<Result<Machine>> = OnceLock::new();
        let machine = MACHINE.get_or_init(Machine::detect).as_ref();
        let machine = machine.map_err(|error| anyhow!("{error:#}"))?;
        if matches!(vmm, Vmm::CloudHypervisor | Vmm::Firecracker) {
            programs::rust_vmm(vmm.name())?;
        }
        Ok(Self { machine, vmm })
    }

    /// Succeeds if the VMM can run the bare-metal guest here.
    pub(crate) fn require_vmm(&self) -> Result<(), Skip> {
        if let Some(reason) = &self.machine.unfit {
            return Err(Skip(reason.clone()));
        }
        if self.vmm != Vmm::Qemu {
            open_kvm().map_err(|error| Skip(format!("cannot open /dev/kvm: {error}")))?;
        }
        Ok(())
    }

    /// Succeeds if the VMM can run a stock kernel here, which not every `/dev/kvm` can.
    pub fn require_linux(&self) -> Result<(), Skip> {
        self.require_vmm()?;
        if self.vmm == Vmm::Qemu || has_hardware_kvm() {
            return Ok(());
        }
        Err(Skip("the CPU has no vmx or svm flag".into()))
    }

    /// Succeeds if a pager can tell pinned pages here.
    pub fn require_pin_test(&self) -> Result<()> {
        let mut command = Command::new(self.binary());
        command.env_clear();
        let pager = Pager::spawn(command, Objectives::new(0))?;
        Ok(pager.pin_test().map_err(|why| Skip(why.to_string()))?)
    }

    /// The `bellows` under test.
    pub fn binary(&self) -> &Path {
        &self.machine.binary
    }

    /// The VMM under test.
    pub fn vmm(&self) -> Vmm {
        self.vmm
    }

    /// The program of a stock VMM that can run the bare guest here.
    pub fn stock_program(&self) -> Result<PathBuf> {
        self.require_vmm()?;
        match self.vmm {
            Vmm::Qemu => programs::qemu(),
            Vmm::CloudHypervisor | Vmm::Firecracker => programs::rust_vmm(self.vmm.name()),
            Vmm::Builtin => bail!("the built-in VMM has no program of its own"),
        }
    }

    /// How long one run may take.
    pub fn timeout(&self) -> Duration {
        self.machine.timeout
    }

    /// Polls until what `awaited` describes has happened.
    pub fn wait_for(&self, awaited: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + self.timeout();
        while !done()? {
            ensure!(Instant::now() < deadline, "timed out waiting for {awaited}");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }
}
