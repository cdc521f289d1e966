//! Turns each test into a trial for each VMM and each place that it runs in.

use std::process::ExitCode;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::{Host, LAB_KERNELS, Lab, Skip, Vmm, is_full_run, lab, note, notes};

/// A test's name and body.
pub type Test = (&'static str, Body);
type Body = fn(&Host) -> Result<()>;
type Equip = fn(Lab) -> Result<Lab>;

/// Each VM keeps about one core busy.
const MAX_TESTS_AT_ONCE: usize = 2;

/// The trials of a test binary, which start in the order they were added.
#[derive(Default)]
#[must_use]
pub struct Suite {
    trials: Vec<Trial>,
    left_out: Option<fn(&str) -> bool>,
}

impl Suite {
    /// A suite that ignores the tests whose names `is_slow` picks, unless this is a full run.
    pub fn leaving_out(is_slow: fn(&str) -> bool) -> Self {
        Self {
            trials: Vec::new(),
            left_out: (!is_full_run()).then_some(is_slow),
        }
    }

    /// Adds tests that run on this machine, as `VMM::TEST`. Inside the lab it adds nothing.
    pub fn direct(mut self, vmms: &[Vmm], tests: &[Test]) -> Self {
        if lab::swap_device().is_none() {
            for (name, vmm, body) in combinations(vmms, tests) {
                self.add(name, move || body(&Host::new(vmm)?));
            }
        }
        self
    }

    /// Adds tests that each get a lab of their own, as `lab-KERNEL::VMM::TEST`. The lab runs this
    /// same binary, where the test is `VMM::TEST`.
    pub fn in_lab(self, vmms: &[Vmm], tests: &[Test]) -> Self {
        self.in_lab_with(Ok, vmms, tests)
    }

    /// Like [`Self::in_lab`], in a lab that `equip` has added to.
    pub fn in_lab_with(self, equip: Equip, vmms: &[Vmm], tests: &[Test]) -> Self {
        self.in_labs(&LAB_KERNELS, equip, vmms, tests)
    }

    /// The same on the newest kernel alone, for long tests of a VMM that others have tried on each.
    pub fn in_newest_lab(self, equip: Equip, vmms: &[Vmm], tests: &[Test]) -> Self {
        self.in_labs(&LAB_KERNELS[LAB_KERNELS.len() - 1..], equip, vmms, tests)
    }

    fn in_labs(
        mut self,
        kernels: &[&'static str],
        equip: Equip,
        vmms: &[Vmm],
        tests: &[Test],
    ) -> Self {
        for (name, vmm, body) in combinations(vmms, tests) {
            if lab::swap_device().is_some() {
                self.add(name, move || body(&Host::new(vmm)?));
                continue;
            }
            for &series in kernels {
                let name = name.clone();
                self.add(format!("lab-{series}::{name}"), move || {
                    run_in_lab(&Host::new(vmm)?, series, equip, &name)
                });
            }
        }
        self
    }

    fn add(&mut self, name: String, test: impl FnOnce() -> Result<()> + Send + 'static) {
        let left_out = self.left_out.is_some_and(|is_slow| is_slow(&name));
        let trial = Trial::ignorable_test(name.clone(), move || {
            if left_out {
                return Ok(Completion::ignored_with("slow; `make test-full` runs it"));
            }
            // A thread of its own takes the test's network namespace and processes with it.
            let outcome = thread::spawn(move || run_trial(&name, test)).join();
            outcome.map_err(|_| "the test panicked")?
        });
        self.trials.push(trial);
    }

    /// Runs the tests that the command line selects.
    pub fn run(self) -> ExitCode {
        let mut arguments = Arguments::from_args();
        let cores = thread::available_parallelism().map_or(1, usize::from);
        arguments
            .test_threads
            .get_or_insert(cores.min(MAX_TESTS_AT_ONCE));
        libtest_mimic::run(&arguments, self.trials).exit_code()
    }
}

fn combinations(vmms: &[Vmm], tests: &[Test]) -> impl Iterator<Item = (String, Vmm, Body)> {
    vmms.iter().flat_map(move |&vmm| {
        let name = move |test| format!("{}::{test}", vmm.name());
        tests
            .iter()
            .map(move |&(test, body)| (name(test), vmm, body))
    })
}

fn run_trial(name: &str, test: impl FnOnce() -> Result<()>) -> Result<Completion, Failed> {
    let started = Instant::now();
    let outcome = test();
    let notes = notes::take_notes();
    if !notes.is_empty() {
        // On standard output they could land in the middle of another test's result.
        let text = format!("\n{name} ({:.0?})\n{notes}", started.elapsed());
        eprint!("{text}");
    }
    match outcome.map_err(anyhow::Error::downcast) {
        Ok(()) => Ok(Completion::Completed),
        Err(Ok(Skip(reason))) => Ok(Completion::ignored_with(reason)),
        Err(Err(error)) => Err(format!("{error:#}").into()),
    }
}

fn run_in_lab(host: &Host, series: &str, equip: Equip, name: &str) -> Result<()> {
    let lab = Lab::new(series, host.binary())?.program("tests", env::current_exe()?);
    let mut lab = equip(lab)?.patience(host.timeout());
    if host.vmm() == Vmm::Qemu {
        lab = lab.with_qemu()?;
    }
    // The empty lines tell a test that hangs, and will say why, from a lab that has died.
    let command = format!(
        "while sleep 10; do echo; done &
         BELLOWS_TEST_FULL=1 BELLOWS_TEST_TIMEOUT={} tests --color never --exact {name}",
        3 * host.timeout().as_secs()
    );
    let mut passed = false;
    let mut failure: Option<String> = None;
    let mut attempt = || {
        lab.run(&command, 4 * host.timeout(), |line| {
            if line.is_empty() {
                return;
            }
            passed |= line.starts_with("test result: ok. 1 passed;");
            if let Some(failure) = &mut failure {
                *failure += &format!("\n| {line}");
            } else if line == "failures:" {
                failure = Some(String::new());
            }
            note!("| {line}");
        })
    };
    let status = match attempt() {
        // QEMU's emulation of KVM is not wholly reliable. A test that fails gets no second try.
        Err(error) if error.is::<lab::Breakdown>() => {
            note!("WARNING: {error}; trying once more");
            attempt()?
        }
        outcome => outcome?,
    };
    // The lab has all that its tests need, so a skip there is a failure too.
    ensure!(
        status == 0 && passed,
        "the test did not pass in the lab{}",
        failure.unwrap_or_default()
    );
    Ok(())
}
