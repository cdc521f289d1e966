//! The network device on a real tap, in a network namespace of its own.

#[path = "devices/driver.rs"]
#[allow(dead_code, reason = "the other tests use the rest")]
mod driver;

use std::fs::File;
use std::process::Command;

use bellows_virtio::{Net, open_tap};
use driver::{DATA, Driver, HIGH, WRITE};
use libtest_mimic::{Arguments, Completion, Trial};
use nix::sched::{CloneFlags, unshare};

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const ARP: [u8; 2] = [8, 6];

fn main() {
    let trial = Trial::ignorable_test("the_host_answers_arp_until_the_tap_is_deleted", || {
        // A namespace belongs to the thread that entered it, and goes with it.
        let test = std::thread::spawn(|| match isolate() {
            Ok(()) => {
                answers_arp();
                Completion::Completed
            }
            Err(reason) => Completion::ignored_with(reason),
        });
        test.join().map_err(|_| "panicked".into())
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit();
}

fn isolate() -> Result<(), String> {
    unshare(CloneFlags::CLONE_NEWNET).map_err(|error| format!("no network namespace: {error}"))?;
    File::open("/dev/net/tun").map_err(|error| format!("no /dev/net/tun: {error}"))?;
    Command::new("ip")
        .arg("-V")
        .output()
        .map_err(|error| format!("no ip command: {error}"))?;
    Ok(())
}

fn ip(arguments: &str) {
    assert!(
        Command::new("ip")
            .args(arguments.split(' '))
            .status()
            .unwrap()
            .success()
    );
}

fn answers_arp() {
    let mut driver = Driver::new(Net::new(open_tap("tap0").unwrap(), MAC).unwrap());
    ip("address add 192.0.2.1/24 dev tap0");
    ip("link set tap0 up");
    let ethernet = [&[0xff; 6][..], &MAC, &ARP].concat();
    let who_has = [
        &[0, 1, 8, 0, 6, 4, 0, 1][..],
        &MAC,
        &[192, 0, 2, 2],
        &[0; 6],
        &[192, 0, 2, 1],
    ]
    .concat();
    driver.poke(DATA, &[vec![0; 12], ethernet, who_has].concat());
    driver.request(1, &[(DATA, 54, 0)]);
    // The host may send IPv6 announcements first.
    let reply = loop {
        let len = driver.request(0, &[(HIGH, 65562, WRITE)]);
        let frame = driver.peek(HIGH, len as usize);
        if frame[24..26] == ARP {
            break frame;
        }
    };
    assert_eq!(reply[10..12], [1, 0]);
    assert_eq!(reply[12..18], MAC);
    assert_eq!(reply[40..44], [192, 0, 2, 1]);

    ip("link delete tap0");
    driver.submit(0, &[(HIGH, 65562, WRITE)]);
    driver.assert_sleeps();
    assert!(!driver.needs_reset());
}
