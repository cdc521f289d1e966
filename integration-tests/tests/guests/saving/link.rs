//! A network between two daemons that a test can cut. It is on loopback.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use anyhow::Result;

#[derive(Default)]
struct Wires {
    /// None while it is cut.
    far_end: Option<SocketAddr>,
    open: Vec<TcpStream>,
}

/// Its address stays the same while the daemon behind it is restarted.
pub struct Link {
    pub address: SocketAddr,
    wires: Arc<Mutex<Wires>>,
}

impl Link {
    pub fn to(far_end: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let link = Self {
            address: listener.local_addr()?,
            wires: Arc::default(),
        };
        link.mend(far_end);
        let wires = Arc::downgrade(&link.wires);
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(wires) = wires.upgrade() else { return };
                // The sender sees a failure as a closed connection.
                let _ = join(near, &mut wires.lock().expect("no thread panics"));
            }
        });
        Ok(link)
    }

    fn wires(&self) -> MutexGuard<'_, Wires> {
        self.wires.lock().expect("no thread panics")
    }

    /// Breaks every connection, and each new one.
    pub fn cut(&self) {
        let mut wires = self.wires();
        wires.far_end = None;
        (wires.open.drain(..)).for_each(|wire| drop(wire.shutdown(Shutdown::Both)));
    }

    pub fn mend(&self, far_end: SocketAddr) {
        self.wires().far_end = Some(far_end);
    }
}

fn join(near: TcpStream, wires: &mut Wires) -> io::Result<()> {
    let far = TcpStream::connect(wires.far_end.ok_or(io::ErrorKind::NotConnected)?)?;
    for (from, to) in [(&near, &far), (&far, &near)] {
        let (mut from, mut to) = (from.try_clone()?, to.try_clone()?);
        to.set_nodelay(true)?;
        thread::spawn(move || {
            let _ = io::copy(&mut from, &mut to);
            let _ = to.shutdown(Shutdown::Both);
        });
    }
    wires.open.extend([near, far]);
    Ok(())
}

impl Drop for Link {
    fn drop(&mut self) {
        self.cut();
        self.wires = Arc::default();
        // This wakes the thread that listens, which then finds the link gone.
        let _ = TcpStream::connect(self.address);
    }
}
