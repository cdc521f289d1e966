//! Page-aligned anonymous memory that stays untouched until it is filled.

use std::ffi::{c_int, c_void};
use std::{io, ptr, slice};

use bellows_workload::{Data, PAGE_BYTES, Page, PageState, Span};

// Declared here because this program is also built without Cargo, and so without the libc crate.
unsafe extern "C" {
    fn mmap(
        at: *mut c_void,
        len: usize,
        prot: c_int,
        flags: c_int,
        fd: c_int,
        off: i64,
    ) -> *mut c_void;
    fn munmap(at: *mut c_void, len: usize) -> c_int;
}
const PROT_READ_WRITE: c_int = 0x1 | 0x2;
const MAP_PRIVATE_ANONYMOUS: c_int = 0x2 | 0x20;

pub struct Memory {
    base: *mut Page,
    capacity: usize,
    states: Vec<PageState>,
}

impl Memory {
    /// Reserves addresses for `capacity` pages.
    pub fn reserve(capacity: usize) -> Result<Self, String> {
        let capacity = capacity.max(1);
        let bytes = capacity.saturating_mul(PAGE_BYTES);
        // SAFETY: the kernel picks the address, so the mapping replaces nothing.
        let base = unsafe {
            mmap(
                ptr::null_mut(),
                bytes,
                PROT_READ_WRITE,
                MAP_PRIVATE_ANONYMOUS,
                -1,
                0,
            )
        };
        if base.addr() == usize::MAX {
            return Err(format!(
                "cannot map {bytes} bytes: {}",
                io::Error::last_os_error()
            ));
        }
        Ok(Self {
            base: base.cast(),
            capacity,
            states: Vec::new(),
        })
    }

    pub fn held_bytes(&self) -> u64 {
        (self.states.len() * PAGE_BYTES) as u64
    }

    /// Holds `pages` more pages, which are yet to be filled.
    pub fn grow(&mut self, pages: usize, data: Data) {
        self.states
            .resize(self.states.len() + pages, PageState::new(data));
    }

    /// All pages that are held.
    pub fn span(&mut self, seed: u64) -> Span<'_> {
        // SAFETY: `base` is this value's own mapping of `capacity` pages, which the kernel
        // initialises, and `&mut self` keeps the slice exclusive.
        let pages = unsafe { slice::from_raw_parts_mut(self.base, self.capacity) };
        Span::new(seed, &mut pages[..self.states.len()], &mut self.states)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `reserve`, and no span outlives its borrow of `self`.
        unsafe { munmap(self.base.cast(), self.capacity * PAGE_BYTES) };
    }
}
