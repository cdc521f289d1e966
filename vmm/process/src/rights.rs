//! Passing descriptors: over a Unix socket, or down to a program that is started.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The most descriptors that the kernel takes in one message.
const MAX_DESCRIPTORS: usize = 253;

/// Sends the start of `bytes` or more with `fds`, and says how many bytes went.
pub fn send(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let fds: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[][..] } else { &rights };
    let (socket, bytes) = (socket.as_fd().as_raw_fd(), [IoSlice::new(bytes)]);
    loop {
        match sendmsg::<()>(socket, &bytes, control, MsgFlags::MSG_NOSIGNAL, None) {
            Err(Errno::EINTR) => {}
            sent => return Ok(sent?),
        }
    }
}

/// Says how many bytes came, and returns the descriptors that came with them.
pub fn receive(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: MsgFlags,
) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let (socket, flags) = (socket.as_fd(), flags | MsgFlags::MSG_CMSG_CLOEXEC);
    loop {
        let mut buffers = [IoSliceMut::new(buffer)];
        let message = match recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags)
        {
            Err(Errno::EINTR) => continue,
            message => message?,
        };
        let mut fds = Vec::new();
        // There is room for the most that are sent, so some are cut off only if they cannot be opened.
        for control in message.cmsgs().map_err(|_| Errno::EMFILE)? {
            if let ControlMessageOwned::ScmRights(received) = control {
                // SAFETY: the kernel has just installed these descriptors, and nothing else has them.
                let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
                fds.extend(received.into_iter().map(own));
            }
        }
        return Ok((message.bytes, fds));
    }
}

/// Has `command` start with `fds` open under their present numbers. Keep them open until it has.
pub fn bequeath(command: &mut Command, fds: &[impl AsFd]) {
    let numbers: Vec<_> = fds.iter().map(|fd| fd.as_fd().as_raw_fd()).collect();
    let keep_open = move || {
        for &fd in &numbers {
            // SAFETY: F_SETFD takes an integer, and changes only this child's descriptor table.
            Errno::result(unsafe { libc::fcntl(fd, libc::F_SETFD, 0) })?;
        }
        Ok(())
    };
    // SAFETY: the hook only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(keep_open) };
}
