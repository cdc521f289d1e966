//! Steers QEMU towards the wanted state over QMP. Of a wrapped one it steers only the balloon.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::qmp::{Message, Qmp};
use crate::driver::{Fatal, GuestEnd, Monitor, Observation, Wanted};

/// SeaBIOS answers a reset with a second one. Resets this close together are one reboot.
const SAME_REBOOT: Duration = Duration::from_secs(1);
/// A QEMU that is on its way out, and has left a request unanswered this long, is stuck.
const SLOW_EXIT: Duration = Duration::from_secs(2);
/// Where QEMU keeps the devices that have an id, and the others.
/// QEMU reads its monitor a byte at a time, which costs CPU. So a balloon that is at its target is
/// asked about only this often: while it is empty, and while the guest may need it to let go.
const EMPTY_BALLOON_PACE: Duration = Duration::from_secs(1);
const STILL_BALLOON_PACE: Duration = Duration::from_millis(250);
const DEVICE_FOLDERS: [&str; 2] = ["/machine/peripheral", "/machine/peripheral-anon"];

/// At most one of each is in flight.
#[derive(Debug, PartialEq)]
enum Request {
    Handshake,
    Rejoin,
    RunState,
    QueryRunState,
    FindBalloon(&'static str),
    StartStatistics,
    SetBalloon,
    QueryBalloon,
    QueryStatistics,
    Quit,
}

pub struct QemuMonitor {
    qmp: Qmp<Request>,
    memory_bytes: u64,
    /// Someone else runs it through another monitor, and may leave it in any state.
    wrapped: bool,
    /// The balloon's path among QEMU's objects, once it is known.
    balloon_path: Option<String>,
    seen: Observation,
    /// What QEMU has been asked for, whether or not it has answered.
    requested: Wanted,
    /// A guest is being migrated in or restored, and has not run here yet.
    arriving: bool,
    /// When QEMU announced a shutdown after which it exits.
    leaving_since: Option<Instant>,
    rebooted_at: Option<Instant>,
    /// QEMU goes on reporting the balloon from before a reboot until the new driver moves it.
    balloon_before_reboot: Option<u64>,
    balloon_asked_at: Option<Instant>,
    /// QEMU's stamp on the latest statistics, in whole seconds of wall-clock time.
    statistics_stamp: u64,
    /// Available memory, and when that figure first arrived.
    available: Option<(u64, Instant)>,
}

impl QemuMonitor {
    pub fn new(socket: UnixStream, memory_bytes: u64) -> Result<Self> {
        let mut monitor = Self::on(Qmp::new(socket)?, memory_bytes);
        (monitor.qmp).request(Request::Handshake, "qmp_capabilities", json!({}));
        Ok(monitor)
    }

    /// Carries on a conversation that an earlier daemon had.
    pub fn adopt(socket: UnixStream, memory_bytes: u64, reboots: u64) -> Result<Self> {
        let mut monitor = Self::on(Qmp::rejoin(socket)?, memory_bytes);
        monitor.seen.reboots = reboots;
        // The last request for the balloon may never have been sent.
        monitor.requested.balloon_bytes = u64::MAX;
        // QEMU answers in order, so the balloon is known by the time that it is ready.
        (monitor.qmp).request(Request::QueryBalloon, "query-balloon", json!({}));
        (monitor.qmp).request(Request::Rejoin, "query-status", json!({}));
        Ok(monitor)
    }

    pub fn wrapped(mut self) -> Self {
        (self.wrapped, self.balloon_path) = (true, None);
        self
    }

    /// Its RAM is mapped, although it cannot answer yet.
    pub fn mapped(mut self) -> Self {
        self.seen.ready = true;
        self
    }

