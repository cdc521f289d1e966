//! The console device.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::poll::PollFlags;
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;
use vm_memory::GuestMemoryMmap;

use crate::device::{Backend, Features, Profile, Wait};
use crate::queue::{Queue, Request};
use crate::signals::Signals;
use crate::warn::warn;

/// One port, `hvc0` in Linux, joined to a socket.
///
/// Nothing is buffered: a slow reader on either side holds up the writer on the other. Once the
/// peer has closed the socket, the guest's output is dropped.
pub struct Console {
    stream: UnixStream,
    input_ended: bool,
    /// What remains of a request that did not fit in the socket.
    unsent: Option<Request>,
}

impl Console {
    /// Creates the device, and makes `stream` non-blocking.
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            input_ended: false,
            unsent: None,
        })
    }

    fn receive(&mut self, queue: &mut Queue, memory: &GuestMemoryMmap) -> io::Result<PollFlags> {
        while !self.input_ended
            && let Some(Request { head, writable, .. }) = queue.pop()?
        {
            if writable.is_empty() || writable.check(memory).is_err() {
                warn("console: unusable buffer at descriptor", head);
                queue.complete(head, 0)?;
                continue;
            }
            match writable.read_from(memory, &self.stream, None) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    queue.put_back();
                    return Ok(PollFlags::POLLIN);
                }
                Ok(0) | Err(_) => {
                    queue.put_back();
                    self.input_ended = true;
                }
                Ok(len) => queue.complete(head, len)?,
            }
        }
        Ok(PollFlags::empty())
    }

    fn transmit(&mut self, queue: &mut Queue, memory: &GuestMemoryMmap) -> io::Result<PollFlags> {
        loop {
            if self.unsent.is_none() {
                self.unsent = queue.pop()?;
            }
            let Some(Request { head, readable, .. }) = &mut self.unsent else {
                return Ok(PollFlags::empty());
            };
            match readable.write_to(memory, &self.stream, None) {
                Ok(len) if len == readable.len() => {}
                Ok(len) => {
                    readable.take(len);
                    return Ok(PollFlags::POLLOUT);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(PollFlags::POLLOUT);
                }
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(error) => warn("console", error),
            }
            queue.complete(*head, 0)?;
            self.unsent = None;
        }
    }
}

impl Backend for Console {
    fn attach(&mut self, _: &GuestMemoryMmap, _: &Arc<Signals>) -> Profile {
        Profile {
            name: "console",
            id: VIRTIO_ID_CONSOLE,
            features: Features::default(),
            queues: 2,
            config: Box::new(Vec::new()),
        }
    }

    fn activate(&mut self, _: Features) {
        self.unsent = None;
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> io::Result<Wait> {
        let input = self.receive(&mut queues[0], memory)?;
        let output = self.transmit(&mut queues[1], memory)?;
        Ok(Wait::file(input | output))
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.stream.as_fd())
    }
}
