//! Frames on huge pages: filled, split, joined again, and killed at each step of that.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bellows_pager::{BackEnd, Pager};
use bellows_policy::{FRAME_PAGES, GRACE_BYTES, Objectives, Rung};
use memmap2::MmapRaw;
use procfs_core::FromRead;
use procfs_core::process::MemoryMaps;

use crate::kills::{kill_at_each, take_over_with};
use crate::pins::{await_pinned, pin};
use crate::rig::*;

const M: u32 = PAGES_PER_MIB;

/// Why these tests cannot run here, if they cannot.
pub fn obstacle() -> Option<String> {
    let is_aligned = (Vm::new("vm", 4).map.as_ptr() as u64).is_multiple_of(2 * MIB);
    let tried = bellows_pager::huge_pages().and_then(|()| spawn_pager(0).pin_test());
    (tried.err().map(|why| format!("no huge pages: {why}")))
        .or((!is_aligned).then(|| "this kernel aligns no mapping for huge pages".to_owned()))
}

/// What the kernel says that the VMM maps as huge pages.
fn huge_bytes(vm: &Vm) -> u64 {
    let ours = vm.map.as_ptr() as u64..vm.map.as_ptr() as u64 + vm.map.len() as u64;
    (MemoryMaps::from_file("/proc/self/smaps").unwrap().iter())
        .filter(|map| ours.contains(&map.address.0))
        .map(|map| map.extension.map["ShmemPmdMapped"])
        .sum()
}

/// The first page of each frame.
fn frames(pages: Range<u32>) -> impl Iterator<Item = u32> + Clone {
    pages.step_by(FRAME_PAGES as usize)
}

fn shrink(pager: &mut Pager, mib: u64) {
    pager.set_objectives(Objectives::new(mib * MIB)).unwrap();
    while pager.visit(4096).unwrap().wants_visit {}
}

/// Runs `meanwhile` while another thread keeps reading `pages`.
fn keeping_hot(vm: &Vm, pages: impl Iterator<Item = u32> + Clone + Send, meanwhile: impl FnOnce()) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for page in pages.cycle().take_while(|_| !done.load(Relaxed)) {
                assert_eq!(vm.words(page)[0].load(Relaxed), Data::Text(1).word(page, 0));
            }
        });
        meanwhile();
        done.store(true, Relaxed);
    });
}

pub fn what_fits_is_on_huge_pages_from_its_first_touch() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(256));
    vm.attach(&mut pager);
    vm.fill(0..64 * M, Data::Text(1));
    (128 * M..144 * M)
        .rev()
        .for_each(|page| vm.write(page, Data::Text(1)));
    let status = wait_for(&mut pager, "all is huge", |status| {
        let usage = &status.vms[0];
        usage.huge_bytes == usage.resident_bytes && usage.huge_bytes == huge_bytes(&vm)
    });
    let faults: u64 = status.vms[0].fault_latency.buckets.iter().sum();
    // Two runs of a sixteenth of the DRAM may have been filled ahead.
    assert!(
        (80 * MIB..=112 * MIB).contains(&huge_bytes(&vm)) && faults < 100,
        "{status:#?}"
    );
    settle(&mut pager);
    vm.verify(0..64 * M, Data::Text(1));
    vm.verify(64 * M..66 * M, Data::Zero);
}

pub fn bloat_is_given_back_before_anything_is_compressed() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(96));
    vm.attach(&mut pager);
    vm.fill(0..16 * M, Data::Text(1));
    frames(128 * M..176 * M).for_each(|page| vm.write(page + 7, Data::Text(1)));
    assert!(settle(&mut pager).vms[0].resident_bytes >= 64 * MIB);
    vm.fill(16 * M..80 * M, Data::Text(1));
    let status = settle(&mut pager);
    assert_eq!(status.vms[0].compressed_original_bytes, 0, "{status:#?}");
    assert!(status.peak_used_bytes <= 96 * MIB);
    for page in frames(128 * M..176 * M) {
        vm.verify(page + 7..page + 8, Data::Text(1));
        vm.verify(page + 8..page + 9, Data::Zero);
    }
}

