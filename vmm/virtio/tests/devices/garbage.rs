//! No sequence of register writes and descriptors may kill, wedge or spin a device.

use std::io::Read;
use std::os::fd::AsRawFd;

use bellows_virtio::{Balloon, BalloonHandle, Block, Rng};
use nix::sys::socket::{MsgFlags, send};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use virtio_bindings::virtio_mmio::*;

use crate::driver::*;
use crate::streams::{console, net};

#[derive(Clone, Debug)]
enum Step {
    Access(u64, Vec<u8>),
    Register(u32, u32),
    Request(usize, Vec<(Part, u16)>),
    Scribble(u64, Vec<u8>),
}

fn step() -> impl Strategy<Value = Step> {
    let address = prop_oneof![
        4 => DATA..DATA + 64,
        1 => Just(rings(0)[0]),
        1 => REGION - 64..REGION + 64,
        1 => HIGH - 64..HIGH + 64,
        1 => u64::MAX - 64..,
    ];
    let len = prop_oneof![4 => 0..64u32, 2 => (0..32u32).prop_map(|n| n * 512), 1 => any::<u32>()];
    let flags = prop_oneof![4 => 0..4u16, 1 => any::<u16>()];
    let chain = vec(((address, len, flags), 0..5u16), 1..5);
    let value = prop_oneof![0..16u32, any::<u32>()];
    let place = prop_oneof![0..0x10000u64, DATA..DATA + 64];
    prop_oneof![
        1 => (prop_oneof![0..0x120u64, any::<u64>()], vec(any::<u8>(), 0..9)).prop_map(|(at, data)| Step::Access(at, data)),
        3 => (0..0x48u32, value).prop_map(|(index, value)| Step::Register(index * 4, value)),
        6 => (0..4usize, chain).prop_map(|(queue, chain)| Step::Request(queue, chain)),
        1 => (place, vec(any::<u8>(), 0..64)).prop_map(|(at, data)| Step::Scribble(at, data)),
    ]
}

fn apply(driver: &mut Driver, step: Step) {
    match step {
        Step::Access(offset, mut data) => {
            driver.mmio.write(offset, &data);
            driver.mmio.read(offset, &mut data);
        }
        Step::Register(register, value) => driver.set(register, value),
        Step::Scribble(address, data) => driver.poke(address, &data),
        Step::Request(queue, chain) => {
            let queue = queue % driver.mmio.queue_events().len();
            for (index, (part, next)) in (0..).zip(chain) {
                driver.describe(rings(queue)[0], index, part, next);
            }
            driver.offer(queue, 0);
            driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
            driver.wait_for_sleep(1);
        }
    }
}

/// Checks that `queue` still serves a request after each round of garbage and a reset.
fn survives(driver: Driver, queue: usize) {
    let driver = std::cell::RefCell::new(driver);
    let config = Config {
        cases: 64,
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result = runner.run(
        &(vec(step(), 0..4), vec(step(), 1..24)),
        |(setup, running)| {
            let driver = &mut *driver.borrow_mut();
            driver.prepare(0);
            setup.into_iter().for_each(|step| apply(driver, step));
            driver.set(VIRTIO_MMIO_STATUS, 15);
            for step in running {
                apply(driver, step);
                if driver.needs_reset() {
                    driver.restart(0);
                }
            }
            driver.restart(0);
            driver.poke(DATA, &[0; 16]);
            driver.request(queue, &[(DATA, 16, 0), (DATA + 16, 1, WRITE)]);
            prop_assert!(!driver.needs_reset());
            Ok(())
        },
    );
    result.unwrap();
}

#[test]
fn block_survives_and_its_image_keeps_its_size() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(1 << 16).unwrap();
    survives(
        Driver::new(Block::new(file.try_clone().unwrap(), false, "").unwrap()),
        0,
    );
    assert_eq!(file.metadata().unwrap().len(), 1 << 16);
}

#[test]
fn rng_survives() {
    survives(Driver::new(Rng::new()), 0);
}

#[test]
fn balloon_survives() {
    survives(Driver::new(Balloon::new(BalloonHandle::default())), 1);
}

#[test]
fn console_survives() {
    let (driver, peer) = console();
    let echo = std::thread::spawn(move || {
        // Once the guest stops reading, the echo is dropped, so that its output never backs up.
        let mut bytes = [0; 4096];
        while let Ok(len @ 1..) = (&peer).read(&mut bytes) {
            let _ = send(peer.as_raw_fd(), &bytes[..len], MsgFlags::MSG_DONTWAIT);
        }
    });
    survives(driver, 1);
    echo.join().unwrap();
}

#[test]
fn net_survives() {
    let (driver, peer) = net();
    peer.set_nonblocking(true).unwrap();
    while peer.send(&[7; 100]).is_ok() {}
    peer.shutdown(std::net::Shutdown::Read).unwrap();
    survives(driver, 1);
}
