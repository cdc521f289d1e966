//! A real SIGKILL, at an arbitrary instruction, loses nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bellows_compressor::Location;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::samples::{filled, noise, random};
use crate::*;

const PAGES: u64 = 1024;
const SAMPLES: u64 = 512;

/// Step `n` sets page `n % PAGES` to this sample, or removes it. The share of removals changes
/// with each pass, so classes grow and shrink across segments.
fn sample_of(step: u64) -> Option<usize> {
    let kept = random(1, step) % 4 <= random(2, step / PAGES) % 4;
    kept.then(|| (random(3, step) % SAMPLES) as usize)
}

fn work(store: &mut Store, samples: &[Encoded], done: &AtomicU64) {
    let first = done.load(Ordering::SeqCst);
    // The bound ends the child if its parent dies.
    for step in first..first + 50_000_000 {
        let page = PageIndex((step % PAGES) as u32);
        match sample_of(step) {
            Some(sample) => store.put(page, &samples[sample]).unwrap(),
            None => _ = store.remove(page),
        }
        done.store(step + 1, Ordering::SeqCst);
        if step % 64 == 0 {
            let first = (random(5, step) % (PAGES - 24)) as u32;
            densify(store, first..first + 24, step % 128 == 0);
            store.compact(usize::MAX).unwrap();
        }
    }
}

/// Lets a child process take at least `steps` steps, and kills it.
fn work_until_killed(store: &mut Store, samples: &[Encoded], done: &AtomicU64, steps: u64) {
    let target = done.load(Ordering::SeqCst) + steps;
    // SAFETY: the only lock the child needs is the allocator's, which libc resets across a fork.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        let _ = catch_unwind(AssertUnwindSafe(|| work(store, samples, done)));
        std::process::abort();
    };
    while done.load(Ordering::SeqCst) < target {
        assert_eq!(
            waitpid(child, Some(WaitPidFlag::WNOHANG)),
            Ok(WaitStatus::StillAlive)
        );
        std::thread::sleep(Duration::from_micros(100));
    }
    kill(child, Signal::SIGKILL).unwrap();
    assert_eq!(
        waitpid(child, None),
        Ok(WaitStatus::Signaled(child, Signal::SIGKILL, false))
    );
}

#[test]
fn a_killed_writer_loses_nothing() {
    let contents: Vec<Page> = (0..SAMPLES)
        .map(|seed| match seed % 8 {
            0 => filled(seed as u32),
            1 => noise(seed, 6 * seed as usize),
            _ => noise(seed, 3400),
        })
        .collect();
    let samples: Vec<_> = contents
        .iter()
        .map(|page| encode(Codec::Lz4, page))
        .collect();

    let counter_file = tempfile::tempfile().unwrap();
    counter_file.set_len(8).unwrap();
    let counter = memmap2::MmapRaw::map_raw(&counter_file).unwrap();
    // SAFETY: the mapping is page-aligned, outlives `done` and is used only through it.
    let done = unsafe { AtomicU64::from_ptr(counter.as_mut_ptr().cast()) };

    let mut store = new_store(PAGES as u32);
    for round in 0..200 {
        work_until_killed(&mut store, &samples, done, PAGES + random(4, round) % PAGES);
        store = reopen(store).unwrap();
        assert_kernel_agrees(&store);
        let next = done.load(Ordering::SeqCst);
        for step in next - PAGES..next {
            let page = (step % PAGES) as u32;
            let held = store.location(PageIndex(page)) != Location::Absent;
            let found = held.then(|| read(&mut store, page).unwrap());
            let left_by = |step| found == sample_of(step).map(|sample| contents[sample]);
            // Only the step that was under way may have gone either way.
            assert!(
                left_by(step) || (step + PAGES == next && left_by(next)),
                "page {page}"
            );
        }
    }
}
