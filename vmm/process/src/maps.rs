//! What a process has mapped.

use std::{fs, io};

use procfs_core::FromBufRead;
use procfs_core::process::MemoryMaps;

/// The mappings of process `pid`.
pub fn memory_maps(pid: u32) -> io::Result<MemoryMaps> {
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    // The parser takes only UTF-8, which the names of files need not be.
    MemoryMaps::from_buf_read(String::from_utf8_lossy(&maps).as_bytes()).map_err(io::Error::other)
}
