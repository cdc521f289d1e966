//! The console, and the network device with a datagram socket in place of a tap.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};

use bellows_virtio::{Console, Net, open_tap};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use crate::driver::*;

pub fn console() -> (Driver, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    (Driver::new(Console::new(theirs).unwrap()), ours)
}

pub fn net() -> (Driver, UnixDatagram) {
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    let device = Net::new(OwnedFd::from(theirs).into(), [2, 3, 4, 5, 6, 7]).unwrap();
    (Driver::new(device), ours)
}

#[test]
fn console_input_waits_for_usable_buffers() {
    let (mut driver, mut peer) = console();
    peer.write_all(b"hello").unwrap();
    driver.assert_sleeps();
    assert_eq!(driver.request(0, &[(REGION, 3, WRITE)]), 0);
    assert_eq!(driver.request(0, &[(DATA, 0, WRITE)]), 0);
    assert_eq!(driver.request(0, &[(DATA, 3, WRITE)]), 3);
    assert_eq!(driver.request(0, &[(DATA + 3, 64, WRITE)]), 2);
    assert_eq!(driver.peek(DATA, 5), b"hello");
}

#[test]
fn console_output_waits_for_a_slow_peer() {
    let (mut driver, mut peer) = console();
    let data: Vec<u8> = (0..REGION).map(|i| (i % 251) as u8).collect();
    driver.poke(HIGH, &data);
    driver.submit(1, &[(HIGH, REGION as u32, 0)]);
    driver.assert_sleeps();
    assert!(!driver.has_used(1));
    let mut received = vec![0; data.len()];
    peer.read_exact(&mut received).unwrap();
    assert!(received == data);
    assert_eq!(driver.used(1), 0);
}

#[test]
fn console_output_is_dropped_once_the_peer_has_gone() {
    let (mut driver, peer) = console();
    driver.submit(0, &[(DATA, 64, WRITE)]);
    drop(peer);
    assert_eq!(driver.request(1, &[(DATA, 64, 0)]), 0);
    driver.assert_sleeps();
    assert!(!driver.has_used(0) && !driver.needs_reset());
}

#[test]
fn a_reset_forgets_unsent_output() {
    let (mut driver, mut peer) = console();
    driver.submit(1, &[(HIGH, REGION as u32, 0)]);
    driver.assert_sleeps();
    driver.restart(0);
    peer.set_nonblocking(true).unwrap();
    let mut received = Vec::new();
    peer.read_to_end(&mut received).unwrap_err();
    driver.poke(DATA, b"new");
    driver.submit(1, &[(DATA, 3, 0)]);
    driver.used(1);
    received.clear();
    peer.read_to_end(&mut received).unwrap_err();
    assert_eq!(received, b"new");
}

#[test]
fn frames_pass_both_ways_and_wait_for_buffers() {
    let (mut driver, peer) = net();
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG + 4), 0x0706);
    peer.send(&[9; 72]).unwrap();
    driver.assert_sleeps();
    assert_eq!(driver.request(0, &[(DATA, 4, WRITE)]), 0);
    assert_eq!(
        driver.request(0, &[(DATA, 11, WRITE), (DATA + 11, 1600, WRITE)]),
        72
    );
    let frame = [&[9; 10][..], &[1, 0], &[9; 60]].concat();
    assert_eq!(driver.peek(DATA, 72), frame);

    driver.request(1, &[(DATA, 12, 0), (DATA + 12, 60, 0)]);
    let mut sent = [0; 100];
    let len = peer.recv(&mut sent).unwrap();
    assert_eq!(sent[..len], frame);

    driver.submit(0, &[(DATA, 1600, WRITE)]);
    driver.assert_sleeps();
    peer.send(&[8; 80]).unwrap();
    assert_eq!(driver.used(0), 80);
}

#[test]
fn a_tap_name_that_the_kernel_would_alter_is_refused() {
    for name in ["", "tap%d", "sixteen-bytes-xx", "a\0b"] {
        assert_eq!(
            open_tap(name).unwrap_err().kind(),
            std::io::ErrorKind::InvalidInput
        );
    }
}

#[test]
fn a_card_that_has_moved_is_announced_to_all_from_its_own_address() {
    let (tap, wire) = std::os::unix::net::UnixDatagram::pair().unwrap();
    let (mac, mut frame) = ([2, 0, 0, 0, 0, 7], [0; 100]);
    Net::announce(&std::os::fd::OwnedFd::from(tap).into(), mac).unwrap();
    assert_eq!(wire.recv(&mut frame).unwrap(), 12 + 60);
    assert_eq!(
        frame[12..26],
        [&[0xff; 6][..], &mac, &[0x80, 0x35]].concat()
    );
}