pub fn a_hot_set_that_was_evicted_is_joined_again_at_the_limit() {
    let (vm, mut pager) = (Vm::new("vm", 512), spawn_pager(256));
    vm.attach(&mut pager);
    vm.fill(0..320 * M, Data::Text(1));
    assert!(vm.resident(0..16 * M) < 8 * M as usize);
    let is_hot_set_huge = |_: &_| {
        let mut entries = [0; 8 * 16 * M as usize];
        let (pagemap, at) = (
            std::fs::File::open("/proc/self/pagemap"),
            vm.map.as_ptr() as u64 / 512,
        );
        pagemap.unwrap().read_exact_at(&mut entries, at).unwrap();
        let numbers = entries
            .as_chunks()
            .0
            .iter()
            .map(|it| u64::from_ne_bytes(*it) % (1 << 55));
        (numbers.zip((0..512).cycle())).all(|(number, at)| number != 0 && number % 512 == at)
    };
    keeping_hot(&vm, 0..16 * M, || {
        _ = wait_for(&mut pager, "it is huge", is_hot_set_huge)
    });
    assert!(settle(&mut pager).peak_used_bytes <= 256 * MIB);
    vm.verify(0..320 * M, Data::Text(1));
}

pub fn one_hot_page_does_not_keep_its_frame_in_ram() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(128));
    vm.attach(&mut pager);
    vm.fill(0..96 * M, Data::Text(1));
    keeping_hot(&vm, frames(0..96 * M), || {
        vm.fill(96 * M..160 * M, Data::Text(1));
        // These fit only in the place of the frames' cold parts.
        keeping_hot(
            &vm,
            (96 * M..160 * M).map(|page| 96 * M + page * 7919 % (64 * M)),
            || {
                wait_for(&mut pager, "the hot pages are in RAM", |_| {
                    vm.resident(96 * M..160 * M) > 63 * M as usize
                });
            },
        );
    });
    assert!(settle(&mut pager).peak_used_bytes <= 128 * MIB + GRACE_BYTES);
    vm.verify(0..160 * M, Data::Text(1));
}

/// Punching a part of it would zero that part and free nothing.
pub fn a_frame_with_a_pinned_page_stays_whole_until_it_is_let_go() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(64));
    vm.attach(&mut pager);
    vm.fill(0..2 * M, Data::Text(1));
    wait_for(&mut pager, "it is huge", |_| huge_bytes(&vm) >= 2 * MIB);
    let pipes = pin(&vm, 10..11);
    vm.fill(2 * M..140 * M, Data::Text(1));
    await_pinned(&mut pager, FRAME_PAGES);
    assert_eq!(vm.resident(0..2 * M), 2 * M as usize);
    // The VMM maps it again, so the split must be made there.
    vm.verify(0..2 * M, Data::Text(1));
    drop(pipes);
    await_pinned(&mut pager, 0);
    vm.verify(0..140 * M, Data::Text(1));
    settle(&mut pager);
}

/// The kernel leaves such a frame in large parts of many sizes.
pub fn what_a_discard_leaves_of_a_frame_is_evicted_whole() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(128));
    vm.attach(&mut pager);
    vm.fill(0..80 * M, Data::Text(1));
    frames(0..80 * M).for_each(|first| vm.discard(first + 3..first + 4));
    shrink(&mut pager, 40);
    await_pinned(&mut pager, 0);
    assert!(settle(&mut pager).used_bytes <= 40 * MIB);
    for page in 0..80 * M {
        let is_discarded = page % FRAME_PAGES == 3;
        vm.verify(
            page..page + 1,
            if is_discarded {
                Data::Zero
            } else {
                Data::Text(1)
            },
        );
    }
}

