//! Writers, discards, eviction and kills, all at once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use bellows_policy::GRACE_BYTES;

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
fn storm(vm: &Vm, rounds: u32, meanwhile: impl FnOnce(&AtomicBool) + Send) {
    const THREADS: u32 = 4;
    const PAGES: u32 = 96 * M / THREADS;
    let stop = AtomicBool::new(false);
    let writer = |thread: u32| {
        let mut rng = fastrand::Rng::with_seed(thread.into());
        let mut model = vec![Data::Zero; PAGES as usize];
        let mut counters = [0_u64; 64];
        let mut next = 0;
        for version in 1..=rounds {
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
            let word = &vm.words(96 * M + counter as u32 * THREADS + thread)[0];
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
    };
    thread::scope(|scope| {
        let writers: Vec<_> = (0..THREADS)
            .map(|thread| scope.spawn(move || writer(thread)))
            .collect();
        scope.spawn(|| meanwhile(&stop));
        writers
            .into_iter()
            .for_each(|writer| writer.join().unwrap());
        stop.store(true, Relaxed);
    });
}

pub fn no_write_is_lost_to_eviction_or_discards() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(34));
    vm.attach(&mut pager);
    storm(&vm, 30_000, |stop| {
        while !stop.load(Relaxed) {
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

/// Each scan changes a few of the pages that it has been lent. It discards only behind itself:
/// read-ahead may refill a page between its punch and its remove event, as `docs/design.md` says.
pub fn no_write_or_discard_is_lost_to_a_scan() {
    const PAGES: u32 = 170 * M;
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(64));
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
            } else if rng.u16(..500) == 0 && other <= page {
                *data = Data::Zero;
                vm.discard(other..other + 1);
            }
            if version == 4 && page % (40 * M) == 20 * M {
                drop(std::mem::replace(&mut pager, spawn_pager(64)));
                vm.attach(&mut pager);
            }
        }
    }
    settle(&mut pager);
}

pub fn no_write_is_lost_to_killed_pagers() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(34));
    vm.attach(&mut pager);
    let mut kills = 0;
    storm(&vm, 15_000, |stop| {
        let mut rng = fastrand::Rng::with_seed(9);
        // A pager that lives so briefly gets little done, so the kills must end for the storm to.
        while !stop.load(Relaxed) && kills < 200 {
            thread::sleep(Duration::from_micros(rng.u64(..60_000)));
            drop(std::mem::replace(&mut pager, spawn_pager(34)));
            vm.attach(&mut pager);
            kills += 1;
        }
    });
    assert!(kills > 3);
    settle(&mut pager);
}