    fn on(qmp: Qmp<Request>, memory_bytes: u64) -> Self {
        Self {
            qmp,
            memory_bytes,
            wrapped: false,
            balloon_path: Some(format!("{}/balloon", DEVICE_FOLDERS[0])),
            seen: Observation::default(),
            requested: Wanted::default(),
            arriving: false,
            leaving_since: None,
            rebooted_at: None,
            balloon_before_reboot: None,
            balloon_asked_at: None,
            statistics_stamp: 0,
            available: None,
        }
    }

    fn on_event(&mut self, name: &str, data: &Value) -> Result<()> {
        match name {
            "RESUME" => self.seen.running = true,
            // This follows a shutdown only under `-no-shutdown`.
            "STOP" => (self.seen.running, self.leaving_since) = (false, None),
            "RESET" => {
                if (self.rebooted_at).is_none_or(|at| at.elapsed() >= SAME_REBOOT) {
                    self.rebooted_at = Some(Instant::now());
                    self.seen.reboots += 1;
                }
                let balloon = std::mem::take(&mut self.seen.balloon.size_bytes);
                self.balloon_before_reboot.get_or_insert(balloon);
                self.available = None;
            }
            "SHUTDOWN" if self.wrapped => {
                // A guest that is stopped already gets no STOP, so only the reason tells.
                let reason = data["reason"].as_str();
                if self.seen.running || matches!(reason, Some("host-signal" | "host-qmp-quit")) {
                    self.leaving_since.get_or_insert_with(Instant::now);
                }
            }
            _ if self.wrapped => {}
            "GUEST_PANICKED" => self.seen.end = Some(GuestEnd::Panicked),
            "SHUTDOWN" if self.seen.end.is_none() => match data["reason"].as_str() {
                Some("guest-shutdown") => self.seen.end = Some(GuestEnd::PoweredOff),
                reason => {
                    let reason = reason.unwrap_or("no reason given");
                    bail!(Fatal(format!("QEMU shut down ({reason})")))
                }
            },
            _ => {}
        }
        Ok(())
    }

    fn on_reply(&mut self, request: &Request, value: &Value) -> Result<()> {
        match request {
            // QEMU serves commands only once it has built the machine.
            Request::Handshake => self.seen.ready = true,
            Request::Rejoin => {
                (self.seen.ready, self.seen.running) = (true, value["running"] == true);
                self.requested.running = self.seen.running;
                self.seen.end = match value["status"].as_str().filter(|_| !self.wrapped) {
                    Some("shutdown") => Some(GuestEnd::PoweredOff),
                    Some("guest-panicked") => Some(GuestEnd::Panicked),
                    _ => None,
                };
            }
            Request::QueryBalloon => {
                // A guest that claims a balloon larger than its RAM is left a negative size.
                let left = value["actual"].as_i64();
                let left = left.map_or(self.memory_bytes, |left| left.try_into().unwrap_or(0));
                let balloon = self.memory_bytes.saturating_sub(left);
                if self.balloon_before_reboot != Some(balloon) {
                    self.balloon_before_reboot = None;
                    self.seen.balloon.size_bytes = balloon;
                }
            }
            Request::QueryStatistics => {
                let stamp = value["last-update"].as_u64().unwrap_or(0);
                if std::mem::replace(&mut self.statistics_stamp, stamp) != stamp {
                    self.available = value["stats"]["stat-available-memory"]
                        .as_u64()
                        .filter(|&bytes| bytes != u64::MAX)
                        .map(|bytes| (bytes, Instant::now()));
                }
            }
            Request::FindBalloon(folder) => {
                let is_balloon = |device: &&Value| {
                    let kind = device["type"].as_str().unwrap_or_default();
                    kind.starts_with("child<virtio-balloon")
                };
                if let Some(device) = value.as_array().into_iter().flatten().find(is_balloon) {
                    let path = format!("{folder}/{}", device["name"].as_str().unwrap_or_default());
                    let each_second = json!({
                        "path": path, "property": "guest-stats-polling-interval", "value": 1
                    });
                    (self.qmp).request(Request::StartStatistics, "qom-set", each_second);
                    self.balloon_path = Some(path);
                }
            }
            Request::QueryRunState if self.wrapped => {
                self.seen.running = value["running"] == true;
                self.arriving |= value["status"] == "inmigrate";
            }
            // QEMU stops the vCPUs by itself when KVM fails, and says why only here.
            Request::QueryRunState => {
                ensure!(
                    value["status"] != "internal-error",
                    Fatal("QEMU stopped on a KVM error".to_owned())
                );
            }
            Request::RunState | Request::StartStatistics | Request::SetBalloon | Request::Quit => {}
        }
        Ok(())
    }

