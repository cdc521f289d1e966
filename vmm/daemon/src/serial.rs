//! A VM's serial console, for any number of listeners that come and go.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::sys::socket::{MsgFlags, send};
use parking_lot::Mutex;
use tokio::sync::broadcast;

const SCROLLBACK_BYTES: usize = 64 << 10;
/// Chunks that a slow listener may fall behind by. It never holds the guest up.
const BACKLOG: usize = 256;

pub struct Serial {
    output: Mutex<Output>,
    input: Mutex<Option<UnixStream>>,
}

struct Output {
    scrollback: VecDeque<u8>,
    /// Gone once the last [`Writer`] is.
    listeners: Option<broadcast::Sender<Arc<[u8]>>>,
}

impl Serial {
    /// Also returns the writer for the guest's output.
    pub fn new() -> (Arc<Self>, Writer) {
        let output = Output {
            scrollback: VecDeque::new(),
            listeners: Some(broadcast::Sender::new(BACKLOG)),
        };
        let serial = Arc::new(Self {
            output: Mutex::new(output),
            input: Mutex::default(),
        });
        (Arc::clone(&serial), Writer(Arc::new(Open(serial))))
    }

    pub fn connect(&self, input: UnixStream) {
        *self.input.lock() = Some(input);
    }

    /// The last 64 KiB of output, and what follows it.
    pub fn listen(&self) -> (Vec<u8>, broadcast::Receiver<Arc<[u8]>>) {
        let output = self.output.lock();
        let listeners = output.listeners.as_ref();
        let rest = listeners.map_or_else(|| broadcast::channel(1).1, broadcast::Sender::subscribe);
        (output.scrollback.iter().copied().collect(), rest)
    }

    /// Types as much as the guest can take now. `WouldBlock` means try again shortly.
    pub fn type_in(&self, bytes: &[u8]) -> io::Result<usize> {
        let input = self.input.lock();
        let input = input.as_ref().ok_or(io::ErrorKind::WouldBlock)?;
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        Ok(send(input.as_raw_fd(), bytes, flags)?)
    }
}

/// The end of its last copy closes the listeners' channels.
#[derive(Clone)]
pub struct Writer(Arc<Open>);

struct Open(Arc<Serial>);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut output = self.0.0.output.lock();
        output.scrollback.extend(bytes);
        let excess = output.scrollback.len().saturating_sub(SCROLLBACK_BYTES);
        output.scrollback.drain(..excess);
        // This fails only when nobody is listening.
        let _ = (output.listeners.as_ref()).map(|listeners| listeners.send(bytes.into()));
        drop(output);
        // A guest writes a byte at a time. Letting them gather keeps the chunks few.
        if bytes.len() < 64 {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.output.lock().listeners = None;
    }
}
