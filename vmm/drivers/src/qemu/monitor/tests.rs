//! The monitor against a stand-in for QEMU.

use std::io::{BufRead, BufReader, Write};

mod saving;

use super::*;
use bellows_api::MIB;

const MEMORY: u64 = 1024 * MIB;
/// A target that is known as ours.
const OWN: u64 = 100 * MIB + 37 * 4096;

fn ours() -> Owner {
    with_state(StateFile::new().unwrap())
}

fn with_state(state: StateFile) -> Owner {
    Owner::Bellows {
        memory_bytes: MEMORY,
        state,
    }
}

/// Plays QEMU's end of the socket.
struct Fixture {
    monitor: QemuMonitor,
    qemu: UnixStream,
    wanted: Wanted,
    balloon_bytes: u64,
    statistics: Value,
    target_bytes: u64,
    deflates_on_oom: bool,
    /// The address of the balloon's registers, or -1.
    address: i64,
    memory_devices: Vec<(&'static str, u64)>,
    drivers: Vec<&'static str>,
    networks: &'static str,
}

impl Fixture {
    fn new() -> Self {
        Self::of(ours())
    }

    fn of(owner: Owner) -> Self {
        let (ours, qemu) = UnixStream::pair().unwrap();
        qemu.set_nonblocking(true).unwrap();
        let monitor = QemuMonitor::new(ours, owner).unwrap();
        let (wanted, statistics) = (Wanted::default(), json!({"last-update": 0}));
        let mut fixture = Self {
            monitor,
            qemu,
            wanted,
            balloon_bytes: 0,
            statistics,
            target_bytes: 0,
            deflates_on_oom: true,
            address: 0x4000,
            memory_devices: Vec::new(),
            drivers: vec!["virtio-balloon-pci"],
            networks: "",
        };
        assert!(fixture.exchange().1.ready);
        fixture
    }

    /// Answers every request, then polls.
    fn exchange(&mut self) -> (Vec<Value>, Observation) {
        let lines = BufReader::new(&self.qemu).lines().map_while(Result::ok);
        let requests: Vec<Value> = lines.map(|line| line.parse().unwrap()).collect();
        for request in &requests {
            let result = self.answer(request);
            writeln!(
                self.qemu,
                "{}",
                json!({"id": request["id"], "return": result})
            )
            .unwrap();
        }
        (self.monitor.balloon.asked_at, self.monitor.devices.asked_at) = (None, None);
        self.monitor.balloon.target.read_at = None;
        (requests, self.monitor.poll(self.wanted).unwrap())
    }

    fn answer(&mut self, request: &Value) -> Value {
        let dimms = self
            .memory_devices
            .iter()
            .filter(|(kind, _)| *kind == "dimm");
        let counted = MEMORY + dimms.map(|(_, size)| size).sum::<u64>();
        let arguments = &request["arguments"];
        match request["execute"].as_str().unwrap() {
                "balloon" => {
                    self.target_bytes = counted.saturating_sub(arguments["value"].as_u64().unwrap());
                    json!({})
                }
                "query-balloon" => json!({"actual": counted.wrapping_sub(self.balloon_bytes).cast_signed()}),
                "query-memory-size-summary" => json!({"base-memory": MEMORY}),
                "query-memory-devices" => (self.memory_devices.iter())
                    .map(|(kind, size)| json!({"type": kind, "data": {"size": size}}))
                    .collect(),
                "qom-list" if arguments["path"] == "/machine/peripheral" => (self.drivers.iter().enumerate())
                    .map(|(index, driver)| json!({"name": format!("d{index}"), "type": format!("child<{driver}>")}))
                    .collect(),
                "human-monitor-command" => match arguments["command-line"].as_str().unwrap() {
                "info network" => json!(self.networks),
                line if line == format!("xp /1wx {:#x}", self.address + 0x2000) => {
                    json!(format!("0000000000006000: {:#010x}\r\n", self.target_bytes / 4096))
                }
                // Some other device's register.
                _ => json!("0000000000006000: 0x00005400\r\n"),
            },
            "query-pci" => json!([{"devices": [{
                "id": {"vendor": 0x1af4, "device": 0x1045},
                "regions": [{"bar": 4, "address": self.address}]
            }]}]),
            "qom-get" if arguments["property"] == "deflate-on-oom" => json!(self.deflates_on_oom),
                "qom-get" => self.statistics.clone(),
                _ => json!({}),
            }
    }

    /// A wrapped QEMU whose guest runs.
    fn wrapped() -> Self {
        let mut fixture = Self::of(Owner::Operator);
        fixture.event("RESUME", "");
        fixture
    }

    /// Settles with a guest that obeys, and returns the target and the floor.
    fn obey(&mut self) -> [u64; 2] {
        self.balloon_bytes = self.target_bytes;
        self.settle();
        self.balloon_bytes = self.target_bytes;
        let shared = self.settle().shared_balloon.unwrap();
        [self.target_bytes, shared.floor_bytes]
    }

