//! The driver's end of the control socket.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellows_process::rights;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessage, MsgFlags, recv, sendmsg};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::protocol::{Answer, MAX_MESSAGE_BYTES, Request, Status, Wanted, decode, encode};

const READY_TIMEOUT_MS: u16 = 60_000;
const TOO_OLD: &str =
    "the VM runs in a VMM from before snapshots, and needs a `bellows reboot` first";

/// How far the latest save has come.
enum Saving {
    /// The socket is full, or the VMM has yet to show that it can save.
    Unsent(OwnedFd),
    /// Its id is random, so that the outcome of an earlier handle's save is not taken for it.
    Sent(u64),
    Ended(Result<(), String>),
}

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
    /// Unknown until the VMM has been heard.
    can_save: Option<bool>,
    saving: Option<Saving>,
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
            can_save: None,
            saving: None,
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
        self.hear(&buffer[..length])?;
        Ok(userfaultfd)
    }

    /// Asks for `wanted`, and returns the last status that the VMM has sent.
    pub fn poll(&mut self, wanted: Wanted) -> Result<Status> {
        if wanted.running && matches!(self.saving, Some(Saving::Unsent(_))) {
            let cause = "the guest was resumed before the VMM was asked to save it";
            self.saving = Some(Saving::Ended(Err(cause.to_owned())));
        }
        let status = self.listen()?;
        let request = Request::Want {
            wanted,
            presses_power_button: self.presses_power_button,
        };
        if (self.unanswered.is_empty() || self.last_sent != Some(wanted))
            && self.send(&request, None)?
        {
            (self.last_sent, self.presses_power_button) = (Some(wanted), false);
            self.unanswered.push_back(Instant::now());
        }
        Ok(status)
    }

    /// Has the next request press the guest's power button.
    pub fn press_power_button(&mut self) {
        self.presses_power_button = true;
    }

    /// Like [`Self::poll`], without asking. A VMM also sends its status unasked, when its guest resets or
    /// powers off and when a save ends.
    pub fn listen(&mut self) -> Result<Status> {
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        loop {
            match recv(self.socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
                Ok(0) => bail!("the VMM closed its control socket"),
                Ok(length) => self.hear(&buffer[..length])?,
                Err(Errno::EAGAIN) => break,
                Err(errno) => return Err(errno).context("cannot hear from the VMM"),
            }
            self.heard_at = Instant::now();
            self.answered |= self.unanswered.pop_front().is_some();
        }
        self.send_save()?;
        let mut status = self.status;
        status.available_age = status.available_age.saturating_add(self.heard_at.elapsed());
        Ok(status)
    }

    /// Has the VMM freeze the guest, flush its disks, and write all its state but RAM to the empty
    /// `file`. [`Self::saved`] tells how that ends.
    ///
    /// After a save that succeeds, nothing changes guest RAM or a disk until a [`Self::poll`] wants
    /// the guest running. Such a poll also calls off a save that has not begun.
    ///
    /// A VMM from before snapshots is never asked. That is an error here if this handle has heard
    /// from the VMM, and otherwise the outcome once it has.
    pub fn save(&mut self, file: BorrowedFd<'_>) -> Result<()> {
        let result = self.begin_save(file);
        if let Err(error) = &result {
            self.saving = Some(Saving::Ended(Err(format!("{error:#}"))));
        }
        result
    }

    /// The outcome of this handle's latest [`Self::save`], once [`Self::poll`] or [`Self::listen`]
    /// has heard it.
    pub fn saved(&mut self) -> Option<Result<()>> {
        match &self.saving {
            Some(Saving::Ended(outcome)) => Some(outcome.clone().map_err(|cause| anyhow!(cause))),
            _ => None,
        }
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
        let _ = self.send(&Request::Quit, None);
    }

    fn hear(&mut self, message: &[u8]) -> Result<()> {
        let answer: Answer = decode(message)?;
        (self.status, self.can_save) = (answer.status, Some(answer.can_save));
        if let (Some(Saving::Sent(id)), Some(outcome)) = (&self.saving, answer.last_save)
            && outcome.id == *id
        {
            self.saving = Some(Saving::Ended(outcome.error.map_or(Ok(()), Err)));
        }
        Ok(())
    }

    fn begin_save(&mut self, file: BorrowedFd<'_>) -> Result<()> {
        self.saving = None;
        self.listen()?;
        ensure!(self.can_save != Some(false), TOO_OLD);
        let bytes = rustix::fs::fstat(file)?.st_size;
        ensure!(
            bytes == 0,
            "the file for the state holds {bytes} bytes already"
        );
        self.saving = Some(Saving::Unsent(file.try_clone_to_owned()?));
        self.send_save()
    }

    fn send_save(&mut self) -> Result<()> {
        match (&self.saving, self.can_save) {
            (Some(Saving::Unsent(file)), Some(true)) => {
                let mut id = [0u8; 8];
                getrandom(&mut id, GetRandomFlags::empty())?;
                let id = u64::from_ne_bytes(id);
                if self.send(&Request::Save { id }, Some(file))? {
                    // The save pauses the guest, so what was last asked for no longer holds.
                    (self.saving, self.last_sent) = (Some(Saving::Sent(id)), None);
                    self.unanswered.push_back(Instant::now());
                }
            }
            (Some(Saving::Unsent(_)), Some(false)) => {
                self.saving = Some(Saving::Ended(Err(TOO_OLD.to_owned())));
            }
            _ => {}
        }
        Ok(())
    }

    /// Says whether the socket had room.
    fn send(&self, request: &Request, file: Option<&OwnedFd>) -> Result<bool> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let (message, file) = (encode(request)?, file.map(|file| [file.as_raw_fd()]));
        let rights = file.as_ref().map(|file| ControlMessage::ScmRights(file));
        let (socket, bytes) = (self.socket.as_raw_fd(), [IoSlice::new(message.as_bytes())]);
        match sendmsg::<()>(socket, &bytes, rights.as_slice(), flags, None) {
            Ok(_) => Ok(true),
            Err(Errno::EAGAIN) => Ok(false),
            Err(errno) => Err(errno).context("cannot reach the VMM"),
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, send, socketpair};

    use super::*;

    #[test]
    fn a_vmm_from_before_snapshots_is_never_asked_to_save() {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let (ours, vmm) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags).unwrap();
        let (mut control, file) = (Control::new(ours), tempfile::tempfile().unwrap());
        control.save(file.as_fd()).unwrap();
        control.poll(Wanted::default()).unwrap();
        assert!(control.saved().is_none());
        let answer = br#"{"version":1,"body":{"running":false,"reboots":3,"powered_off":false,
            "balloon_bytes":0,"available_bytes":null,"available_age":{"secs":0,"nanos":0}}}"#;
        send(vmm.as_raw_fd(), answer, MsgFlags::empty()).unwrap();
        assert_eq!(control.listen().unwrap().reboots, 3);
        assert_eq!(control.saved().unwrap().unwrap_err().to_string(), TOO_OLD);
        assert_eq!(control.save(file.as_fd()).unwrap_err().to_string(), TOO_OLD);

        let mut buffer = [0; MAX_MESSAGE_BYTES];
        let mut next = || {
            let length = recv(vmm.as_raw_fd(), &mut buffer, MsgFlags::empty()).ok()?;
            Some(decode::<Request>(&buffer[..length]).unwrap())
        };
        assert!(matches!(
            [next(), next()],
            [Some(Request::Want { .. }), None]
        ));
    }
}
