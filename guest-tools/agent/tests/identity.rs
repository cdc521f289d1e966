//! Gives the agent an identity, in namespaces of its own.
//!
//! The kernel's random numbers have no namespace. The agent is root only in a user namespace here,
//! so it is denied the reseed, and has to say so.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use bellows_guest::{Decoder, Figures, Identity, Line, Message, Receipt};
use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};

const EPERM: u16 = 1;
const EADDRNOTAVAIL: u16 = 99;
const SET_UP: &str = "hostname original
ip link add one address 02:00:00:00:00:01 up type veth peer name two address 02:00:00:00:00:02
ip link add three address 02:00:00:00:00:03 type veth peer name four address 02:00:00:00:00:04
exec \"$@\"";

struct Guest {
    agent: Child,
    port: PtyMaster,
    decoder: Decoder,
    _state: tempfile::TempDir,
}

impl Guest {
    /// Starts the agent through `wrapper`, unless this host cannot make the namespaces.
    fn start(wrapper: &[&str]) -> Option<Self> {
        let isolated = || {
            let mut command = Command::new("unshare");
            command.args([
                "--map-root-user",
                "--net",
                "--uts",
                "sh",
                "-ec",
                SET_UP,
                "sh",
            ]);
            command.stdin(Stdio::null());
            command
        };
        if !isolated().arg("true").status().is_ok_and(|it| it.success()) {
            eprintln!("skipped: this needs user namespaces, veth, unshare and ip");
            return None;
        }
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let (port, state) = (posix_openpt(flags).unwrap(), tempfile::tempdir().unwrap());
        grantpt(&port).and_then(|()| unlockpt(&port)).unwrap();
        let mut command = isolated();
        command
            .args(wrapper)
            .arg(env!("CARGO_BIN_EXE_bellows-guest"));
        command.args(["agent", "--port", &ptsname_r(&port).unwrap(), "--state-dir"]);
        let mut guest = Self {
            agent: command.arg(state.path()).spawn().unwrap(),
            port,
            decoder: Decoder::default(),
            _state: state,
        };
        guest.hear_report();
        Some(guest)
    }

    fn hear<T>(&mut self, pick: impl Fn(Line) -> Option<T>) -> T {
        let (deadline, mut byte) = (Instant::now() + Duration::from_secs(60), [0]);
        loop {
            assert!(Instant::now() < deadline, "the agent is silent");
            if !matches!(self.port.read(&mut byte), Ok(1)) {
                std::thread::sleep(Duration::from_millis(5));
            } else if let Some(found) = self.decoder.push_any(byte[0]).and_then(&pick) {
                return found;
            }
        }
    }

    fn hear_report(&mut self) {
        self.hear(|line| matches!(line, Line::Message(Message::Report(_))).then_some(()));
    }

    fn give(&mut self, id: u64, name: &str, macs: &[([u8; 6], [u8; 6])]) -> Receipt {
        let identity = Identity::new(id, name, macs, [0; 32]).unwrap();
        self.port.write_all(identity.encode().as_bytes()).unwrap();
        self.hear(|line| match line {
            Line::Receipt(receipt) => Some(receipt),
            _ => None,
        })
    }

    /// The host name, and the last byte of each card's address.
    fn looks(&self) -> String {
        let script =
            "uname -n; for card in one two three four; do ip -br link show dev $card; done";
        let output = Command::new("nsenter")
            .args([
                "--preserve-credentials",
                "--user",
                "--net",
                "--uts",
                "--target",
            ])
            .args([&self.agent.id().to_string(), "sh", "-c", script])
            .output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        let mut words = text.split_whitespace();
        let name = words.next().unwrap();
        let cards = words.filter_map(|word| word.strip_prefix("02:00:00:00:00:"));
        format!("{name} {}", cards.collect::<Vec<_>>().join(" "))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.agent.kill().and_then(|()| self.agent.wait());
    }
}

fn mac(last: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, last]
}

fn receipt(id: u64, name_errno: u16, mac_errno: u16) -> Receipt {
    Receipt {
        id,
        name_errno,
        mac_errno,
        entropy_errno: EPERM,
    }
}

#[test]
fn an_identity_is_taken_once_and_acknowledged_each_time() {
    let Some(mut guest) = Guest::start(&[]) else {
        return;
    };
    // Done twice, the exchange would be undone. No card has the last address.
    let macs = [(1, 2), (2, 1), (3, 0x33), (9, 0x99)].map(|(old, new)| (mac(old), mac(new)));
    for _ in 0..2 {
        assert_eq!(guest.give(7, "copy-1", &macs), receipt(7, 0, 0));
        assert_eq!(guest.looks(), "copy-1 02 01 33 04");
    }
    let macs = [(mac(1), [0xff; 6]), (mac(4), mac(0x44))];
    assert_eq!(guest.give(8, "copy-2", &macs), receipt(8, 0, EADDRNOTAVAIL));
    assert_eq!(guest.looks(), "copy-2 02 01 33 44");
}

#[test]
fn an_agent_without_privileges_says_what_failed_and_goes_on() {
    let Some(mut guest) = Guest::start(&["setpriv", "--bounding-set=-all"]) else {
        return;
    };
    let answer = guest.give(7, "copy", &[(mac(1), mac(5))]);
    assert_eq!(answer, receipt(7, EPERM, EPERM));
    assert!(
        answer
            .to_string()
            .starts_with("cannot set the host name: Operation not permitted")
    );
    assert_eq!(guest.looks(), "original 01 02 03 04");
    guest.hear_report();
}

#[test]
fn a_new_host_in_the_middle_of_a_line_needs_no_greeting() {
    let Some(mut guest) = Guest::start(&[]) else {
        return;
    };
    let line = Message::Figures(Figures::default()).encode();
    guest.port.write_all(&line.as_bytes()[..40]).unwrap();
    // The old host also took the start of a report with it.
    while !matches!(guest.port.read(&mut [0; 9]), Ok(1..)) {
        assert_eq!(guest.agent.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(5));
    }
    guest.decoder = Decoder::default();
    guest.hear_report();
    assert_eq!(guest.give(7, "copy", &[]), receipt(7, 0, 0));
}