    /// Exchanges until nothing is new.
    fn settle(&mut self) -> Observation {
        (0..8)
            .map(|_| self.exchange().1)
            .reduce(|_, last| last)
            .unwrap()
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
        fixture.monitor.balloon.asked_at = later;
        fixture.monitor.poll(fixture.wanted).unwrap();
        assert_eq!(fixture.monitor.balloon.asked_at != later, asks);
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
    let (socket, mut qemu) = UnixStream::pair().unwrap();
    write!(qemu, "rn\": 7}}\n{{\"id\": 0, \"return\": {{}}}}\n").unwrap();
    qemu.set_nonblocking(true).unwrap();
    let mut fixture = Fixture {
        monitor: QemuMonitor::adopt(socket, ours(), 3).unwrap(),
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
        let mut fixture = Fixture::of(Owner::Operator);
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
    let mut fixture = Fixture::of(Owner::Operator);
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

#[test]
fn plugged_memory_is_counted_as_qemu_counts_it() {
    let mut fixture = Fixture::of(Owner::Operator);
    fixture.balloon_bytes = 100 * MIB;
    assert_eq!(fixture.settle().memory_bytes, Some(MEMORY));
    let kinds = ["dimm", "virtio-mem", "nvdimm", "virtio-pmem"];
    let plugged = kinds
        .into_iter()
        .zip([512, 64, 8, 2].map(|size| size * MIB));
    for (devices, more) in [(plugged.collect(), 576 * MIB), (Vec::new(), 0)] {
        fixture.memory_devices = devices;
        for _ in 0..3 {
            let (_, seen) = fixture.exchange();
            assert_eq!(seen.memory_bytes, Some(MEMORY + more));
            assert_eq!(seen.balloon.size_bytes, 100 * MIB);
        }
    }
}

#[test]
fn a_dimm_that_overtakes_a_request_is_not_ballooned_away() {
    for (from, to) in [(0, OWN), (OWN, 0)] {
        let mut fixture = Fixture::wrapped();
        fixture.wanted.balloon_bytes = from;
        fixture.obey();
        fixture.wanted.balloon_bytes = to;
        fixture.exchange();
        fixture.memory_devices.push(("dimm", 512 * MIB));
        fixture.exchange();
        fixture.exchange();
        assert_eq!(fixture.target_bytes, to);
        assert_eq!(fixture.obey(), [to, 0]);
    }
}

#[test]
fn a_request_that_we_overwrite_is_not_lost() {
    let mut fixture = Fixture::wrapped();
    fixture.obey();
    fixture.wanted.balloon_bytes = OWN;
    fixture.exchange();
    fixture.target_bytes = 300 * MIB;
    fixture.settle();
    assert_eq!(fixture.obey(), [300 * MIB; 2]);
    fixture.target_bytes = 8 * MIB;
    assert_eq!(fixture.obey(), [OWN, 8 * MIB]);
}

#[test]
fn neither_a_load_nor_the_guest_moves_the_floor() {
    let mut fixture = Fixture::wrapped();
    fixture.target_bytes = 8 * MIB;
    assert_eq!(fixture.obey(), [8 * MIB; 2]);
    fixture.target_bytes = OWN;
    fixture.event("STOP", "");
    fixture.event("RESUME", "");
    fixture.settle();
    assert_eq!(fixture.target_bytes, 8 * MIB);
    fixture.balloon_bytes = MIB;
    fixture.settle();
    assert_eq!(fixture.obey(), [8 * MIB; 2]);
    fixture.address = 0x8000;
    fixture.wanted.balloon_bytes = OWN;
    assert_eq!(fixture.obey(), [OWN, 8 * MIB]);
}

#[test]
fn a_size_from_before_the_boot_is_not_overwritten_unread() {
    let mut fixture = Fixture::wrapped();
    (fixture.address, fixture.target_bytes) = (-1, 8 * MIB);
    fixture.wanted.balloon_bytes = OWN;
    assert_eq!(fixture.obey()[0], 8 * MIB);
}

#[test]
fn a_balloon_without_deflate_on_oom_is_only_ever_emptied_of_an_older_bellows_pages() {
    for (floor, target) in [(Some(0), 8 * MIB), (None, 0)] {
        let mut fixture = Fixture::wrapped();
        fixture.monitor.inherit_floor(floor);
        (fixture.deflates_on_oom, fixture.target_bytes) = (false, 8 * MIB);
        fixture.wanted.balloon_bytes = OWN;
        assert_eq!(fixture.obey(), [target; 2]);
    }
}

#[test]
fn statistics_from_before_our_time_are_stale_and_polled_anew() {
    let mut fixture = Fixture::wrapped();
    fixture.statistics = json!({"last-update": 1, "stats": {"stat-available-memory": 5}});
    let requests = (0..8).flat_map(|_| fixture.exchange().0);
    assert_eq!(
        requests.filter(|sent| sent["execute"] == "qom-set").count(),
        2
    );
    assert!(fixture.settle().balloon.is_stale());
}

#[test]
fn vhost_user_devices_are_listed_and_unplugged() {
    let mut fixture = Fixture::of(Owner::Operator);
    fixture
        .drivers
        .extend(["vhost-user-fs-pci", "vhost-vsock-pci"]);
    fixture.networks = "nic: index=0,type=nic,model=virtio-net-pci\r\n \\ n0: index=0,type=vhost-user,\r\n\
        nic: index=1,type=nic,model=virtio-net-pci\r\n \\ n0: index=1,type=vhost-user,\r\n\
        n1: index=0,type=tap,ifname=type=vhost-user\r\n";
    let devices = fixture.settle().vhost_user;
    assert_eq!(devices[0].driver, "vhost-user-fs-pci");
    for device in &devices {
        fixture.monitor.unplug(device);
    }
    let (requests, _) = fixture.exchange();
    let removals = requests
        .iter()
        .filter_map(|sent| Some((sent["execute"].as_str()?, sent["arguments"]["id"].as_str()?)));
    assert_eq!(
        removals.collect::<Vec<_>>(),
        [
            ("device_del", "/machine/peripheral/d1"),
            ("netdev_del", "n0")
        ]
    );
    (fixture.drivers, fixture.networks) = (Vec::new(), "");
    assert_eq!(fixture.settle().vhost_user, []);
}
