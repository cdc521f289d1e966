//! The executable's read-only data, most of which is the guest's programs. Preparing an image reads
//! them once, and they would then stay mapped, as megabytes of overhead.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use bellows_policy::PAGE_BYTES;

/// Leaves those pages to the page cache. Any that is used again comes back by a minor fault.
pub fn release() {
    // SAFETY: the callback has the signature that libc expects, and does not use its data pointer.
    unsafe { libc::dl_iterate_phdr(Some(release_object), ptr::null_mut()) };
}

unsafe extern "C" fn release_object(
    info: *mut libc::dl_phdr_info,
    _: usize,
    _: *mut c_void,
) -> c_int {
    // SAFETY: libc passes a valid description, whose table has `dlpi_phnum` headers.
    let (base, headers) = unsafe {
        let info = &*info;
        (
            info.dlpi_addr,
            slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
        )
    };
    for header in headers {
        let start = (base + header.p_vaddr).next_multiple_of(PAGE_BYTES);
        let end = (base + header.p_vaddr + header.p_filesz) / PAGE_BYTES * PAGE_BYTES;
        if header.p_type == libc::PT_LOAD && header.p_flags == libc::PF_R && start < end {
            // SAFETY: these pages lie wholly in a segment that was never writable (relocated data
            // is in one that was), so they read the same when the file supplies them again.
            unsafe {
                libc::madvise(
                    start as *mut c_void,
                    (end - start) as usize,
                    libc::MADV_DONTNEED,
                )
            };
        }
    }
    // The executable comes first, and the libraries are left alone.
    1
}
