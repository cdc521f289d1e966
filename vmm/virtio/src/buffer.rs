//! Scattered guest memory, and I/O on it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};

use libc::{c_int, iovec};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};

/// A range of guest addresses as the guest gave it: it may lie outside RAM.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: u64,
    pub len: usize,
}

/// The readable or the writable part of a chain. Addresses are checked on each use.
#[derive(Default)]
pub(crate) struct Buffer(Vec<Span>);

impl Buffer {
    pub fn push(&mut self, span: Span) {
        if span.len > 0 {
            self.0.push(span);
        }
    }

    pub fn spans(&self) -> &[Span] {
        &self.0
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|span| span.len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes and returns the first `len` bytes, or all of them if there are fewer.
    pub fn take(&mut self, mut len: usize) -> Self {
        let mut front = Self::default();
        self.0.retain_mut(|span| {
            let taken = len.min(span.len);
            front.push(Span {
                start: span.start,
                len: taken,
            });
            len -= taken;
            // Saturating keeps a span that wraps around outside RAM.
            span.start = span.start.saturating_add(taken as u64);
            span.len -= taken;
            span.len > 0
        });
        front
    }

    /// Fails unless the whole buffer is in RAM.
    pub fn check(&self, memory: &GuestMemoryMmap) -> io::Result<()> {
        self.slices(memory).map(drop)
    }

    /// Fills `bytes` from the front of the buffer, and consumes that much.
    pub fn get(&mut self, memory: &GuestMemoryMmap, bytes: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        for slice in self.take_exact(bytes.len())?.slices(memory)? {
            done += slice.copy_to(&mut bytes[done..]);
        }
        Ok(())
    }

    /// Copies `bytes` to the front of the buffer, and consumes that much.
    pub fn put(&mut self, memory: &GuestMemoryMmap, bytes: &[u8]) -> io::Result<()> {
        let mut done = 0;
        for slice in self.take_exact(bytes.len())?.slices(memory)? {
            slice.copy_from(&bytes[done..]);
            done += slice.len();
        }
        Ok(())
    }

    /// One `readv` into the buffer, or one `preadv` if there is an offset.
    pub fn read_from(
        &self,
        memory: &GuestMemoryMmap,
        file: impl AsFd,
        offset: Option<i64>,
    ) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: `vectored` passes `count` vectors into mapped guest RAM, to which Rust holds no
        // references, so the kernel may write there.
        self.vectored(memory, |vectors, count| unsafe {
            match offset {
                Some(offset) => libc::preadv(fd, vectors, count, offset),
                None => libc::readv(fd, vectors, count),
            }
        })
    }

    /// One `writev` from the buffer, or one `pwritev` if there is an offset.
    pub fn write_to(
        &self,
        memory: &GuestMemoryMmap,
        file: impl AsFd,
        offset: Option<i64>,
    ) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: `vectored` passes `count` vectors into mapped guest RAM, which is only read.
        self.vectored(memory, |vectors, count| unsafe {
            match offset {
                Some(offset) => libc::pwritev(fd, vectors, count, offset),
                None => libc::writev(fd, vectors, count),
            }
        })
    }

    fn vectored(
        &self,
        memory: &GuestMemoryMmap,
        call: impl Fn(*const iovec, c_int) -> isize,
    ) -> io::Result<usize> {
        let guards: Vec<_> = self
            .slices(memory)?
            .iter()
            .map(VolatileSlice::ptr_guard_mut)
            .collect();
        let vectors: Vec<_> = guards
            .iter()
            .map(|guard| iovec {
                iov_base: guard.as_ptr().cast(),
                iov_len: guard.len(),
            })
            .collect();
        let count = c_int::try_from(vectors.len()).map_err(io::Error::other)?;
        loop {
            match usize::try_from(call(vectors.as_ptr(), count))
                .map_err(|_| io::Error::last_os_error())
            {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }

    fn take_exact(&mut self, len: usize) -> io::Result<Self> {
        match self.len() {
            have if have < len => Err(io::Error::other(format!(
                "a buffer has {have} bytes where {len} are needed"
            ))),
            _ => Ok(self.take(len)),
        }
    }

    fn slices<'m>(&self, memory: &'m GuestMemoryMmap) -> io::Result<Vec<VolatileSlice<'m>>> {
        let slice = |&Span { start, len }| {
            memory.get_slice(GuestAddress(start), len).map_err(|_| {
                io::Error::other(format!("{len} bytes at {start:#x} are not in guest RAM"))
            })
        };
        self.0.iter().map(slice).collect()
    }
}
