//! A second mapping of guest RAM, with a userfaultfd of its own, in place of a vhost-user back end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bellows_pager::BackEnd;
use memmap2::MmapRaw;

use crate::rig::*;

const PAGES: u32 = 96 * PAGES_PER_MIB;
/// The word of each page that the back end counts in.
const COUNTER: usize = 7;

/// The VMM scans, so that pages are lent and evicted all the while.
pub fn a_back_end_reads_no_hole_and_loses_no_write() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(48));
    vm.attach(&mut pager);
    vm.fill(0..PAGES, Data::Text(1));
    let map = MmapRaw::map_raw(vm.memory.ram()).unwrap();
    let back_end = BackEnd::new(std::process::id(), userfaultfd().unwrap()).unwrap();
    back_end.hold(map.as_ptr() as u64, 128 * MIB).unwrap();
    pager
        .share("vm", &vm.memory, &[Arc::new(back_end)])
        .unwrap();

    let first = |page| Data::Text(1).word(page, COUNTER);
    let mut counts: Vec<u64> = (0..PAGES).map(first).collect();
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for page in (0..PAGES).cycle().take_while(|_| !done.load(Relaxed)) {
                assert_eq!(vm.words(page)[0].load(Relaxed), Data::Text(1).word(page, 0));
            }
        });
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..4000 {
            let page = rng.u32(..PAGES);
            let count = &mut counts[page as usize];
            let found = words(&map, page)[COUNTER].fetch_add(1, Relaxed);
            assert_eq!(found, *count, "page {page}");
            *count = count.wrapping_add(1);
        }
        done.store(true, Relaxed);
    });
    for (page, count) in (0..).zip(counts) {
        assert_eq!(vm.words(page)[COUNTER].load(Relaxed), count, "page {page}");
    }
    let status = settle(&mut pager);
    assert!(status.peak_used_bytes <= 58 * MIB && status.work.promoted_pages > PAGES.into());
}
