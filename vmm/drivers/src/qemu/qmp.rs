//! A QMP client that never blocks.
//!
//! QEMU answers from its main loop, which stands still while it or a vCPU that it waits for is in
//! a page fault. So requests carry ids, and replies are collected whenever they come. The `qapi`
//! crate offers only blocking or async calls.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::mem::take;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellows_process::rights;
use serde_json::{Value, json};

const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// Something that QEMU said. `T` is the caller's tag for a request.
#[derive(Debug, PartialEq)]
pub enum Message<T> {
    Reply(T, Result<Value, String>),
    Event { name: String, data: Value },
}

pub struct Qmp<T> {
    socket: UnixStream,
    input: Vec<u8>,
    output: Vec<u8>,
    /// Goes with the next bytes. QEMU keeps it for the request that takes one.
    descriptor: Option<OwnedFd>,
    next_id: u64,
    pending: BTreeMap<u64, (T, Instant)>,
    /// The next line may be the rest of one that another client began to read.
    torn: bool,
}

impl<T> AsFd for Qmp<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<T: PartialEq> Qmp<T> {
    pub fn new(socket: UnixStream) -> Result<Self> {
        socket.set_nonblocking(true)?;
        let pending = BTreeMap::new();
        Ok(Self {
            socket,
            input: Vec::new(),
            output: Vec::new(),
            descriptor: None,
            next_id: 0,
            pending,
            torn: false,
        })
    }

    /// Takes over from a client that was killed, and whose replies may still come.
    pub fn rejoin(socket: UnixStream) -> Result<Self> {
        let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC)?;
        Ok(Self {
            // No client before this one has made a request in each microsecond.
            next_id: Duration::from(now).as_micros().try_into()?,
            torn: true,
            ..Self::new(socket)?
        })
    }

    /// Sends a request unless one with this tag is unanswered, so that a stalled QEMU builds up no
    /// queue. Returns whether it was sent.
    pub fn request(&mut self, tag: T, command: &str, arguments: Value) -> bool {
        if self.awaits(&tag) {
            return false;
        }
        let request = json!({"execute": command, "arguments": arguments, "id": self.next_id});
        self.output.extend(format!("{request}\n").bytes());
        self.pending.insert(self.next_id, (tag, Instant::now()));
        self.next_id += 1;
        self.flush();
        true
    }

    /// Like [`Self::request`], with a descriptor. Only one such request may be unanswered.
    pub fn request_with(&mut self, tag: T, command: &str, arguments: Value, descriptor: OwnedFd) {
        self.descriptor = Some(descriptor);
        self.request(tag, command, arguments);
    }

    /// Whether a request with this tag is unanswered.
    pub fn awaits(&self, tag: &T) -> bool {
        self.pending.values().any(|(pending, _)| pending == tag)
    }

    /// How long the oldest unanswered request has waited.
    pub fn longest_wait(&self) -> Duration {
        let oldest = self.pending.values().next();
        oldest.map_or(Duration::ZERO, |(_, sent)| sent.elapsed())
    }

    fn flush(&mut self) {
        let descriptor = self.descriptor.as_ref().map(AsFd::as_fd);
        // A closed socket shows in `receive`, after what QEMU said last.
        if let Ok(written) = rights::send(&self.socket, &self.output, descriptor.as_slice()) {
            self.descriptor = None;
            self.output.drain(..written);
        }
    }

    /// Returns the next message, if all of one has arrived.
    pub fn receive(&mut self) -> Result<Option<Message<T>>> {
        if !self.output.is_empty() {
            self.flush();
        }
        while let Some(line) = self.read_line()? {
            let mut value: Value = match (serde_json::from_slice(&line), take(&mut self.torn)) {
                (Err(_), true) => continue,
                (value, _) => value.context("QEMU's monitor sent malformed JSON")?,
            };
            if let Some(name) = value["event"].as_str().map(str::to_owned) {
                let data = value["data"].take();
                return Ok(Some(Message::Event { name, data }));
            }
            if let Some((tag, _)) = value["id"].as_u64().and_then(|id| self.pending.remove(&id)) {
                let result = match value["error"]["desc"].as_str() {
                    Some(description) => Err(description.to_owned()),
                    None => Ok(value["return"].take()),
                };
                return Ok(Some(Message::Reply(tag, result)));
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> Result<Option<Vec<u8>>> {
        let mut buffer = [0; 4096];
        loop {
            if let Some(end) = self.input.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.input.drain(..=end).collect()));
            }
            ensure!(
                self.input.len() < MAX_MESSAGE_BYTES,
                "QEMU's monitor sent an endless line"
            );
            match self.socket.read(&mut buffer) {
                Ok(0) => bail!("QEMU closed its monitor"),
                Ok(length) => self.input.extend(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error).context("cannot read QEMU's monitor"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn pair() -> (Qmp<char>, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        (Qmp::new(ours).unwrap(), theirs)
    }

    #[test]
    fn replies_are_matched_by_id_across_partial_reads() {
        let (mut qmp, mut qemu) = pair();
        assert!(qmp.request('a', "stop", json!({})));
        assert!(qmp.request('b', "balloon", json!({})));
        qemu.write_all(b"{\"QMP\": {}}\r\n{\"id\": 1, \"error\": {\"de")
            .unwrap();
        assert_eq!(qmp.receive().unwrap(), None);
        qemu.write_all(b"sc\": \"no\"}}\r\n{\"id\": 0, \"return\": 7}\r\n")
            .unwrap();
        assert_eq!(
            qmp.receive().unwrap(),
            Some(Message::Reply('b', Err("no".into())))
        );
        assert_eq!(
            qmp.receive().unwrap(),
            Some(Message::Reply('a', Ok(json!(7))))
        );
        assert_eq!(qmp.longest_wait(), Duration::ZERO);
    }

    #[test]
    fn a_stalled_qemu_builds_up_no_queue() {
        let (mut qmp, _qemu) = pair();
        assert!(qmp.request('a', "stop", json!({})));
        assert!(!qmp.request('a', "stop", json!({})));
        assert_eq!(qmp.receive().unwrap(), None);
    }

    #[test]
    fn last_words_come_before_the_hang_up() {
        let (mut qmp, mut qemu) = pair();
        qemu.write_all(b"{\"event\": \"SHUTDOWN\", \"data\": 1}\n")
            .unwrap();
        drop(qemu);
        let event = Message::Event {
            name: "SHUTDOWN".into(),
            data: json!(1),
        };
        assert_eq!(qmp.receive().unwrap(), Some(event));
        assert!(qmp.receive().is_err());
    }
}
