//! A look at the start of a file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Up to so many bytes. Whoever opens the file next says what is wrong with one that cannot be read.
pub fn start_of(path: &Path, most: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(most as u64).read_to_end(&mut bytes));
    bytes
}
