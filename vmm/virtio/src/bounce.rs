//! Direct I/O through memory of the VMM's own.
//!
//! A device that wrote straight into guest RAM would pin those pages behind the pager's back. The
//! copy also lets a guest's buffers lie at any address.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use vm_memory::GuestMemoryMmap;

use crate::buffer::Buffer;

/// The most that one system call moves.
const BYTES: usize = 512 << 10;
const ALIGNMENT: usize = 4096;

/// A buffer that suits `O_DIRECT`.
pub(crate) struct Bounce(Vec<u8>);

impl Bounce {
    pub fn new() -> Self {
        Self(vec![0; BYTES + ALIGNMENT])
    }

    /// Fills `data` from the file at `offset`.
    pub fn read(
        &mut self,
        memory: &GuestMemoryMmap,
        mut data: Buffer,
        file: &File,
        offset: u64,
    ) -> io::Result<()> {
        for offset in (offset..offset + data.len() as u64).step_by(BYTES) {
            let bytes = self.up_to(data.len());
            file.read_exact_at(bytes, offset)?;
            data.put(memory, bytes)?;
        }
        Ok(())
    }

    /// Writes `data` to the file at `offset`, unless any of it lies outside RAM.
    pub fn write(
        &mut self,
        memory: &GuestMemoryMmap,
        mut data: Buffer,
        file: &File,
        offset: u64,
    ) -> io::Result<()> {
        data.check(memory)?;
        for offset in (offset..offset + data.len() as u64).step_by(BYTES) {
            let bytes = self.up_to(data.len());
            data.get(memory, bytes)?;
            file.write_all_at(bytes, offset)?;
        }
        Ok(())
    }

    fn up_to(&mut self, len: usize) -> &mut [u8] {
        let address = self.0.as_ptr().addr();
        &mut self.0[address.next_multiple_of(ALIGNMENT) - address..][..len.min(BYTES)]
    }
}
