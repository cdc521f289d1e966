//! The settings of a test run, and the `main` that runs its tests one at a time.

use std::path::{PathBuf, absolute};
use std::process::{Command, ExitCode};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, anyhow};
use libtest_mimic::{Arguments, Completion, Trial};
use tempfile::TempDir;

use crate::VmBuilder;

/// A test's name and body.
pub type Test = (&'static str, fn(&Host) -> Result<()>);

/// The error of a test that cannot run on this machine. It is reported as ignored, with the reason.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

/// The binary and the VMM under test.
pub struct Host {
    binary: PathBuf,
    scratch: PathBuf,
    pub(crate) vmm: String,
    pub(crate) timeout: Duration,
    /// Why no guest can run here, if none can.
    unfit: Option<String>,
}

impl Host {
    fn detect() -> Result<Self> {
        let setting = |name, default: &str| env::var(name).unwrap_or_else(|_| default.to_owned());
        let binary = crate::bellows_binary()?;
        let timeout = setting("BELLOWS_TEST_TIMEOUT", "240");
        let seconds = timeout
            .parse()
            .with_context(|| format!("BELLOWS_TEST_TIMEOUT is {timeout:?}, not seconds"))?;
        let doctor = Command::new(&binary)
            .arg("doctor")
            .output()
            .with_context(|| format!("cannot run {binary:?}"))?;
        // A missing VMM or scratch folder is a fault of the set-up, and fails the tests instead.
        let unfit = String::from_utf8_lossy(&doctor.stdout)
            .lines()
            .find(|line| {
                let has = |word| line.split_whitespace().take(2).any(|start| start == word);
                has("FAIL") && ["kernel", "ptrace", "userfaultfd"].into_iter().any(has)
            })
            .map(str::to_owned);
        Ok(Self {
            binary,
            scratch: absolute(setting("BELLOWS_TEST_DIR", "/var/tmp"))?,
            vmm: setting("BELLOWS_TEST_VMM", "qemu"),
            timeout: Duration::from_secs(seconds),
            unfit,
        })
    }

    pub(crate) fn bellows(&self) -> Command {
        Command::new(&self.binary)
    }

    /// A VM that sees `memory` bytes and buys `dram` bytes.
    pub fn vm(&self, memory: u64, dram: u64) -> VmBuilder<'_> {
        VmBuilder::new(self, memory, dram)
    }

    /// A temporary folder on a disk.
    pub fn scratch(&self) -> Result<TempDir> {
        TempDir::with_prefix_in("bellows-test-", &self.scratch)
            .with_context(|| format!("cannot make a folder in {:?}", self.scratch))
    }
}

fn run_test(test: fn(&Host) -> Result<()>) -> Result<()> {
    static HOST: OnceLock<Result<Host>> = OnceLock::new();
    let host = HOST.get_or_init(Host::detect).as_ref();
    let host = host.map_err(|error| anyhow!("{error:#}"))?;
    if let Some(reason) = &host.unfit {
        return Err(Skip(reason.clone()).into());
    }
    // Figures start below the test's name.
    println!();
    test(host)
}

/// Runs the tests that the command line selects, one at a time.
pub fn main(tests: &[Test]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let trials = tests.iter().map(|&(name, test)| {
        Trial::ignorable_test(name, move || {
            match run_test(test).map_err(anyhow::Error::downcast) {
                Ok(()) => Ok(Completion::Completed),
                Err(Ok(Skip(reason))) => Ok(Completion::ignored_with(reason)),
                Err(Err(error)) => Err(format!("{error:#}").into()),
            }
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
