//! Descriptors that come and go while a VM runs, kept for the next daemon.
//!
//! They wait as messages in a socket, both of whose ends are in the VM's descriptor store.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bellows_process::rights;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, setsockopt, socketpair, sockopt,
};
use nix::{setsockopt_impl, sockopt_impl};
use serde::Serialize;
use serde::de::DeserializeOwned;

const LABEL_BYTES: usize = 256;
/// Room for two of each label of a VM with all its DIMM slots filled.
const CAPACITY_BYTES: usize = 4 << 20;

sockopt_impl!(
    PeekOffset,
    SetOnly,
    libc::SOL_SOCKET,
    libc::SO_PEEK_OFF,
    libc::c_int
);

/// A label, and the descriptors that are under it.
type Item<T> = (T, Vec<OwnedFd>);

pub struct Shelf {
    back: OwnedFd,
    front: OwnedFd,
    /// How many labels are on it.
    count: usize,
}

impl Shelf {
    pub fn new() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (back, front) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        // Where the host allows less, the shelf is only full sooner.
        let _ = setsockopt(&back, sockopt::SndBufForce, &CAPACITY_BYTES);
        let count = 0;
        Ok(Self { back, front, count })
    }

    pub fn ends(&self) -> [BorrowedFd<'_>; 2] {
        [self.back.as_fd(), self.front.as_fd()]
    }

    /// Takes copies of [`Self::ends`], and copies all that is on the shelf, oldest first.
    pub fn open<T: DeserializeOwned>(
        [back, front]: [OwnedFd; 2],
    ) -> io::Result<(Self, Vec<Item<T>>)> {
        setsockopt(&front, PeekOffset, &0)?;
        let (mut label, mut items) = (vec![0; LABEL_BYTES], Vec::new());
        loop {
            match rights::receive(&front, &mut label, MsgFlags::MSG_PEEK) {
                Ok((length, fds)) => items.push((serde_json::from_slice(&label[..length])?, fds)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        let count = items.len();
        Ok((Self { back, front, count }, items))
    }

    /// The old items go only once all new ones are there, so a kill may leave some of both.
    pub fn replace<T: Serialize>(&mut self, items: &[(T, Vec<BorrowedFd<'_>>)]) -> io::Result<()> {
        for (label, fds) in items {
            rights::send(&self.back, &serde_json::to_vec(label)?, fds)?;
            self.count += 1;
        }
        while self.count > items.len() {
            // Descriptors that are not asked for are closed.
            nix::unistd::read(&self.front, &mut [0])?;
            self.count -= 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_shelf_keeps_its_latest_items_for_any_number_of_readers_and_closes_the_rest() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut shelf = Shelf::new().unwrap();
        shelf.replace(&[(1, vec![writer.as_fd()])]).unwrap();
        drop(writer);
        let kept = |label, fds| (label, vec![reader.as_fd(); fds]);
        shelf
            .replace(&[kept(2, 3), kept(30, 0), kept(4, 1)])
            .unwrap();
        for _ in 0..2 {
            let ends = shelf.ends().map(|end| end.try_clone_to_owned().unwrap());
            let (_, items) = Shelf::open::<u32>(ends).unwrap();
            let found = items.iter().map(|(label, fds)| (*label, fds.len()));
            assert!(found.eq([(2, 3), (30, 0), (4, 1)]));
        }
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    }
}
