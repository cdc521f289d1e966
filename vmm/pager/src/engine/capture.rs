//! How far a copy of a guest's memory has come, and the socket that it goes out on.
//!
//! Each shipment goes after its length, in four bytes. The reader sends one byte once the guest is paused
//! for good, and hangs up to call the copy off.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use bellows_compressor::snapshot::{Mark, Shipment};
use bellows_policy::Convergence;
use bellows_policy::tuning::COPY_STALL;

use crate::units::narrow;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// For its turn, and for DRAM.
    Waiting,
    Copying,
    /// The reader has been told that it may pause the guest.
    Ready,
    /// It has.
    Finishing,
    /// The last shipment is on its way.
    Ending,
    /// The guest's pages are being made writable again.
    Releasing,
}

pub(super) struct Capture {
    socket: UnixStream,
    pub stage: Stage,
    /// Devices may write to its pages past write protection.
    pub may_pin: bool,
    pub convergence: Convergence,
    /// Where the pass, or the releasing, goes on.
    pub cursor: u32,
    pub shipment: Shipment,
    /// How much of that has been sent, its length included.
    sent: usize,
    taken_at: Instant,
    /// A courier is reading spilled pages for it. Nothing is sent meanwhile.
    pub is_loading: bool,
    /// What it takes of the budget.
    pub bytes: u64,
}

impl Capture {
    /// `socket` does not block.
    pub fn new(socket: UnixStream, may_pin: bool) -> Self {
        Self {
            socket,
            stage: Stage::Waiting,
            may_pin,
            convergence: Convergence::default(),
            cursor: 0,
            shipment: Shipment::default(),
            sent: 0,
            taken_at: Instant::now(),
            is_loading: false,
            bytes: 0,
        }
    }

    /// Ends the copy, and tells the reader why.
    pub fn fail(&mut self, reason: String) {
        self.shipment.mark(Mark::Failed(reason));
        self.stage = Stage::Ending;
    }

    /// Sends as much of the shipment as the reader takes, and says whether that was all.
    pub fn send(&mut self) -> io::Result<bool> {
        let body = self.shipment.as_bytes();
        let length = narrow::<u32>(body.len()).to_le_bytes();
        while !body.is_empty() && self.sent < length.len() + body.len() {
            let rest = match self.sent.checked_sub(length.len()) {
                None => &length[self.sent..],
                Some(at) => &body[at..],
            };
            match self.socket.write(rest) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                written => self.sent += written?,
            }
        }
        (self.sent, self.taken_at) = (0, Instant::now());
        self.shipment.clear();
        Ok(true)
    }

    /// Whether the reader says that the guest is paused. An error means that it has gone.
    pub fn hears_of_pause(&mut self) -> io::Result<bool> {
        match self.socket.read_exact(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            heard => heard.map(|()| true),
        }
    }

    /// Whether anyone still waits for the copy.
    pub fn has_reader(&mut self) -> bool {
        // Nothing is written, so this fails only if the other end has been shut.
        self.stage != Stage::Releasing && self.socket.write(&[]).is_ok()
    }

    /// Whether the guest has to wait before it changes another page, while so many are `owed`.
    pub fn holds_guest(&self, owed: u32) -> bool {
        matches!(self.stage, Stage::Copying | Stage::Ready)
            && self.convergence.holds_guest(owed)
            && self.taken_at.elapsed() < COPY_STALL
    }
}
