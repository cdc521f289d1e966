//! Each rung of the ladder, with the books checked against the kernel's.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bellows_pager::{Pager, Tracking};
use bellows_policy::{GRACE_BYTES, Objectives, Rung};
use nix::unistd::{Whence, lseek};

use crate::rig::*;

const M: u32 = PAGES_PER_MIB;

fn start(memory_mib: u64, dram_mib: u64) -> (Vm, Pager) {
    let (vm, mut pager) = (Vm::new("vm", memory_mib), spawn_pager(dram_mib));
    vm.attach(&mut pager);
    (vm, pager)
}

pub fn what_fits_is_left_alone() {
    let (vm, mut pager) = start(256, 64);
    vm.fill(0..58 * M, Data::Text(1));
    vm.verify(0..58 * M, Data::Text(1));
    let usage = &settle(&mut pager).vms[0];
    assert_eq!(
        (usage.compressed_bytes, usage.compressed_original_bytes),
        (0, 0)
    );
    let faults: u64 = usage.fault_latency.buckets.iter().sum();
    assert!(
        faults < u64::from(58 * M) / 32,
        "first touches were not batched: {faults} faults"
    );
}

pub fn compresses_no_more_than_needed() {
    let (vm, mut pager) = start(256, 64);
    vm.fill(0..200 * M, Data::Text(1));
    vm.verify(0..200 * M, Data::Text(1));
    let status = settle(&mut pager);
    assert!(
        status.peak_used_bytes <= 64 * MIB && status.used_bytes >= 64 * MIB * 95 / 100,
        "{status:#?}"
    );
    assert_eq!(
        (
            status.compressed_memory_faults,
            status.vms[0].peak_spilled_bytes
        ),
        (0, 0)
    );
    assert!(
        status.compressed_page_accesses * 16 < status.vms[0].promoted_pages,
        "no read-ahead: {status:#?}"
    );
}

pub fn noise_that_fits_in_the_grace_spills_when_its_time_is_up() {
    let (vm, mut pager) = start(256, 48);
    vm.fill(0..49 * M, Data::Noise(1));
    let status = wait_for(&mut pager, "it is back inside its purchase", |status| {
        status.vms[0].spilled_bytes > 0 && status.used_bytes <= 48 * MIB
    });
    // It never came near the end of the grace, so only the clock can have made it spill.
    assert!(
        (48 * MIB..54 * MIB).contains(&status.peak_used_bytes),
        "{status:#?}"
    );
    assert!(vm.memory.kernel_bytes().unwrap() <= 48 * MIB);
    vm.verify(0..49 * M, Data::Noise(1));
}

pub fn noise_spills_and_comes_back() {
    let (vm, mut pager) = start(256, 48);
    vm.fill(0..96 * M, Data::Noise(1));
    vm.verify(0..96 * M, Data::Noise(1));
    let status = settle(&mut pager);
    assert_eq!(
        (status.rung, status.compressed_memory_faults),
        (Rung::Spilling, 2)
    );
    assert!(
        status.peak_used_bytes <= 48 * MIB + GRACE_BYTES && status.used_bytes <= 48 * MIB,
        "{status:#?}"
    );
    assert!(status.vms[0].pressure.shortfall_bytes >= 48 * MIB);

    vm.discard(24 * M..96 * M);
    wait_for(&mut pager, "all is back", |status| {
        status.vms[0].spilled_bytes == 0 && status.grace_bytes == 0
    });
    assert_eq!(vm.resident(0..24 * M), 24 * M as usize);
    vm.verify(0..24 * M, Data::Noise(1));
}

pub fn rewritten_noise_is_compressed_after_all() {
    let (vm, mut pager) = start(256, 64);
    vm.fill(0..64 * M, Data::Noise(1));
    assert_eq!(settle(&mut pager).rung, Rung::Ballooning);
    vm.fill(0..64 * M, Data::Text(2));
    let status = wait_for(&mut pager, "the grace is repaid", |status| {
        status.rung == Rung::Within
    });
    assert_eq!(status.vms[0].peak_spilled_bytes, 0);
    vm.verify(0..64 * M, Data::Text(2));
}

/// Streams 160 MiB through 64 MiB three times, touching 8 MiB after every MiB of it.
fn hot_set_outlasts_a_scan(vm: &Vm, touch: impl Fn(u32)) {
    vm.fill(0..168 * M, Data::Text(1));
    for pass in 0..3 {
        let mut missing = 0;
        for mib in 8..168 {
            vm.verify(mib * M..(mib + 1) * M, Data::Text(1));
            missing += 8 * M as usize - vm.resident(0..8 * M);
            (0..8 * M).for_each(&touch);
        }
        assert!(
            pass == 0 || missing * 100 < 160 * 8 * M as usize,
            "{missing} hot pages were evicted in pass {pass}"
        );
    }
}

