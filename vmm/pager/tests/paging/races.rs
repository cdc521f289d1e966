//! Writers, discards and eviction, all at once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use bellows_pager::{Format, Pager};
use bellows_policy::{GRACE_BYTES, Objectives};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu};
use nix::unistd::Pid;

use crate::rig::*;

const M: u32 = PAGES_PER_MIB;

pub fn discarded_pages_read_as_zeros() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(40));
    vm.attach(&mut pager);
    vm.fill(0..50 * M, Data::Noise(1));
    vm.fill(50 * M..100 * M, Data::Text(1));
    let usage = &settle(&mut pager).vms[0];
    assert!(usage.spilled_bytes > 0 && usage.compressed_bytes > 0);
    (0..100 * M)
        .step_by(8)
        .for_each(|page| vm.discard(page..page + 3));
    settle(&mut pager);
    for page in (0..100 * M).step_by(8) {
        vm.verify(page..page + 3, Data::Zero);
        vm.verify(
            page + 3..page + 8,
            if page < 50 * M {
                Data::Noise(1)
            } else {
                Data::Text(1)
            },
        );
    }
}

pub fn an_empty_promise_to_discard_stays_on_the_books() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(64));
    vm.attach(&mut pager);
    vm.fill(0..32 * M, Data::Text(1));
    let before = settle(&mut pager).used_bytes;
    vm.announce_discard(0..32 * M);
    assert_eq!(pager.status().unwrap().used_bytes, before);
}

/// Four threads own interleaved pages, so every window and batch spans all of them. Each checks a
/// page before it changes it, and bumps counters word by word, so that one lost store shows.
///
/// They go on until `meanwhile` returns, and then check every page. Returns how many they wrote.
pub fn storm(vm: &Vm, meanwhile: impl FnOnce()) -> u32 {
    const THREADS: u32 = 4;
    const PAGES: u32 = 96 * M / THREADS;
    let stop = AtomicBool::new(false);
    let writer = |thread: u32| {
        let mut rng = fastrand::Rng::with_seed(thread.into());
        let mut model = vec![Data::Zero; PAGES as usize];
        let mut counters = [0_u64; 64];
        let mut next = 0;
        let mut version = 0;
        while !stop.load(Relaxed) {
            version += 1;
            next = if rng.u8(..8) == 0 {
                rng.u32(..PAGES)
            } else {
                (next + 1) % PAGES
            };
            let (page, data) = (next * THREADS + thread, &mut model[next as usize]);
            assert!(vm.holds(page, *data), "page {page} lost {data:?}");
            if rng.u8(..16) == 0 {
                vm.discard(page..page + 1);
                assert!(
                    vm.holds(page, Data::Zero),
                    "page {page} kept {data:?} through a discard"
                );
            }
            *data = [
                Data::Text(version),
                Data::Text(version),
                Data::Noise(version),
                Data::Zero,
            ][rng.usize(..4)];
            vm.write(page, *data);
            // These pages are written just often enough to be chosen for eviction now and then.
            let counter = (version / 8) as usize % counters.len();
            let word = &vm.words(96 * M + u32::try_from(counter).unwrap() * THREADS + thread)[0];
            assert_eq!(
                word.fetch_add(1, Relaxed),
                counters[counter],
                "a counter lost a store"
            );
            counters[counter] += 1;
        }
        for (index, data) in (0..).zip(model) {
            vm.verify(index * THREADS + thread..index * THREADS + thread + 1, data);
        }
        version
    };
    thread::scope(|scope| {
        let writers: Vec<_> = (0..THREADS)
            .map(|thread| scope.spawn(move || writer(thread)))
            .collect();
        meanwhile();
        stop.store(true, Relaxed);
        let written = writers.into_iter().map(|writer| writer.join().unwrap());
        written.sum()
    })
}

pub fn no_write_is_lost_to_eviction_or_discards() {
    weather_a_storm(spawn_pager(34));
}

pub fn nor_when_couriers_install() {
    let mut pager = spawn_pager(34);
    use_couriers(&mut pager).unwrap();
    weather_a_storm(pager);
}

