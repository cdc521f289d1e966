//! The paths that serve a fault make no Rust heap allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::samples::{filled, noise, records};
use crate::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system allocator unchanged, and the counter needs no heap.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller guarantees a layout of non-zero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got the pointer from the system allocator, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn only_a_new_segment_allocates() {
    let (mut store, mut encoder) = (new_store(1), Encoder::new().unwrap());
    let (samples, mut encoded) = (
        [filled(7), records(1), noise(1, PAGE_SIZE)],
        Encoded::default(),
    );
    let mut allocations_in_a_pass = || {
        let before = ALLOCATIONS.get();
        for codec in [Codec::Lz4, Codec::Zstd] {
            for contents in &samples {
                encoder.encode(codec, contents, &mut encoded);
                if store.put(PageIndex(0), &encoded).is_ok() {
                    assert_eq!(read(&mut store, 0).unwrap(), *contents);
                    store.remove(PageIndex(0));
                }
            }
        }
        ALLOCATIONS.get() - before
    };
    assert_ne!(allocations_in_a_pass(), 0);
    assert_eq!(allocations_in_a_pass(), 0);
}