pub fn a_read_only_hot_set_outlasts_a_scan() {
    let (vm, mut pager) = start(256, 64);
    hot_set_outlasts_a_scan(&vm, |page| assert_ne!(vm.words(page)[0].load(Relaxed), 0));
    assert_eq!(settle(&mut pager).vms[0].tracking, Tracking::ReadsAndWrites);
}

pub fn a_written_hot_set_outlasts_a_scan_under_write_tracking() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_unprivileged_pager(64));
    vm.attach(&mut pager);
    hot_set_outlasts_a_scan(&vm, |page| vm.words(page)[1].store(7, Relaxed));
    assert_eq!(settle(&mut pager).vms[0].tracking, Tracking::Writes);
}

pub fn a_full_spill_file_blocks_until_there_is_room() {
    let (vm, mut pager) = start(256, 40);
    limit_spill(&pager, 8 * MIB);
    let finished = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            vm.fill(0..80 * M, Data::Noise(1));
            finished.store(true, Relaxed);
        });
        let status = wait_for(&mut pager, "it is blocked", |status| {
            status.vms[0].blocked.is_some()
        });
        assert!(
            status.vms[0]
                .blocked
                .as_ref()
                .unwrap()
                .starts_with("cannot write the spill file"),
            "{status:#?}"
        );
        assert!(
            settle(&mut pager).peak_used_bytes <= 40 * MIB + GRACE_BYTES && !finished.load(Relaxed)
        );
        limit_spill(&pager, u64::MAX);
    });
    vm.verify(0..80 * M, Data::Noise(1));
    assert_eq!(settle(&mut pager).vms[0].blocked, None);
}

pub fn a_lowered_purchase_is_followed() {
    let (vm, mut pager) = start(256, 200);
    vm.fill(0..150 * M, Data::Text(1));
    pager.set_objectives(Objectives::new(64 * MIB)).unwrap();
    let before = settle(&mut pager);
    assert!(
        before.wants_visit && before.used_bytes > 148 * MIB,
        "it did not wait for the ring: {before:#?}"
    );
    // The first visits may find bloat.
    let mut visits = std::iter::repeat_with(|| pager.visit(100).unwrap()).take(100);
    let after = visits.find(|it| it.vms[0].compressed_bytes > 0).unwrap();
    let compressed =
        after.vms[0].compressed_original_bytes - before.vms[0].compressed_original_bytes;
    assert!(
        (1..=100 * 4096).contains(&compressed) && !after.visit_cpu.is_zero(),
        "{after:#?}"
    );
    while pager.visit(256).unwrap().wants_visit {}
    vm.verify(0..150 * M, Data::Text(1));
    let status = settle(&mut pager);
    assert!(status.used_bytes <= 64 * MIB, "{status:#?}");
    assert_eq!(
        (status.overdraft_bytes, status.compressed_memory_faults),
        (0, 0)
    );
}

pub fn keep_unused_is_met_as_far_as_it_can_be_and_raises_no_fault() {
    let (vm, mut pager) = start(256, 128);
    vm.fill(0..50 * M, Data::Noise(1));
    vm.fill(50 * M..110 * M, Data::Text(1));
    for (keep_mib, used_mib) in [(32, 94..=96), (120, 60..=80)] {
        pager
            .set_objectives(Objectives {
                keep_unused_bytes: keep_mib * MIB,
                ..Objectives::new(128 * MIB)
            })
            .unwrap();
        while pager.visit(256).unwrap().wants_visit {}
        let status = settle(&mut pager);
        assert!(used_mib.contains(&(status.used_bytes / MIB)), "{status:#?}");
        assert_eq!(
            (
                status.compressed_memory_faults,
                status.vms[0].pressure.shortfall_bytes
            ),
            (0, 0)
        );
    }
    vm.verify(50 * M..110 * M, Data::Text(1));
}

pub fn what_stays_cold_is_made_denser_until_the_guest_fits() {
    let (vm, mut pager) = start(256, 48);
    // Pages that compress a little by themselves, and are all alike.
    let write = |page: u32| {
        vm.words(page)
            .iter()
            .take(300)
            .zip(1_u64..)
            .for_each(|(word, index)| {
                word.store(
                    index
                        .pow(5)
                        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                        .rotate_left(u32::try_from(index).unwrap()),
                    Relaxed,
                )
            })
    };
    (0..84 * M).for_each(write);
    let status = wait_for(&mut pager, "it fits again", |status| {
        status.rung == Rung::Within && status.vms[0].spilled_bytes == 0
    });
    assert!(
        status.vms[0].compressed_original_bytes > 72 * MIB && status.vms[0].cold_original_bytes > 0,
        "{status:#?}"
    );
    let expected: Vec<_> = vm
        .words(84 * M - 1)
        .iter()
        .map(|word| word.load(Relaxed))
        .collect();
    assert!((0..84 * M).all(|page| {
        vm.words(page)
            .iter()
            .map(|word| word.load(Relaxed))
            .eq(expected.iter().copied())
    }));
    assert!(settle(&mut pager).peak_used_bytes <= 48 * MIB + GRACE_BYTES);
}