fn weather_a_storm(mut pager: Pager) {
    let vm = Vm::new("vm", 128);
    vm.attach(&mut pager);
    storm(&vm, || {
        while pager.status().unwrap().vms[0].promoted_pages < 80_000 {
            assert!(vm.memory.kernel_bytes().unwrap() <= 34 * MIB + GRACE_BYTES);
            thread::sleep(Duration::from_millis(1));
        }
    });
    let status = settle(&mut pager);
    assert!(
        status.compressed_page_accesses > 1000 && status.peak_used_bytes <= 34 * MIB + GRACE_BYTES,
        "{status:#?}"
    );
}

pub fn no_write_or_discard_is_lost_to_a_scan() {
    scan_and_change(|| spawn_pager(64));
}

pub fn nor_to_a_scan_that_is_offloaded() {
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    scan_and_change(|| {
        let mut pager = spawn_pager(64);
        pager.offload_to(&core).unwrap();
        let threads = std::fs::read_dir(format!("/proc/{}/task", pager.pid())).unwrap();
        for thread in threads.map(|entry| entry.unwrap().file_name()) {
            let thread: i32 = thread.to_str().unwrap().parse().unwrap();
            let [its, ours] = [thread, 0].map(|id| sched_getaffinity(Pid::from_raw(id)).unwrap());
            let serves_faults = thread.cast_unsigned() == pager.pid();
            assert_eq!(its, if serves_faults { ours } else { core });
        }
        pager
    });

    // With room for everything nothing is evicted, so what this scan queues is read-ahead.
    let (mut vm, mut pager) = (Vm::new("vm", 256), spawn_pager(64));
    pager.offload_to(&core).unwrap();
    vm.options.format = Format::Lz4;
    vm.attach(&mut pager);
    vm.fill(0..170 * M, Data::Text(0));
    pager.set_objectives(Objectives::new(256 * MIB)).unwrap();
    let before = settle(&mut pager).work;
    vm.verify(0..170 * M, Data::Text(0));
    let after = settle(&mut pager).work;
    assert!(
        after.offloaded_batches > before.offloaded_batches,
        "{after:?}"
    );
}

/// Each scan changes a few of the pages that it has been lent, or is about to be.
fn scan_and_change(spawn: impl Fn() -> Pager) {
    const PAGES: u32 = 170 * M;
    let (vm, mut pager) = (Vm::new("vm", 256), spawn());
    vm.attach(&mut pager);
    vm.fill(0..PAGES, Data::Text(0));
    let mut model = vec![Data::Text(0); PAGES as usize];
    let mut rng = fastrand::Rng::with_seed(4);
    for version in 1..=5 {
        for page in 0..PAGES {
            vm.verify(page..page + 1, model[page as usize]);
            let other = (page + rng.u32(..400)).saturating_sub(300).min(PAGES - 1);
            let data = &mut model[other as usize];
            // A write stops lending for a while, so writes are rare and come in bursts.
            if page % (80 * M) / 16 == 30 * M / 16 {
                *data = Data::Text(version);
                vm.write(other, *data);
            } else if rng.u16(..500) == 0 {
                *data = Data::Zero;
                vm.discard(other..other + 1);
            }
            if version == 4 && page % (40 * M) == 20 * M {
                drop(std::mem::replace(&mut pager, spawn()));
                vm.attach(&mut pager);
            }
        }
    }
    settle(&mut pager);
}

pub fn a_page_lent_between_its_punch_and_its_event_reads_as_zeros() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(64));
    vm.attach(&mut pager);
    vm.fill(0..170 * M, Data::Text(1));
    settle(&mut pager);
    let page = 20 * M + 10..20 * M + 11;
    vm.punch(page.clone());
    vm.verify(0..20 * M, Data::Text(1));
    settle(&mut pager);
    assert_eq!(vm.resident(page.clone()), 1, "the scan did not run ahead");
    vm.announce_discard(page.clone());
    pager.status().unwrap();
    vm.verify(page, Data::Zero);
}