pub fn a_back_end_finds_only_small_pages() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(128));
    vm.attach(&mut pager);
    vm.fill(0..64 * M, Data::Text(1));
    assert!(settle(&mut pager).vms[0].huge_bytes >= 32 * MIB);
    let map = MmapRaw::map_raw(vm.memory.ram()).unwrap();
    let back_end = BackEnd::new(std::process::id(), userfaultfd().unwrap()).unwrap();
    back_end.hold(map.as_ptr() as u64, 128 * MIB).unwrap();
    (pager.share("vm", &vm.memory, &[Arc::new(back_end)])).unwrap();
    vm.fill(64 * M..80 * M, Data::Text(1));
    vm.verify(0..80 * M, Data::Text(1));
    assert_eq!(
        (settle(&mut pager).vms[0].huge_bytes, huge_bytes(&vm)),
        (0, 0)
    );
}

pub fn a_pager_that_cannot_split_takes_no_vm_that_may_have_them() {
    let vm = Vm::new("vm", 64);
    vm.attach(&mut spawn_pager(64));
    let refusal = vm
        .try_attach(&mut spawn_unprivileged_pager(64))
        .unwrap_err();
    assert!(refusal.to_string().contains("huge pages"), "{refusal}");
}

pub fn a_kill_at_each_step_of_filling_splitting_and_joining_loses_no_byte() {
    const JOINING: [&str; 4] = [
        "frame.filled",
        "frame.unregistered",
        "frame.collapsed",
        "frame.registered",
    ];
    const SPLITTING: [&str; 4] = [
        "bloat.found",
        "bloat.punched",
        "frame.splitting",
        "frame.split",
    ];
    let (vm, done) = (Vm::new("vm", 256), AtomicBool::new(false));
    vm.attach(&mut spawn_pager(256));
    let fill = || {
        vm.fill(0..48 * M, Data::Text(1));
        frames(128 * M..144 * M).for_each(|page| vm.write(page, Data::Text(1)));
    };
    drop(kill_at_each(&vm, 256, &JOINING, fill));
    thread::scope(|scope| {
        // It counts in a page of every frame that is to be split and joined.
        let counter = scope.spawn(|| {
            let mut laps = 0;
            while !done.load(Relaxed) {
                for page in frames(0..48 * M) {
                    let found = vm.words(page + 1)[9].fetch_add(1, Relaxed);
                    assert_eq!(found, Data::Text(1).word(page + 1, 9).wrapping_add(laps));
                }
                laps += 1;
                thread::yield_now();
            }
            laps
        });
        // Each pager gets bloat of its own.
        for step in SPLITTING {
            let mut pager =
                take_over_with(&vm, 256, Rung::Within, Some(format!("{step} 1"))).unwrap();
            frames(160 * M..168 * M).for_each(|page| vm.write(page, Data::Text(1)));
            pager.set_objectives(Objectives::new(36 * MIB)).unwrap();
            let is_alive = |pager: &mut Pager| pager.visit(4096).is_ok();
            assert!(
                (0..10_000).any(|_| !is_alive(&mut pager)),
                "{step} was never reached"
            );
            let mut pager = take_over_with(&vm, 256, Rung::Within, None).unwrap();
            frames(160 * M..168 * M).for_each(|page| vm.verify(page..page + 1, Data::Text(1)));
            vm.discard(160 * M..192 * M);
            pager.status().unwrap();
        }
        let mut pager = take_over_with(&vm, 256, Rung::Within, None).unwrap();
        shrink(&mut pager, 36);
        pager.set_objectives(Objectives::new(256 * MIB)).unwrap();
        (0..48 * M).for_each(|page| _ = vm.words(page)[0].load(Relaxed));
        drop(pager);
        let mut pager = kill_at_each(&vm, 256, &JOINING, || ());
        wait_for(&mut pager, "all is joined", |_| huge_bytes(&vm) >= 48 * MIB);
        done.store(true, Relaxed);
        let laps = counter.join().unwrap();
        frames(0..48 * M).for_each(|page| _ = vm.words(page + 1)[9].fetch_sub(laps, Relaxed));
        shrink(&mut pager, 36);
        vm.verify(0..48 * M, Data::Text(1));
        frames(128 * M..144 * M).for_each(|page| vm.verify(page..page + 1, Data::Text(1)));
        assert_eq!(settle(&mut pager).vms[0].failure, None);
    });
}
