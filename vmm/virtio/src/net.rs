//! The network device, and the tap behind it.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use libc::{c_int, c_short, c_ulong};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollFlags;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC,
};
use vm_memory::GuestMemoryMmap;

use crate::device::{Backend, Features, Profile, Wait};
use crate::queue::{Queue, Request};
use crate::signals::Signals;
use crate::warn::warn;

/// The header before each frame. It ends with a 16-bit count of buffers, which a tap does not set.
const HEADER_BYTES: u8 = 12;

/// Opens the tap interface `name` for [`Net::new`].
///
/// With `CAP_NET_ADMIN`, one that does not exist is created, and lasts until the file is closed.
pub fn open_tap(name: &str) -> io::Result<File> {
    // The kernel would take an empty name, or one with `%`, as a pattern for a new name.
    if name.is_empty() || name.len() >= libc::IFNAMSIZ || name.contains(['\0', '%']) {
        let message = format!("tap name {name:?} must be 1 to 15 bytes, without % or NUL");
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_flags: c_short::try_from(flags).map_err(io::Error::other)?,
        },
    };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    let mut open = || -> io::Result<File> {
        let tap = File::options()
            .read(true)
            .write(true)
            .open("/dev/net/tun")?;
        let (fd, header_bytes) = (tap.as_raw_fd(), c_int::from(HEADER_BYTES));
        // SAFETY: `TUNSETIFF` reads and writes one `ifreq`, which `request` is.
        Errno::result(unsafe { libc::ioctl(fd, libc::TUNSETIFF, &raw mut request) })?;
        // SAFETY: `TUNSETVNETHDRSZ` reads one `int`, which `header_bytes` is.
        Errno::result(unsafe { libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &raw const header_bytes) })?;
        Ok(tap)
    };
    open().map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot open tap {name:?} through /dev/net/tun: {error}"),
        )
    })
}

/// An Ethernet card with checksum and TCP segmentation offloads.
///
/// While the guest has no buffers, frames wait in the tap's own bounded queue.
pub struct Net {
    tap: File,
    mac: [u8; 6],
}

impl Net {
    /// Creates the device on a file from [`open_tap`], and makes that non-blocking.
    pub fn new(tap: File, mac: [u8; 6]) -> io::Result<Self> {
        let flags = OFlag::from_bits_retain(fcntl(&tap, FcntlArg::F_GETFL)?);
        fcntl(&tap, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
        Ok(Self { tap, mac })
    }

    /// Sends a reverse ARP request from `mac`, by which switches learn where a card has moved to.
    pub fn announce(mut tap: &File, mac: [u8; 6]) -> io::Result<()> {
        // Its type; then Ethernet, IPv4, the lengths of their addresses, and the operation.
        const REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 8, 0, 6, 4, 0, 3];
        const LEAST_FRAME_BYTES: usize = 60;
        let header = [0; HEADER_BYTES as usize];
        let mut frame = [&header[..], &[0xff; 6], &mac, &REQUEST, &mac, &[0; 4], &mac].concat();
        frame.resize(header.len() + LEAST_FRAME_BYTES, 0);
        tap.write_all(&frame)
    }

    fn receive(&self, queue: &mut Queue, memory: &GuestMemoryMmap) -> io::Result<PollFlags> {
        let header_bytes = usize::from(HEADER_BYTES);
        while let Some(Request {
            head, mut writable, ..
        }) = queue.pop()?
        {
            if writable.len() <= header_bytes || writable.check(memory).is_err() {
                warn("net: unusable buffer at descriptor", head);
                queue.complete(head, 0)?;
                continue;
            }
            match writable.read_from(memory, &self.tap, None) {
                Ok(len) if len >= header_bytes => {
                    writable.take(header_bytes - 2);
                    writable.put(memory, &1u16.to_le_bytes())?;
                    queue.complete(head, len)?;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    queue.put_back();
                    return Ok(PollFlags::POLLIN);
                }
                // The tap dropped a frame that no header can describe.
                Err(error) if error.kind() == ErrorKind::InvalidInput => queue.complete(head, 0)?,
                // The tap is gone, and polling it would return at once for ever.
                result => {
                    warn(
                        "net: cannot read the tap",
                        result.err().unwrap_or(ErrorKind::UnexpectedEof.into()),
                    );
                    queue.put_back();
                    break;
                }
            }
        }
        Ok(PollFlags::empty())
    }

    fn transmit(&self, queue: &mut Queue, memory: &GuestMemoryMmap) -> io::Result<PollFlags> {
        while let Some(request) = queue.pop()? {
            match request.readable.write_to(memory, &self.tap, None) {
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    queue.put_back();
                    return Ok(PollFlags::POLLOUT);
                }
                Err(error) => warn("net: dropped a frame", error),
            }
            queue.complete(request.head, 0)?;
        }
        Ok(PollFlags::empty())
    }
}

impl Backend for Net {
    fn attach(&mut self, _: &GuestMemoryMmap, _: &Arc<Signals>) -> Profile {
        Profile {
            name: "net",
            id: VIRTIO_ID_NET,
            features: Features::of(&[
                VIRTIO_NET_F_MAC,
                VIRTIO_NET_F_CSUM,
                VIRTIO_NET_F_HOST_TSO4,
                VIRTIO_NET_F_HOST_TSO6,
                VIRTIO_NET_F_GUEST_CSUM,
                VIRTIO_NET_F_GUEST_TSO4,
                VIRTIO_NET_F_GUEST_TSO6,
            ]),
            queues: 2,
            config: Box::new(self.mac.to_vec()),
        }
    }

    fn activate(&mut self, features: Features) {
        let offloads = [
            (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
            (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
            (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
        ];
        let flags: c_ulong = offloads
            .into_iter()
            .filter(|&(feature, _)| features.has(feature) && features.has(VIRTIO_NET_F_GUEST_CSUM))
            .map(|(_, flag)| c_ulong::from(flag))
            .sum();
        // SAFETY: `TUNSETOFFLOAD` takes its flags by value and touches no memory.
        let result = unsafe { libc::ioctl(self.tap.as_raw_fd(), libc::TUNSETOFFLOAD, flags) };
        if let Err(errno) = Errno::result(result) {
            warn("net: cannot set the tap's offloads", errno);
        }
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> io::Result<Wait> {
        // Sending first lets an immediate answer arrive in the same turn.
        let output = self.transmit(&mut queues[1], memory)?;
        let input = self.receive(&mut queues[0], memory)?;
        Ok(Wait::file(input | output))
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.tap.as_fd())
    }
}