pub fn strides_are_prefetched_and_random_faults_are_not() {
    let (vm, mut pager) = start(256, 64);
    vm.fill(0..200 * M, Data::Text(1));
    let mut cost = |pages: &mut dyn Iterator<Item = u32>| {
        let before = settle(&mut pager).vms.remove(0);
        pages.for_each(|page| vm.verify(page..page + 1, Data::Text(1)));
        let after = settle(&mut pager).vms.remove(0);
        (
            after.compressed_page_accesses - before.compressed_page_accesses,
            after.promoted_pages - before.promoted_pages,
        )
    };
    let (faults, promoted) = cost(&mut (0..70 * M).step_by(7));
    assert!(
        faults < 256 && promoted < 3200,
        "2560 pages took {faults} faults and {promoted} installs"
    );
    let mut rng = fastrand::Rng::with_seed(1);
    let (faults, promoted) = cost(&mut (0..3000).map(|_| rng.u32(70 * M..150 * M)));
    assert!(
        promoted < faults * 2,
        "{faults} faults took {promoted} installs"
    );
}

pub fn lz4_pages_are_recoded_once_the_store_is_large() {
    let (vm, mut pager) = start(256, 64);
    // Only zstd gains from the narrow alphabet.
    let text = |page| (0..).map(move |at| Data::Text(1).word(page, at) & 0x0f0f_0f0f_0f0f_0f0f);
    for page in 0..250 * M {
        (vm.words(page).iter().zip(text(page)))
            .for_each(|(word, value)| word.store(value, Relaxed));
    }
    settle(&mut pager);
    // The first pages left as lz4, and are not touched again. The store's manual has the layout.
    let mut entries = vec![0; 40 * M as usize * 8];
    let table = &pager_files(&pager, "bellows-table")[0];
    table.read_exact_at(&mut entries, 64).unwrap();
    let is_zstd = |entry: &&[u8]| entry[7] & 0x7f == 0x21;
    let recoded = entries.chunks(8).filter(is_zstd).count();
    assert!(recoded > 0, "none was recoded");
    for page in 0..250 * M {
        let words = vm.words(page).iter().map(|word| word.load(Relaxed));
        assert!(words.zip(text(page)).all(|(found, value)| found == value));
    }
}

pub fn a_page_that_changes_while_its_old_copy_is_kept_leaves_with_its_new_bytes() {
    let (vm, mut pager) = start(256, 64);
    vm.fill(0..150 * M, Data::Text(1));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut versions = vec![1; 150 * M as usize];
    for _ in 0..30_000 {
        let page = rng.u32(..150 * M);
        let version = &mut versions[page as usize];
        vm.verify(page..page + 1, Data::Text(*version));
        if rng.u8(..4) == 0 {
            *version += 1;
            vm.write(page, Data::Text(*version));
        }
    }
    let usage = settle(&mut pager).vms.remove(0);
    let held = usage.resident_bytes + usage.compressed_original_bytes;
    assert!(held.abs_diff(150 * MIB) < MIB, "{usage:#?}");
    for (page, version) in (0..).zip(versions) {
        vm.verify(page..page + 1, Data::Text(version));
    }
}

pub fn a_scan_that_only_reads_leaves_the_store_as_it_is() {
    let (vm, mut pager) = start(256, 64);
    vm.fill(0..170 * M, Data::Text(1));
    settle(&mut pager);
    let resident = vm.resident(160 * M..170 * M);
    vm.verify(0..150 * M, Data::Text(1));
    let usage = settle(&mut pager).vms.remove(0);
    assert!(resident > 2000 && vm.resident(160 * M..170 * M) >= resident * 9 / 10);
    assert!(
        usage.used_bytes >= 64 * MIB * 9 / 10,
        "loans pushed pages out: {usage:#?}"
    );
    let twice = usage.resident_bytes + usage.compressed_original_bytes - 170 * MIB;
    assert!((MIB..4 * MIB).contains(&twice), "{usage:#?}");
}

