//! A look at the start of a file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::fs::{Advice, fadvise};

/// Up to so many bytes. Whoever opens the file next says what is wrong with one that cannot be read.
pub fn start_of(path: &Path, most: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|file| {
        // A disk with direct I/O is to have nothing in the host's cache.
        let _ = fadvise(&file, 0, None, Advice::Random);
        (&file).take(most as u64).read_to_end(&mut bytes)?;
        let pages = (most.next_multiple_of(4096) as u64).try_into().ok();
        Ok(fadvise(&file, 0, pages, Advice::DontNeed)?)
    });
    bytes
}
