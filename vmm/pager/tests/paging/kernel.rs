//! The awkward things that userfaultfd and a VMM do.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use bellows_policy::GRACE_BYTES;

use crate::rig::*;

const M: u32 = PAGES_PER_MIB;

pub fn a_long_spell_of_eagain_is_slept_through() {
    let (vm, mut pager) = (
        Vm::new("vm", 128),
        troubled_pager(40, "uffd.busy=60*return"),
    );
    vm.attach(&mut pager);
    let since = Instant::now();
    vm.write(0, Data::Text(1));
    // Spinning would have been through them in a millisecond, and no event ends the spell.
    assert!(since.elapsed() > Duration::from_millis(200));
    vm.verify(0..1, Data::Text(1));
}

pub fn copies_that_do_part_or_nothing_are_completed() {
    let failures = "uffd.busy=10%return;uffd.partial=50%return";
    let (vm, mut pager) = (Vm::new("vm", 128), troubled_pager(40, failures));
    vm.attach(&mut pager);
    vm.fill(0..30 * M, Data::Noise(1));
    vm.fill(30 * M..90 * M, Data::Text(1));
    vm.verify(0..30 * M, Data::Noise(1));
    vm.verify(30 * M..90 * M, Data::Text(1));
    assert!(settle(&mut pager).vms[0].promoted_pages > u64::from(40 * M));
}

pub fn a_balloon_and_a_storm_of_faults_both_make_progress() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(48));
    vm.attach(&mut pager);
    vm.fill(0..120 * M, Data::Text(1));
    let (inflating, reads) = (AtomicBool::new(true), AtomicU32::new(0));
    let mut longest = Duration::ZERO;
    thread::scope(|scope| {
        for seed in 0..3 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (vm, inflating, reads) = (&vm, &inflating, &reads);
            scope.spawn(move || {
                while inflating.load(Relaxed) {
                    let page = rng.u32(..80 * M);
                    vm.verify(page..page + 1, Data::Text(1));
                    reads.fetch_add(1, Relaxed);
                }
            });
        }
        // Requests of 256 pages, a page at a time, as a stock VMM makes them.
        for request in (80 * M..120 * M).step_by(256) {
            let since = Instant::now();
            for page in request..request + 256 {
                vm.punch(page..page + 1);
                vm.announce_discard(page..page + 1);
            }
            longest = longest.max(since.elapsed());
            // The guest hears the answer, and gathers the next.
            thread::sleep(Duration::from_micros(100));
        }
        inflating.store(false, Relaxed);
    });
    let accesses = settle(&mut pager).compressed_page_accesses;
    print!("longest request {longest:.0?}, {accesses} faults ");
    assert!(accesses >= 10 && reads.into_inner() >= 10);
}

/// A VMM that saves or migrates a guest has the kernel read its mapping.
pub fn a_copy_of_all_memory_is_whole_and_within_the_limit() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(40));
    vm.attach(&mut pager);
    let data = |page: u32| [Data::Text(1), Data::Noise(1), Data::Zero][page as usize / 900 % 3];
    (0..120 * M).for_each(|page| vm.write(page, data(page)));
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: nothing writes to the mapping meanwhile.
            let bytes = unsafe { std::slice::from_raw_parts(vm.map.as_ptr(), 120 << 20) };
            writer.write_all(bytes).unwrap();
        });
        let mut copy = [0; 4096];
        for page in 0..120 * M {
            reader.read_exact(&mut copy).unwrap();
            let words = (0..512).map(|index| data(page).word(page, index).to_le_bytes());
            assert!(words.eq(copy.as_chunks().0.iter().copied()), "page {page}");
        }
    });
    let status = settle(&mut pager);
    assert!(status.vms[0].peak_spilled_bytes > 0);
    assert!(status.peak_used_bytes <= 40 * MIB + GRACE_BYTES);
}

pub fn no_fault_waits_for_the_disk_of_another() {
    let (vm, mut pager) = (
        Vm::new("vm", 128),
        troubled_pager(40, "spill.reading=1*sleep(3000)"),
    );
    vm.attach(&mut pager);
    vm.fill(0..16 * M, Data::Text(1));
    vm.fill(16 * M..80 * M, Data::Noise(1));
    let before = settle(&mut pager).compressed_page_accesses;
    let spilled = (16 * M..)
        .find(|&page| vm.resident(page..page + 1) == 0)
        .unwrap();
    thread::scope(|scope| {
        let slow = scope.spawn(|| vm.verify(spilled..spilled + 1, Data::Noise(1)));
        wait_for(&mut pager, "the disk is waited for", |status| {
            status.vms[0].fault_waits.spilled_ns > 0
        });
        // These need room, and so writes to the same file.
        vm.verify(0..16 * M, Data::Text(1));
        assert!(!slow.is_finished());
    });
    assert!(settle(&mut pager).compressed_page_accesses > before);
}