pub fn what_follows_a_stream_of_noise_is_compressed() {
    let (vm, mut pager) = start(256, 64);
    vm.fill(0..24 * M, Data::Noise(1));
    vm.fill(24 * M..100 * M, Data::Text(1));
    let status = settle(&mut pager);
    let passed_over = u32::try_from(status.work.passed_over_pages).unwrap();
    assert!((12 * M..25 * M).contains(&passed_over), "{status:#?}");
    assert_eq!(status.compressed_memory_faults, 0);
    vm.verify(0..24 * M, Data::Noise(1));
    vm.verify(24 * M..100 * M, Data::Text(1));
}

pub fn vms_of_one_block_share_its_dram() {
    let (first, mut pager) = start(128, 64);
    let second = Vm::new("second", 100);
    second.attach(&mut pager);
    first.fill(0..40 * M, Data::Text(1));
    second.fill(0..100 * M, Data::Text(2));
    assert_eq!(
        first.resident(0..40 * M),
        0,
        "the idle VM's pages are the coldest"
    );
    first.verify(0..40 * M, Data::Text(1));
    pager.detach("vm").unwrap();
    let third = Vm::new("third", 64);
    third.attach(&mut pager);
    third.fill(0..64 * M, Data::Text(3));
    second.verify(0..100 * M, Data::Text(2));
    third.verify(0..64 * M, Data::Text(3));
    assert!(settle(&mut pager).peak_used_bytes <= 64 * MIB);
}

pub fn a_damaged_page_is_never_installed() {
    let (vm, mut pager) = start(256, 40);
    vm.fill(0..100 * M, Data::Text(1));
    settle(&mut pager);
    let arena = &pager_files(&pager, "bellows-arena")[0];
    let mut offset = 0;
    while let Ok(data) = lseek(arena, offset, Whence::SeekData) {
        arena
            .write_all_at(&[0x55; 4096], data.cast_unsigned())
            .unwrap();
        offset = data + 4096;
    }
    let (page, vm): (_, &Vm) = (vm.first_away(), Box::leak(Box::new(vm)));
    let reader = thread::spawn(move || vm.words(page)[0].load(Relaxed));
    let status = wait_for(&mut pager, "it fails", |status| {
        status.vms[0].failure.is_some()
    });
    // The cold tier may come upon the damage first.
    assert!(
        status.vms[0]
            .failure
            .as_ref()
            .unwrap()
            .contains("is damaged"),
        "{status:#?}"
    );
    assert!(vm.resident(page..page + 1) == 0 && !reader.is_finished());
}

pub fn a_spill_error_is_forgotten_once_nothing_needs_the_file() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(40));
    vm.attach(&mut pager);
    limit_spill(&pager, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| vm.fill(0..60 * M, Data::Noise(1)));
        wait_for(&mut pager, "it is blocked", |it| {
            it.vms[0].blocked.is_some()
        });
        pager.set_objectives(Objectives::new(256 * MIB)).unwrap();
    });
    // While an error is remembered, each fault installs one page alone.
    let mut rest = (60 * M..256 * M).step_by(64);
    loop {
        let (page, before) = (rest.next().unwrap(), settle(&mut pager).used_bytes);
        vm.write(page, Data::Text(1));
        if settle(&mut pager).used_bytes > before + 4096 {
            break;
        }
    }
    assert_eq!(pager.status().unwrap().vms[0].spilled_bytes, 0);
}

/// Text whose pages are each unlike any other, and alike in their words.
fn prose(page: u32) -> impl Iterator<Item = u64> {
    let mut rng = fastrand::Rng::with_seed(page.into());
    (0..512).map(move |index| Data::Noise(1).word(0, if index < 64 { rng.usize(..512) } else { 0 }))
}

pub fn what_stays_away_ends_in_bales_through_a_kill_at_each_step() {
    let (vm, mut pager) = start(256, 128);
    for page in 0..100 * M {
        (vm.words(page).iter().zip(prose(page))).for_each(|(word, it)| word.store(it, Relaxed));
    }
    // A block that is out of room makes full clusters at once.
    pager.set_objectives(Objectives::new(16 * MIB)).unwrap();
    while pager.visit(4096).unwrap().wants_visit {}
    wait_for(&mut pager, "it is in clusters", |status| {
        status.vms[0].cold_original_bytes > 72 * MIB
    });
    drop(pager);
    let steps = ["bale.piece", "bale.written", "bale.linked", "bale.linked"];
    let mut pager = crate::kills::kill_at_each(&vm, 128, &steps, || ());
    for page in 0..100 * M {
        let words = vm.words(page).iter().map(|word| word.load(Relaxed));
        assert!(words.eq(prose(page)), "page {page}");
    }
    assert!(settle(&mut pager).peak_used_bytes <= 128 * MIB);
}
