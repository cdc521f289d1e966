//! The default guest image. Only this crate links its builder, and hands it to those below.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use anyhow::{Context, Result};
use bellows_api::{Firmware, VmSpec};
use bellows_policy::PAGE_BYTES;

/// Gives a VM with neither kernel nor firmware the default image, which is built on first use.
pub fn fill_in_default(spec: &mut VmSpec) -> Result<()> {
    if spec.kernel.is_none() && spec.firmware == Firmware::None {
        let image = bellows_images::default_image().context("cannot build the default image")?;
        spec.kernel = Some(image.kernel);
        spec.initrd.get_or_insert(image.initrd);
    }
    Ok(())
}

/// Leaves the executable's read-only data to the page cache. Most of it is the guest's programs,
/// which an image reads once, and which would then stay mapped as megabytes of overhead.
pub fn release_programs() {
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
        let length = usize::try_from(end.saturating_sub(start)).unwrap_or(0);
        if header.p_type == libc::PT_LOAD && header.p_flags == libc::PF_R && length > 0 {
            // SAFETY: these pages lie wholly in a segment that was never writable (relocated data
            // is in one that was), so they read the same when the file supplies them again.
            unsafe { libc::madvise(start as *mut c_void, length, libc::MADV_DONTNEED) };
        }
    }
    // The executable comes first, and the libraries are left alone.
    1
}