    fn ask_for(&mut self, wanted: Wanted) {
        let command = if wanted.running { "cont" } else { "stop" };
        if wanted.running != self.requested.running
            && !self.wrapped
            && self.qmp.request(Request::RunState, command, json!({}))
        {
            self.requested.running = wanted.running;
        }
        if wanted.running && !self.seen.running {
            (self.qmp).request(Request::QueryRunState, "query-status", json!({}));
        }
        // It has brought the balloon that it had elsewhere.
        if self.seen.running && std::mem::take(&mut self.arriving) {
            self.requested.balloon_bytes = u64::MAX;
        }
        // QEMU takes the size to leave the guest, and refuses zero.
        let left = (self.memory_bytes.saturating_sub(wanted.balloon_bytes)).max(1);
        if wanted.balloon_bytes != self.requested.balloon_bytes
            && (self.qmp).request(Request::SetBalloon, "balloon", json!({"value": left}))
        {
            self.requested.balloon_bytes = wanted.balloon_bytes;
        }
        let pace = match self.seen.balloon.size_bytes {
            size if size != wanted.balloon_bytes => Duration::ZERO,
            0 => EMPTY_BALLOON_PACE,
            _ => STILL_BALLOON_PACE,
        };
        if (self.balloon_asked_at).is_none_or(|at| at.elapsed() >= pace) {
            self.ask_about_balloon();
        }
    }

    fn ask_about_balloon(&mut self) {
        self.balloon_asked_at = Some(Instant::now());
        (self.qmp).request(Request::QueryBalloon, "query-balloon", json!({}));
        if let Some(path) = &self.balloon_path {
            let property = json!({"path": path, "property": "guest-stats"});
            (self.qmp).request(Request::QueryStatistics, "qom-get", property);
        } else {
            for path in DEVICE_FOLDERS {
                let folder = json!({"path": path});
                (self.qmp).request(Request::FindBalloon(path), "qom-list", folder);
            }
        }
    }

    fn listen(&mut self) -> Result<()> {
        while self.seen.end.is_none()
            && let Some(message) = self.qmp.receive()?
        {
            match message {
                Message::Event { name, data } => self.on_event(&name, &data)?,
                Message::Reply(request, Ok(value)) => self.on_reply(&request, &value)?,
                Message::Reply(_, Err(_)) if self.wrapped => {}
                Message::Reply(request, Err(why)) => {
                    // What was refused is asked for again.
                    match request {
                        Request::RunState => self.requested.running = self.seen.running,
                        Request::SetBalloon => self.requested.balloon_bytes = u64::MAX,
                        _ => {}
                    }
                    bail!("QEMU refused {request:?}: {why}")
                }
            }
        }
        Ok(())
    }
}

impl Monitor for QemuMonitor {
    fn poll(&mut self, wanted: Wanted) -> Result<Observation> {
        match self.listen() {
            // It closes its monitors on the way to an exit that must be its own.
            Err(_) if self.wrapped => {}
            heard => heard?,
        }
        if self.seen.ready && self.seen.end.is_none() {
            self.ask_for(wanted);
        }
        self.seen.unanswered_for = self.qmp.longest_wait();
        // A request that arrives as QEMU closes its monitors can deadlock it until the next signal.
        self.seen.is_stuck_exiting = (self.leaving_since)
            .is_some_and(|since| since.elapsed().min(self.seen.unanswered_for) >= SLOW_EXIT);
        self.seen.balloon.available_bytes = self.available.map(|(bytes, _)| bytes);
        let age = self.available.map(|(_, at)| at.elapsed());
        self.seen.balloon.available_age = age.unwrap_or_default();
        Ok(self.seen.clone())
    }

