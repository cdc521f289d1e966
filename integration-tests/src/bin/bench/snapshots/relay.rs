//! Counts what one daemon sends another, on loopback.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use anyhow::Result;

/// It listens for the rest of the process's life.
pub struct Relay {
    pub address: SocketAddr,
    sent_bytes: Arc<AtomicU64>,
}

pub fn listen() -> io::Result<TcpListener> {
    TcpListener::bind("127.0.0.1:0")
}

impl Relay {
    pub fn to(destination: SocketAddr) -> Result<Self> {
        let (listener, sent_bytes) = (listen()?, Arc::<AtomicU64>::default());
        let (address, counter) = (listener.local_addr()?, Arc::clone(&sent_bytes));
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                // The sender sees a failure as a closed connection.
                let _ = join(near, destination, &counter);
            }
        });
        Ok(Self {
            address,
            sent_bytes,
        })
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Ordering::Relaxed)
    }
}

fn join(near: TcpStream, destination: SocketAddr, counter: &Arc<AtomicU64>) -> io::Result<()> {
    let far = TcpStream::connect(destination)?;
    let back = (far.try_clone()?, near.try_clone()?, Arc::default());
    for (from, to, counter) in [(near, far, Arc::clone(counter)), back] {
        to.set_nodelay(true)?;
        thread::spawn(move || carry(from, to, &counter));
    }
    Ok(())
}

fn carry(mut from: TcpStream, mut to: TcpStream, counter: &AtomicU64) {
    let mut buffer = vec![0; 256 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        counter.fetch_add(length as u64, Ordering::Relaxed);
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}
