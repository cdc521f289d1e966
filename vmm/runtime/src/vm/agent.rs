//! The host's end of the guest agent's port.
//!
//! Anything in the guest can write to the port. A tick's work and memory are bounded, nothing
//! blocks or is logged, and what the guest claims steers only its own balloon.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bellows_api::{IMPLICIT_BLOCK, Mac, VmStatus};
use bellows_guest::{Decoder, Figures, Identity, Line, Message, Report};
use bellows_policy::{BalloonReport, CacheLimit, Pressure};
use rustix::rand::{GetRandomFlags, getrandom};

/// Far more than an agent sends. Reading goes on without an agent too, because a Linux guest
/// spins while its output is backed up.
const BYTES_PER_TICK: usize = 16 * 1024;
const SILENCE: Duration = Duration::from_secs(3);
/// How long an agent has to confirm its guest's identity, before the status says that it has not.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Agent {
    port: UnixStream,
    decoder: Decoder,
    latest: Option<(Report, Instant)>,
    limit: CacheLimit,
    keep_free_bytes: u64,
    /// What a restored guest has yet to confirm, and when that is overdue, if it is to be missed.
    identity: Option<(Identity, Option<Instant>)>,
    concern: Option<String>,
    /// The next tick writes, although no report has come.
    speaks_first: bool,
}

impl AsFd for Agent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.port.as_fd()
    }
}

impl Agent {
    pub fn new(port: UnixStream) -> io::Result<Self> {
        port.set_nonblocking(true)?;
        Ok(Self {
            port,
            decoder: Decoder::default(),
            latest: None,
            limit: CacheLimit::default(),
            keep_free_bytes: 0,
            identity: None,
            concern: None,
            speaks_first: false,
        })
    }

    /// For a guest that goes on from a snapshot. Its agent may have given up waiting for the last host.
    pub fn greet(&mut self) {
        self.speaks_first = true;
    }

    /// Gives such a guest new entropy. A clone also gets its name, and for each old address the new one.
    pub fn renew(&mut self, clone: Option<(&str, &[(Mac, Mac)])>) -> io::Result<()> {
        let (mut id, mut entropy) = ([0; 8], [0; 32]);
        getrandom(&mut id, GetRandomFlags::empty())?;
        getrandom(&mut entropy, GetRandomFlags::empty())?;
        let (id, (name, macs)) = (u64::from_le_bytes(id), clone.unwrap_or_default());
        let macs: Vec<_> = macs.iter().map(|(old, new)| (old.0, new.0)).collect();
        // With no card, a guest that has no agent comes to no harm by another's address.
        let due = (!macs.is_empty()).then(|| Instant::now() + RECEIPT_TIMEOUT);
        self.identity = Some((Identity::new(id, name, &macs, entropy)?, due));
        Ok(())
    }

    /// What has gone wrong with that, once.
    pub fn take_concern(&mut self) -> Option<String> {
        self.concern.take()
    }

    /// Drops what the guest said before it rebooted.
    pub fn forget(&mut self) {
        (self.latest, self.limit, self.keep_free_bytes) = (None, CacheLimit::default(), 0);
        self.identity = None;
    }

    /// Decides how much the next answers ask the guest to keep free.
    pub fn limit_cache(&mut self, status: &VmStatus, pressure: Pressure) {
        let usable = status.memory_bytes.saturating_sub(status.balloon_bytes);
        let stored = status.compressed_original_bytes + status.zero_bytes;
        let held = status.resident_bytes + stored + status.spilled_bytes;
        self.keep_free_bytes = self.limit.keep_free(usable, held, pressure);
    }

