//! Devices that are saved, and replaced under their driver.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixDatagram, UnixStream};

use bellows_virtio::{Balloon, BalloonHandle, Block, Console, MmioState, Net, Rng};
use serde_json::json;
use virtio_bindings::virtio_mmio::*;

use crate::driver::*;
use crate::streams::{console, net};

#[test]
fn a_request_that_waited_is_served_once_and_only_after_the_resume() {
    let mut driver = Driver::new(Rng::new());
    (0..300).for_each(|_| assert_eq!(driver.request(0, &[(DATA, 8, WRITE)]), 8));
    let state = driver.mmio.save();
    driver.submit(0, &[(DATA, 5, WRITE)]);
    driver.assert_sleeps();
    driver.replace(Rng::new(), &state).unwrap();
    driver.assert_sleeps();
    assert!(!driver.has_used(0));
    driver.mmio.set_paused(false);
    assert_eq!(driver.used(0), 5);
    driver.assert_sleeps();
    assert!(!driver.has_used(0));
}

#[test]
fn a_save_waits_for_the_write_in_progress() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(REGION).unwrap();
    let disk = || Block::new(file.try_clone().unwrap(), false, "disk0").unwrap();
    let mut driver = Driver::new(disk());
    driver.poke(DATA, &1u128.to_le_bytes());
    let byte_at = |offset| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        byte[0]
    };
    for round in 1..20 {
        driver.poke(HIGH, &vec![round; REGION as usize]);
        driver.submit(
            0,
            &[
                (DATA, 16, 0),
                (HIGH, REGION as u32, 0),
                (DATA + 16, 1, WRITE),
            ],
        );
        eventually("the write to begin", || byte_at(0) == round);
        let state = driver.mmio.save();
        assert!(driver.has_used(0) && byte_at(REGION - 1) == round);
        driver.replace(disk(), &state).unwrap();
        driver.mmio.set_paused(false);
        assert_eq!(driver.used(0), 1);
    }
}

#[test]
fn only_an_unacknowledged_interrupt_is_repeated() {
    let mut driver = Driver::new(Rng::new());
    driver.request(0, &[(DATA, 8, WRITE)]);
    for is_pending in [true, false] {
        driver.replace(Rng::new(), &driver.mmio.save()).unwrap();
        driver.mmio.repeat_interrupt();
        assert_eq!(driver.interrupt.read().is_ok(), is_pending);
        assert_eq!(
            driver.get(VIRTIO_MMIO_INTERRUPT_STATUS),
            u32::from(is_pending)
        );
        driver.set(VIRTIO_MMIO_INTERRUPT_ACK, 1);
    }
}

#[test]
fn a_balloon_keeps_its_size_its_target_and_the_statistics_buffer() {
    let (old, new) = (BalloonHandle::default(), BalloonHandle::default());
    let mut driver = Driver::new(Balloon::new(old.clone()));
    driver.poke(
        DATA,
        &[&6u16.to_le_bytes()[..], &77u64.to_le_bytes()].concat(),
    );
    driver.submit(2, &[(DATA, 10, 0)]);
    eventually("statistics", || old.report().available_bytes.is_some());
    old.set_target(9 << 12);
    driver.set(VIRTIO_MMIO_CONFIG + 4, 9);
    driver.set(VIRTIO_MMIO_INTERRUPT_ACK, 3);
    driver
        .replace(Balloon::new(new.clone()), &driver.mmio.save())
        .unwrap();
    assert_eq!(
        (new.report().size_bytes, driver.get(VIRTIO_MMIO_CONFIG)),
        (9 << 12, 9)
    );
    new.set_target(0);
    assert_eq!(
        driver.get(VIRTIO_MMIO_INTERRUPT_STATUS),
        VIRTIO_MMIO_INT_CONFIG
    );
    driver.mmio.set_paused(false);
    assert_eq!(driver.used(2), 0);
    assert_eq!(new.report().available_bytes, Some(77));
}

#[test]
fn half_sent_console_output_goes_whole_to_the_new_peer() {
    let (mut driver, _slow) = console();
    let data: Vec<u8> = (0..REGION).map(|i| (i % 251) as u8).collect();
    driver.poke(HIGH, &data);
    driver.submit(1, &[(HIGH, REGION as u32, 0)]);
    driver.assert_sleeps();
    let (mut peer, port) = UnixStream::pair().unwrap();
    driver
        .replace(Console::new(port).unwrap(), &driver.mmio.save())
        .unwrap();
    driver.mmio.set_paused(false);
    let mut received = vec![0; data.len()];
    peer.read_exact(&mut received).unwrap();
    assert!(received == data);
    assert_eq!(driver.used(1), 0);
}

#[test]
fn a_card_keeps_its_buffers_and_shows_its_new_address() {
    let (mut driver, _old) = net();
    driver.submit(0, &[(DATA, 1600, WRITE)]);
    driver.assert_sleeps();
    let (peer, tap) = UnixDatagram::pair().unwrap();
    let card = Net::new(std::os::fd::OwnedFd::from(tap).into(), [8; 6]).unwrap();
    driver.replace(card, &driver.mmio.save()).unwrap();
    driver.mmio.set_paused(false);
    peer.send(&[9; 72]).unwrap();
    assert_eq!(driver.used(0), 72);
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG + 4), 0x0808);
}

#[test]
fn a_device_that_is_half_set_up_altered_or_broken_stays_so() {
    let mut driver = Driver::new(Rng::new());
    let renew = |driver: &mut Driver| {
        driver.replace(Rng::new(), &driver.mmio.save()).unwrap();
        driver.mmio.set_paused(false);
    };
    driver.prepare(0);
    renew(&mut driver);
    driver.set(VIRTIO_MMIO_STATUS, 15);
    driver.set(VIRTIO_MMIO_QUEUE_NUM, 3);
    renew(&mut driver);
    assert_eq!(driver.request(0, &[(DATA, 8, WRITE)]), 8);
    driver.offer(0, SIZE);
    eventually("NEEDS_RESET", || driver.needs_reset());
    renew(&mut driver);
    assert!(driver.needs_reset());
    driver.restart(0);
    assert_eq!(driver.request(0, &[(DATA, 8, WRITE)]), 8);
}

#[test]
fn a_state_is_checked_as_a_driver_is() {
    let balloon = || Balloon::new(BalloonHandle::default());
    let mut driver = Driver::new(balloon());
    let good = serde_json::to_value(driver.mmio.save()).unwrap();
    let with = |place: &str, value| {
        let mut state = good.clone();
        *state.pointer_mut(place).unwrap() = value;
        serde_json::from_value::<MmioState>(state).unwrap()
    };
    for (place, value, expected) in [
        ("/id", json!(4), "type 4"),
        ("/config", json!([1]), "1 bytes"),
        ("/registers/queues", json!([]), "0 queues"),
        ("/registers/status", json!(3), "status 0x3"),
        ("/registers/status", json!(7), "not agreed"),
        ("/registers/accepted", json!(u64::MAX), "not offered"),
        ("/live_queues", json!([]), "0 queues"),
        ("/live_queues/1/0/size", json!(512), "512 entries"),
        ("/live_queues/1/0/used", json!(REGION - 4), "0x3ffffc"),
    ] {
        let error = driver.replace(balloon(), &with(place, value)).unwrap_err();
        assert!(error.to_string().contains(expected), "{place}: {error}");
    }
    driver
        .replace(balloon(), &with("/live_queues/0/1", json!(1000)))
        .unwrap();
    driver.mmio.set_paused(false);
    eventually("NEEDS_RESET", || driver.needs_reset());
}
