//! Which disks are opened with `O_DIRECT`.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bellows_api::{Cache, Disk};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

/// What guests are told that a sector is.
const SECTOR_BYTES: u32 = 512;
/// QEMU may take this for a sparse file's alignment, and then refuses an image that ends within it.
const SIZE_MULTIPLE: u64 = 4096;

/// The disk's cache mode. With none asked for, it is direct if that is `allowed` and suits the disk.
pub fn cache_of(disk: &Disk, allowed: bool) -> Cache {
    match disk.cache {
        Some(cache) => cache,
        None if allowed && suits(&disk.path) => Cache::None,
        None => Cache::Writeback,
    }
}

/// Whether the kernel promises direct I/O on each sector of the disk.
///
/// That `open` takes the flag says too little: tmpfs and others then use the cache all the same.
/// And where the alignment is larger, Cloud Hypervisor would change the guest's sector size.
pub fn suits(path: &Path) -> bool {
    let takes_sectors = statx(CWD, path, AtFlags::empty(), StatxFlags::DIOALIGN).is_ok_and(|it| {
        let alignments = [it.stx_dio_offset_align, it.stx_dio_mem_align];
        alignments.iter().all(|it| (1..=SECTOR_BYTES).contains(it))
    });
    takes_sectors && size(path).is_ok_and(|size| size.is_multiple_of(SIZE_MULTIPLE))
}

fn size(path: &Path) -> io::Result<u64> {
    let mut options = File::options();
    let mut file = options.read(true).custom_flags(libc::O_DIRECT).open(path)?;
    file.seek(SeekFrom::End(0))
}
