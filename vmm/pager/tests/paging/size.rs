//! Guests far larger than what they touch, and take-overs that do not wait for the books.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bellows_pager::{metadata_bytes, minimum_dram};
use bellows_policy::{Objectives, Rung, STRETCH_PAGES};

use crate::kills::kill_at_each;
use crate::rig::*;

const M: u32 = PAGES_PER_MIB;
const GIB: u32 = 1024 * M;

pub fn metadata_comes_and_goes_with_the_memory_that_is_touched() {
    let (vm, mut pager) = (Vm::new("vm", 512 << 10), spawn_pager(48));
    vm.attach(&mut pager);
    let empty = settle(&mut pager).vms[0].metadata_bytes;
    assert!(empty < 32 << 10, "{empty} bytes");
    let parts = [0, 200 * GIB, 512 * GIB - 32 * M].map(|first| first..first + 32 * M);
    (parts.iter()).for_each(|part| vm.fill(part.clone(), Data::Text(1)));
    drop(pager);
    let mut pager = spawn_pager(48);
    vm.attach(&mut pager);
    (parts.iter()).for_each(|part| vm.verify(part.clone(), Data::Text(1)));
    let held = settle(&mut pager).vms[0].metadata_bytes - empty;
    // Filling ahead may have begun a few more stretches.
    assert!(
        (96 * u64::from(M) * 18..metadata_bytes(128 * M)).contains(&held),
        "{held} bytes"
    );
    vm.discard(0..512 * GIB);
    wait_for(&mut pager, "it is freed", |status| {
        status.vms[0].metadata_bytes == empty
    });
    settle(&mut pager);
    vm.verify(parts[1].clone(), Data::Zero);
}

pub fn a_guest_whose_metadata_outgrows_its_dram_waits_for_more() {
    let dram = minimum_dram(512 << 30);
    let (vm, mut pager) = (Vm::new("vm", 512 << 10), spawn_pager(dram / MIB));
    vm.attach(&mut pager);
    let pages = (0..66 * GIB).step_by(STRETCH_PAGES as usize);
    thread::scope(|scope| {
        scope.spawn(|| (pages.clone()).for_each(|page| vm.write(page, Data::Text(1))));
        let status = wait_for(&mut pager, "it is blocked", |it| {
            it.vms[0].blocked.is_some()
        });
        let reason = status.vms[0].blocked.as_ref().unwrap();
        assert!(
            reason.contains("metadata of more than the 64 GiB"),
            "{reason}"
        );
        assert!(kernel_bytes(&pager) <= dram);
        (pager.set_objectives(Objectives::new(dram + 16 * MIB))).unwrap();
    });
    pages.for_each(|page| vm.verify(page..page + 1, Data::Text(1)));
    assert_eq!(settle(&mut pager).vms[0].blocked, None);
}

pub fn a_kill_while_a_stretch_comes_or_goes_loses_no_byte() {
    let vm = Vm::new("vm", 64);
    vm.attach(&mut spawn_pager(40));
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        // Each pager sees a discard of the second stretch.
        let worker = scope.spawn(|| {
            vm.fill(0..M, Data::Text(1));
            while !done.load(Relaxed) {
                vm.write(8 * M, Data::Text(2));
                vm.discard(8 * M..16 * M);
                thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        let steps = ["stretch.allocated", "stretch.unmarked"];
        let mut pager = kill_at_each(&vm, 40, &steps, || ());
        done.store(true, Relaxed);
        worker.join().unwrap();
        vm.verify(0..M, Data::Text(1));
        vm.verify(8 * M..9 * M, Data::Zero);
        settle(&mut pager);
    });
}

pub fn a_new_pager_serves_faults_before_it_has_its_books() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(40));
    vm.attach(&mut pager);
    vm.fill(0..80 * M, Data::Text(1));
    wait_for(&mut pager, "some is cold", |it| {
        it.vms[0].cold_original_bytes > 0
    });
    drop(pager);
    assert_eq!(vm.resident(0..4 * M), 0);
    let mut pager = troubled_pager(48, "aid.started=sleep(2000)");
    pager.take_over(Rung::Within).unwrap();
    thread::scope(|scope| {
        let guest = scope.spawn(|| {
            vm.verify(0..M, Data::Text(1));
            vm.fill(0..M, Data::Text(2));
            vm.write(100 * M, Data::Text(2));
            // First aid ends here, and must not forget it.
            vm.discard(M..M + 1);
        });
        vm.attach(&mut pager);
        // No fault is served from the books until the take-over ends.
        assert_eq!(vm.resident(0..M) + vm.resident(100 * M..100 * M + 1), 257);
        pager.resume().unwrap();
        guest.join().unwrap();
    });
    vm.verify(M..M + 1, Data::Zero);
    drop(pager);

    let reads = || vm.verify(2 * M..4 * M, Data::Text(1));
    let mut pager = kill_at_each(&vm, 48, &["aid.installed"; 3], reads);
    vm.verify(4 * M..80 * M, Data::Text(1));
    vm.verify(0..M, Data::Text(2));
    vm.verify(100 * M..100 * M + 1, Data::Text(2));
    assert_eq!(settle(&mut pager).vms[0].failure, None);
}
