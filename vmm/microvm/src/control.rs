//! The driver's end of the control socket.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bellows_process::rights;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, recv, send};

use crate::protocol::{MAX_MESSAGE_BYTES, Request, Status, Wanted, decode, encode};

const READY_TIMEOUT_MS: u16 = 60_000;

/// Steers a VMM. Only [`Self::wait_until_ready`] blocks.
pub struct Control {
    socket: OwnedFd,
    status: Status,
    heard_at: Instant,
    answered: bool,
    last_sent: Option<Wanted>,
    presses_power_button: bool,
    /// When each unanswered request was sent.
    unanswered: VecDeque<Instant>,
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Control {
    /// Carries on from an earlier handle, on a copy of its socket.
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            status: Status::default(),
            heard_at: Instant::now(),
            answered: false,
            last_sent: None,
            presses_power_button: false,
            unanswered: VecDeque::new(),
        }
    }

    /// Waits until the VMM has mapped guest RAM, and returns a copy of its userfaultfd, on which
    /// no ioctl has been made. A VMM that cannot start exits with the reason on standard error.
    pub fn wait_until_ready(&mut self) -> Result<OwnedFd> {
        let mut watched = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        while poll(&mut watched, PollTimeout::from(READY_TIMEOUT_MS)) == Err(Errno::EINTR) {}
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        let (length, mut fds) = rights::receive(&self.socket, &mut buffer, MsgFlags::MSG_DONTWAIT)
            .context("the VMM did not become ready")?;
        let userfaultfd = fds.pop().context("the VMM sent no userfaultfd")?;
        self.status = decode(&buffer[..length])?;
        Ok(userfaultfd)
    }

    /// Asks for `wanted`, and returns the last status that the VMM has sent.
    pub fn poll(&mut self, wanted: Wanted) -> Result<Status> {
        let status = self.listen()?;
        let request = Request::Want {
            wanted,
            presses_power_button: self.presses_power_button,
        };
        if (self.unanswered.is_empty() || self.last_sent != Some(wanted)) && self.send(&request)? {
            (self.last_sent, self.presses_power_button) = (Some(wanted), false);
            self.unanswered.push_back(Instant::now());
        }
        Ok(status)
    }

    /// Has the next request press the guest's power button.
    pub fn press_power_button(&mut self) {
        self.presses_power_button = true;
    }

    /// Like [`Self::poll`], without asking. A VMM also sends its status unasked, when its guest resets or powers off.
    pub fn listen(&mut self) -> Result<Status> {
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        loop {
            match recv(self.socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
                Ok(0) => bail!("the VMM closed its control socket"),
                Ok(length) => self.status = decode(&buffer[..length])?,
                Err(Errno::EAGAIN) => break,
                Err(errno) => return Err(errno).context("cannot hear from the VMM"),
            }
            self.heard_at = Instant::now();
            self.answered |= self.unanswered.pop_front().is_some();
        }
        let mut status = self.status;
        status.available_age = status.available_age.saturating_add(self.heard_at.elapsed());
        Ok(status)
    }

    /// Whether the VMM has answered a request of this handle's.
    pub fn has_answered(&self) -> bool {
        self.answered
    }

    /// How long the oldest unanswered request has waited.
    pub fn unanswered_for(&self) -> Duration {
        self.unanswered
            .front()
            .map_or(Duration::ZERO, Instant::elapsed)
    }

    /// Asks the VMM to exit. One that has stopped listening has to be killed.
    pub fn quit(&mut self) {
        let _ = self.send(&Request::Quit);
    }

    /// Says whether the socket had room.
    fn send(&self, request: &Request) -> Result<bool> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        match send(self.socket.as_raw_fd(), encode(request)?.as_bytes(), flags) {
            Ok(_) => Ok(true),
            Err(Errno::EAGAIN) => Ok(false),
            Err(errno) => Err(errno).context("cannot reach the VMM"),
        }
    }
}