    /// Reads the port, answers once if a report came, and records the agent in `status`. Returns
    /// the VMM's report with what the agent adds to it.
    pub fn tick(
        &mut self,
        now: Instant,
        status: &mut VmStatus,
        mut balloon: BalloonReport,
    ) -> BalloonReport {
        let report = self.receive();
        self.latest = report.map(|report| (report, now)).or(self.latest);
        if let Some((_, due)) = &mut self.identity
            && due.take_if(|due| now >= *due).is_some()
        {
            let concern = "no agent has answered in it, so its cards have its original's addresses";
            self.concern = Some(concern.to_owned());
        }
        if std::mem::take(&mut self.speaks_first) || report.is_some() {
            // A guest that does not read loses answers, or parts of them, which its decoder drops.
            let mut lines = Message::Figures(figures(status)).encode();
            if self.keep_free_bytes > 0 {
                lines += &Message::KeepFree(self.keep_free_bytes).encode();
            }
            lines.extend(self.identity.iter().map(|(identity, _)| identity.encode()));
            let _ = self.port.write(lines.as_bytes());
        }
        self.latest.take_if(|(_, at)| now - *at >= SILENCE);
        if let Some((report, at)) = self.latest {
            balloon.stall_percent = report.stall_percent;
            if balloon.available_bytes.is_none() || now - at <= balloon.available_age {
                balloon.available_bytes = Some(report.available_bytes);
                balloon.available_age = now - at;
            }
        }
        balloon.available_bytes = balloon.available_bytes.map(|n| n.min(status.memory_bytes));
        status.agent_connected = self.latest.is_some();
        status.guest_stall_percent = balloon.stall_percent;
        status.guest_available_bytes = balloon.available_bytes.filter(|_| !balloon.is_stale());
        balloon
    }

    fn receive(&mut self) -> Option<Report> {
        let mut buffer = [0; BYTES_PER_TICK];
        let len = self.port.read(&mut buffer).ok()?;
        let mut latest = None;
        for &byte in &buffer[..len] {
            match self.decoder.push_any(byte) {
                Some(Line::Message(Message::Report(report))) => latest = Some(report),
                Some(Line::Receipt(receipt)) => {
                    let is_awaited = self
                        .identity
                        .take_if(|it| it.0.id() == receipt.id)
                        .is_some();
                    if is_awaited && !receipt.is_success() {
                        self.concern = Some(format!("its agent reports: {receipt}"));
                    }
                }
                _ => {}
            }
        }
        latest
    }
}