    fn quit(&mut self) {
        self.qmp.request(Request::Quit, "quit", json!({}));
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;
    use bellows_api::MIB;

    const MEMORY: u64 = 1024 * MIB;

    /// Plays QEMU's end of the socket.
    struct Fixture {
        monitor: QemuMonitor,
        qemu: UnixStream,
        wanted: Wanted,
        balloon_bytes: u64,
        statistics: Value,
    }

    impl Fixture {
        fn new() -> Self {
            let (ours, qemu) = UnixStream::pair().unwrap();
            qemu.set_nonblocking(true).unwrap();
            let monitor = QemuMonitor::new(ours, MEMORY).unwrap();
            let (wanted, statistics) = (Wanted::default(), json!({"last-update": 0}));
            let mut fixture = Self {
                monitor,
                qemu,
                wanted,
                balloon_bytes: 0,
                statistics,
            };
            assert!(fixture.exchange().1.ready);
            fixture
        }

        /// Answers every request, then polls.
        fn exchange(&mut self) -> (Vec<Value>, Observation) {
            let lines = BufReader::new(&self.qemu).lines().map_while(Result::ok);
            let requests: Vec<Value> = lines.map(|line| line.parse().unwrap()).collect();
            for request in &requests {
                let result = match request["execute"].as_str().unwrap() {
                    "query-balloon" => {
                        json!({"actual": MEMORY.wrapping_sub(self.balloon_bytes).cast_signed()})
                    }
                    "qom-get" => self.statistics.clone(),
                    _ => json!({}),
                };
                writeln!(
                    self.qemu,
                    "{}",
                    json!({"id": request["id"], "return": result})
                )
                .unwrap();
            }
            self.monitor.balloon_asked_at = None;
            (requests, self.monitor.poll(self.wanted).unwrap())
        }

        fn event(&mut self, name: &str, reason: &str) {
            writeln!(
                self.qemu,
                "{}",
                json!({"event": name, "data": {"reason": reason}})
            )
            .unwrap();
        }
    }

    #[test]
    fn the_balloon_is_asked_for_as_the_size_left_to_the_guest() {
        let mut fixture = Fixture::new();
        fixture.wanted.balloon_bytes = 24 * MIB;
        fixture.exchange();
        let (requests, _) = fixture.exchange();
        assert_eq!(requests[0]["execute"], "balloon");
        assert_eq!(requests[0]["arguments"]["value"], 1000 * MIB);
    }

    #[test]
    fn a_balloon_is_asked_about_at_each_poll_only_while_it_is_off_its_target() {
        for (target, asks) in [(0, false), (MIB, true)] {
            let mut fixture = Fixture::new();
            fixture.wanted.balloon_bytes = target;
            let later = Some(Instant::now() + Duration::from_secs(60));
            fixture.monitor.balloon_asked_at = later;
            fixture.monitor.poll(fixture.wanted).unwrap();
            assert_eq!(fixture.monitor.balloon_asked_at != later, asks);
        }
    }

    #[test]
    fn a_balloon_that_is_said_to_exceed_ram_is_all_of_it() {
        let mut fixture = Fixture::new();
        fixture.balloon_bytes = 16 * MEMORY;
        assert_eq!(fixture.exchange().1.balloon.size_bytes, MEMORY);
    }

    #[test]
    fn an_absent_statistic_is_not_a_huge_one() {
        let mut fixture = Fixture::new();
        for (stamp, sent, seen) in [(1, 5, Some(5)), (2, u64::MAX, None)] {
            fixture.statistics =
                json!({"last-update": stamp, "stats": {"stat-available-memory": sent}});
            assert_eq!(fixture.exchange().1.balloon.available_bytes, seen);
        }
    }

    #[test]
    fn a_reboot_empties_the_balloon_although_qemu_does_not_say_so() {
        let mut fixture = Fixture::new();
        fixture.balloon_bytes = 100 * MIB;
        assert_eq!(fixture.exchange().1.balloon.size_bytes, 100 * MIB);
        fixture.event("RESET", "guest-reset");
        fixture.event("RESET", "guest-reset");
        let (_, seen) = fixture.exchange();
        assert_eq!((seen.reboots, seen.balloon.size_bytes), (1, 0));
        fixture.balloon_bytes = MIB;
        assert_eq!(fixture.exchange().1.balloon.size_bytes, MIB);
    }

    #[test]
    fn an_adopted_qemu_is_heard_past_what_the_last_daemon_left_unread() {
        let (ours, mut qemu) = UnixStream::pair().unwrap();
        write!(qemu, "rn\": 7}}\n{{\"id\": 0, \"return\": {{}}}}\n").unwrap();
        qemu.set_nonblocking(true).unwrap();
        let mut fixture = Fixture {
            monitor: QemuMonitor::adopt(ours, MEMORY, 3).unwrap(),
            qemu,
            balloon_bytes: 9 * MIB,
            ..Fixture::new()
        };
        let (_, seen) = fixture.exchange();
        assert_eq!((seen.ready, seen.reboots), (true, 3));
        assert_eq!(seen.balloon.size_bytes, 9 * MIB);
    }

    #[test]
    fn a_silent_qemu_is_stuck_only_if_it_was_to_exit() {
        let cases: [(&[(&str, &str)], bool); 5] = [
            (&[("SHUTDOWN", "host-signal")], true),
            (&[("RESUME", ""), ("SHUTDOWN", "guest-shutdown")], true),
            (
                &[("RESUME", ""), ("SHUTDOWN", "guest-shutdown"), ("STOP", "")],
                false,
            ),
            (&[("SHUTDOWN", "guest-panic")], false),
            (&[], false),
        ];
        let is_stuck = |it: &mut Fixture| it.monitor.poll(it.wanted).unwrap().is_stuck_exiting;
        let fixtures = cases.map(|(events, stuck)| {
            let mut fixture = Fixture::new();
            fixture.monitor = fixture.monitor.wrapped();
            for (name, reason) in events {
                fixture.event(name, reason);
            }
            assert!(!is_stuck(&mut fixture));
            (fixture, stuck)
        });
        std::thread::sleep(SLOW_EXIT);
        for (mut fixture, stuck) in fixtures {
            assert_eq!(is_stuck(&mut fixture), stuck);
        }
    }

    #[test]
    fn a_wrapped_qemu_is_neither_started_nor_ended() {
        let mut fixture = Fixture::new();
        fixture.monitor = fixture.monitor.wrapped();
        fixture.wanted.running = true;
        fixture.exchange();
        fixture.event("SHUTDOWN", "host-signal");
        let (requests, seen) = fixture.exchange();
        assert!(requests.iter().any(|sent| sent["execute"] == "qom-list"));
        assert!(requests.iter().all(|sent| sent["execute"] != "cont"));
        assert_eq!((seen.running, seen.end), (false, None));
        drop(fixture.qemu);
        assert!(fixture.monitor.poll(fixture.wanted).is_ok());
    }

    #[test]
    fn only_the_guest_can_power_off() {
        let mut fixture = Fixture::new();
        fixture.event("SHUTDOWN", "guest-shutdown");
        assert_eq!(fixture.exchange().1.end, Some(GuestEnd::PoweredOff));

        let mut fixture = Fixture::new();
        fixture.event("SHUTDOWN", "host-signal");
        assert!(
            fixture
                .monitor
                .poll(Wanted::default())
                .unwrap_err()
                .is::<Fatal>()
        );
    }
}
