//! Joins a VMM's terminal to the socket that other VMMs would take directly.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::socket::{MsgFlags, send};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

/// A new terminal that passes bytes unchanged: our non-blocking end, and the VMM's.
pub fn raw_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let ours =
        posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    grantpt(&ours).and_then(|()| unlockpt(&ours))?;
    let theirs = open_terminal(ptsname_r(&ours)?.as_ref())?;
    Ok((ours.into(), theirs))
}

/// Opens a terminal without blocking or adopting it, and makes it raw.
pub fn open_terminal(path: &Path) -> io::Result<OwnedFd> {
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
        .open(path)?;
    let mut settings = tcgetattr(&file)?;
    cfmakeraw(&mut settings);
    tcsetattr(&file, SetArg::TCSANOW, &settings)?;
    Ok(file.into())
}

/// Copies both ways until either side closes, or this is dropped.
pub struct Relay {
    _stop: PipeWriter,
}

impl Relay {
    pub fn start(socket: OwnedFd, terminal: OwnedFd) -> io::Result<Self> {
        let (stopped, _stop) = io::pipe()?;
        // Every error means that one side has gone.
        let relay = move || relay(socket.as_fd(), terminal.as_fd(), stopped.as_fd());
        std::thread::Builder::new()
            .name("relay".into())
            .spawn(relay)?;
        Ok(Self { _stop })
    }
}

fn relay(
    socket: BorrowedFd<'_>,
    terminal: BorrowedFd<'_>,
    stopped: BorrowedFd<'_>,
) -> nix::Result<()> {
    use std::os::fd::AsRawFd;
    let ends = [socket, terminal];
    // What has been read from each end and not yet written to the other.
    let mut pending = [Vec::new(), Vec::new()];
    loop {
        let interest = |end: usize| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::POLLIN, pending[end].is_empty());
            flags.set(PollFlags::POLLOUT, !pending[1 - end].is_empty());
            PollFd::new(ends[end], flags)
        };
        let mut fds = [
            interest(0),
            interest(1),
            PollFd::new(stopped, PollFlags::POLLIN),
        ];
        retry(poll(&mut fds, PollTimeout::NONE).map(|_| 0))?;
        let events = fds.map(|fd| fd.revents().unwrap_or(PollFlags::POLLERR));
        let closed = PollFlags::POLLHUP | PollFlags::POLLERR;
        if events.iter().any(|events| events.intersects(closed)) {
            return Ok(());
        }
        for end in 0..2 {
            if events[end].contains(PollFlags::POLLIN) {
                let mut buffer = [0; 1024];
                match retry(nix::unistd::read(ends[end], &mut buffer))? {
                    Some(0) => return Ok(()),
                    read => pending[end].extend(&buffer[..read.unwrap_or(0)]),
                }
            }
            if events[end].contains(PollFlags::POLLOUT) {
                let bytes = &pending[1 - end];
                let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
                let written = match end {
                    0 => send(socket.as_raw_fd(), bytes, flags),
                    _ => nix::unistd::write(terminal, bytes),
                };
                pending[1 - end].drain(..retry(written)?.unwrap_or(0));
            }
        }
    }
}

fn retry(result: nix::Result<usize>) -> nix::Result<Option<usize>> {
    match result {
        Err(Errno::EINTR | Errno::EAGAIN) => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use nix::fcntl::{FcntlArg, fcntl};

    use super::*;

    #[test]
    fn every_byte_value_crosses_both_ways_unchanged() {
        let ((mut ours, theirs), (terminal, vmm)) =
            (UnixStream::pair().unwrap(), raw_terminal().unwrap());
        fcntl(&vmm, FcntlArg::F_SETFL(OFlag::empty())).unwrap();
        let (_relay, mut vmm) = (
            Relay::start(theirs.into(), terminal).unwrap(),
            File::from(vmm),
        );
        let sent: Vec<u8> = (0..=255).cycle().take(20_000).collect();
        let mut received = vec![0; sent.len()];
        ours.write_all(&sent).unwrap();
        vmm.read_exact(&mut received).unwrap();
        vmm.write_all(&received[..2000]).unwrap();
        ours.read_exact(&mut received[..2000]).unwrap();
        assert!(received == sent);
    }
}
