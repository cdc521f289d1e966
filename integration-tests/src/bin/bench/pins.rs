//! What the pin test costs, against pagers that cannot make it.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use bellows_integration_tests::{
    Daemon, Host, MIB, PAGE, Vmm, scratch, withhold_pin_test, workload_page,
};
use bellows_pager::{AddressSpace, GuestMemory, Pager, VmOptions};
use bellows_policy::Objectives;
use bellows_workload::{Data, Place};
use nix::sys::prctl::set_thp_disable;
use serde_json::json;

use crate::corpus::{Page, nonzero_pages};
use crate::rig::{Bench, plan};
use crate::stats::Sample;

const ROUNDS: usize = 7;
const FOOTPRINT: u64 = 512 * MIB;
const MEMORY: u64 = 544 * MIB;
const DRAM: u64 = 256 * MIB;
const FAULTS: usize = 30_000;

/// Each is a speed, in thousands a second.
const FIGURES: [&str; 5] = [
    "a guest loads at the limit, pages",
    "a thread loads at the limit, pages",
    "a thread scans at the limit, pages",
    "a thread faults with room, median faults",
    "a thread loads the workload's own data at the limit, pages",
];

pub fn run(bench: &Bench) -> Result<()> {
    // The side without the test could have none.
    set_thp_disable(true)?;
    let outcome = compare(bench);
    set_thp_disable(false)?;
    outcome
}

fn compare(bench: &Bench) -> Result<()> {
    let host = Host::new(Vmm::for_bare())?;
    host.require_pin_test()?;
    let count = (FOOTPRINT / PAGE) as usize;
    let real = nonzero_pages(&bench.corpus.mixture()?)?;
    let real = &real[..count];
    let generated: Vec<_> = (0..count as u64).map(generated_page).collect();
    let mut samples: [[Sample; FIGURES.len()]; 2] = Default::default();
    for round in 0..ROUNDS {
        for side in [round % 2, 1 - round % 2] {
            let measure = || -> Result<_> {
                if side == 1 {
                    withhold_pin_test()?;
                }
                let [load, scan, fault] = thread_speeds(&host, real, side == 0)?;
                let [quick_load, ..] = thread_speeds(&host, &generated, side == 0)?;
                Ok([guest_speed(bench, &host)?, load, scan, fault, quick_load])
            };
            let speeds = thread::scope(|scope| scope.spawn(measure).join());
            for (sample, speed) in samples[side]
                .iter_mut()
                .zip(speeds.expect("it does not panic")?)
            {
                sample.push(speed / 1e3);
            }
        }
    }
    let [with, without] = &samples;
    for (figure, (with, without)) in FIGURES.iter().zip(with.iter().zip(without)) {
        println!(
            "{figure}: {with:.0} thousand a second, and {without:.0} without the test: {}",
            with.percent_of(without)
        );
    }
    Ok(())
}

/// These compress so quickly that the test is a larger part of an eviction.
fn generated_page(page: u64) -> Page {
    workload_page(Place::Memory, Data::Compressible, page)
}

fn guest_speed(bench: &Bench, host: &Host) -> Result<f64> {
    let mut daemon = Daemon::start(host, 2 * DRAM, "")?;
    daemon.meter_slowly();
    let request = json!({"name": "vm", "memory": MEMORY, "dram": DRAM});
    let speed = bench
        .guest(&daemon, request, &plan(FOOTPRINT, &[], 0))?
        .time()?
        .rate();
    daemon.finish().map(|()| speed)
}

/// This thread stands in for a vCPU, so that no VMM's cost hides the pager's.
fn thread_speeds(host: &Host, contents: &[Page], with_test: bool) -> Result<[f64; 3]> {
    let dir = scratch()?;
    let memory = GuestMemory::create("thread", MEMORY, dir.path())?;
    // SAFETY: only this thread and its pager use the file, and the pager changes no contents.
    let mut map = unsafe { memmap2::MmapMut::map_mut(memory.ram())? };
    // SAFETY: the call takes only flags.
    let uffd = nix::errno::Errno::result(unsafe {
        libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC)
    })?;
    // SAFETY: the call has just made this descriptor.
    let space = AddressSpace::new(std::process::id(), unsafe {
        OwnedFd::from_raw_fd(RawFd::try_from(uffd)?)
    })?;
    let mut pager = Pager::spawn(Command::new(host.binary()), Objectives::new(DRAM))?;
    ensure!(pager.pin_test().is_ok() == with_test);
    pager.attach("thread", &memory, &space, VmOptions::default())?;

    let pages: &mut [Page] = bytemuck::cast_slice_mut(&mut map[..usize::try_from(FOOTPRINT)?]);
    let count = contents.len();
    let load = speed(0..count, |page| {
        pages[page] = contents[page];
        true
    })?;
    let is_whole = |page: usize| pages[page] == contents[page];
    let scan = speed(0..count, is_whole)?;
    pager.set_objectives(Objectives::new(2 * MEMORY))?;
    let mut order: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let evicted = order.into_iter().filter(|&page| !is_resident(&pages[page]));
    let mut faults = Sample::default();
    for page in evicted.take(FAULTS) {
        faults.push(speed(std::iter::once(page), is_whole)?);
    }
    Ok([load, scan, faults.median()])
}

fn is_resident(page: &Page) -> bool {
    let mut state = 0;
    // SAFETY: the kernel writes one byte for one page.
    unsafe { libc::mincore(page.as_ptr().cast_mut().cast(), page.len(), &raw mut state) };
    state & 1 == 1
}

/// Pages visited in a second. `visit` says whether the page was right.
fn speed(
    mut pages: impl ExactSizeIterator<Item = usize>,
    visit: impl FnMut(usize) -> bool,
) -> Result<f64> {
    let (count, started) = (pages.len(), Instant::now());
    ensure!(pages.all(visit), "a page was wrong");
    Ok(count as f64 / started.elapsed().as_secs_f64())
}