/// A block's rung and its count of compressed-memory faults are left out: they tell of neighbours.
fn figures(status: &VmStatus) -> Figures {
    let buckets = status.fault_latency.buckets.iter();
    Figures {
        memory_bytes: status.memory_bytes,
        // The implicit block's DRAM is whatever the neighbours have not bought.
        dram_bytes: match status.block.as_deref() {
            Some(IMPLICIT_BLOCK) => 0,
            _ => status.dram_bytes,
        },
        used_bytes: status.used_bytes,
        resident_bytes: status.resident_bytes,
        compressed_bytes: status.compressed_bytes,
        compressed_original_bytes: status.compressed_original_bytes,
        spilled_bytes: status.spilled_bytes,
        balloon_bytes: status.balloon_bytes,
        faults: buckets.fold(0, |sum, &count| sum.saturating_add(count)),
        stalled_ns: status.fault_latency.total_ns,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMORY: u64 = 1 << 30;

    struct Rig {
        agent: Agent,
        guest: UnixStream,
        status: VmStatus,
        vmm: BalloonReport,
        start: Instant,
    }

    impl Rig {
        fn new() -> Self {
            let (host, guest) = UnixStream::pair().unwrap();
            guest.set_nonblocking(true).unwrap();
            Self {
                agent: Agent::new(host).unwrap(),
                guest,
                status: VmStatus {
                    memory_bytes: MEMORY,
                    dram_bytes: MEMORY / 4,
                    ..VmStatus::default()
                },
                vmm: BalloonReport::default(),
                start: Instant::now(),
            }
        }

        fn report(&mut self, available_bytes: u64, stall: u8) {
            let message = Message::Report(Report {
                available_bytes,
                stall_percent: Some(stall),
            });
            self.guest.write_all(message.encode().as_bytes()).unwrap();
        }

        fn tick(&mut self, millis: u64) -> (Option<u64>, Option<u8>) {
            let now = self.start + Duration::from_millis(millis);
            let report = self.agent.tick(now, &mut self.status, self.vmm);
            assert_eq!(self.status.guest_available_bytes, report.available_bytes);
            assert_eq!(self.status.guest_stall_percent, report.stall_percent);
            (report.available_bytes, report.stall_percent)
        }

        fn answers(&mut self) -> Vec<Message> {
            let (mut bytes, mut decoder) = (Vec::new(), Decoder::default());
            self.guest.read_to_end(&mut bytes).unwrap_err();
            bytes.into_iter().filter_map(|b| decoder.push(b)).collect()
        }
    }

    #[test]
    fn an_identity_is_repeated_until_its_receipt_and_missed_if_it_has_cards() {
        let identities = |rig: &mut Rig| -> Vec<_> {
            let (mut bytes, mut decoder) = (Vec::new(), Decoder::default());
            rig.guest.read_to_end(&mut bytes).unwrap_err();
            let lines = bytes.into_iter().filter_map(|byte| decoder.push_any(byte));
            let identity = |line| match line {
                Line::Identity(identity) => Some(identity),
                _ => None,
            };
            lines.filter_map(identity).collect()
        };
        let mut rig = Rig::new();
        (rig.agent
            .renew(Some(("web-1", &[(Mac([2; 6]), Mac([4; 6]))]))))
        .unwrap();
        rig.agent.greet();
        rig.tick(0);
        rig.report(0, 0);
        rig.tick(100);
        let sent = identities(&mut rig);
        assert!(sent.len() == 2 && sent[0] == sent[1] && sent[0].name() == "web-1");
        assert_eq!(rig.agent.take_concern(), None);
        rig.tick(30_000);
        assert!(rig.agent.take_concern().unwrap().contains("no agent"));
        let receipt = bellows_guest::Receipt {
            id: sent[0].id(),
            mac_errno: 1,
            ..Default::default()
        };
        rig.guest.write_all(receipt.encode().as_bytes()).unwrap();
        rig.report(0, 0);
        rig.tick(30_100);
        assert!(identities(&mut rig).is_empty());
        assert!(
            rig.agent
                .take_concern()
                .unwrap()
                .contains("its agent reports")
        );
    }

    #[test]
    fn only_reports_are_answered_and_once_a_tick() {
        let mut rig = Rig::new();
        let answer = Message::Figures(figures(&rig.status));
        write!(rig.guest, "login: {}", answer.encode()).unwrap();
        assert_eq!(rig.tick(0), (None, None));
        assert!(rig.answers().is_empty() && !rig.status.agent_connected);
        rig.report(1, 1);
        rig.report(2, 2);
        assert_eq!([rig.tick(100), rig.tick(200)], [(Some(2), Some(2)); 2]);
        assert_eq!(rig.answers(), [answer]);
    }

    #[test]
    fn the_hosts_unsold_dram_is_not_told() {
        let mut status = Rig::new().status;
        assert_eq!(figures(&status).dram_bytes, MEMORY / 4);
        status.block = Some(IMPLICIT_BLOCK.to_owned());
        assert_eq!(figures(&status).dram_bytes, 0);
    }

    #[test]
    fn lies_are_clamped() {
        let mut rig = Rig::new();
        rig.report(u64::MAX, u8::MAX);
        assert_eq!(rig.tick(0), (Some(MEMORY), Some(100)));
    }

    #[test]
    fn the_fresher_statistic_wins_until_silence_disconnects() {
        let mut rig = Rig::new();
        (rig.vmm.available_bytes, rig.vmm.available_age) = (Some(9), Duration::from_secs(1));
        rig.report(5, 30);
        assert_eq!(rig.tick(0), (Some(5), Some(30)));
        assert_eq!(rig.tick(2900), (Some(9), Some(30)));
        assert!(rig.status.agent_connected);
        rig.guest.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(rig.tick(3000), (Some(9), None));
        assert!(!rig.status.agent_connected);
    }

    #[test]
    fn a_stale_statistic_is_not_shown() {
        let mut rig = Rig::new();
        (rig.vmm.available_bytes, rig.vmm.available_age) = (Some(9), Duration::from_secs(6));
        rig.agent.tick(rig.start, &mut rig.status, rig.vmm);
        assert_eq!(rig.status.guest_available_bytes, None);
    }

    #[test]
    fn a_flood_is_drained_a_bounded_amount_at_a_time() {
        let mut rig = Rig::new();
        rig.guest.write_all(b"$").unwrap();
        rig.guest.write_all(&[b'x'; 4 * BYTES_PER_TICK]).unwrap();
        rig.report(5, 0);
        let ticks = (0..10).position(|_| rig.tick(0).0.is_some());
        assert_eq!(ticks, Some(4));
    }

    #[test]
    fn a_guest_that_never_reads_is_still_heard() {
        let mut rig = Rig::new();
        for count in 0..20_000 {
            rig.report(count, 0);
            assert_eq!(rig.tick(count).0, Some(count));
        }
        assert!(rig.answers().len() < 20_000);
    }
}
