use bellows_virtio::Rng;
use virtio_bindings::virtio_mmio::*;

use crate::driver::*;

#[test]
fn rng_fills_a_buffer_and_interrupts() {
    let mut driver = Driver::new(Rng::new());
    assert_eq!(
        [0, 4, 8].map(|register| driver.get(register)),
        [0x7472_6976, 2, 4]
    );
    assert_eq!(
        driver.request(0, &[(DATA, 16, WRITE), (HIGH, 16, WRITE)]),
        32
    );
    assert_ne!(driver.peek(DATA, 16), [0; 16]);
    assert_ne!(driver.peek(HIGH, 16), driver.peek(DATA, 16));
    eventually("an interrupt", || driver.interrupt.read().is_ok());
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 1);
    driver.set(VIRTIO_MMIO_INTERRUPT_ACK, 1);
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 0);
}

#[test]
fn no_request_is_missed_as_the_indexes_wrap() {
    let mut driver = Driver::new(Rng::new());
    driver.chain(rings(0)[0], &[(DATA, 8, WRITE)]);
    for _ in 0..330 {
        (0..200).for_each(|_| driver.offer(0, 0));
        (0..200).for_each(|_| assert_eq!(driver.used(0), 8));
    }
}

#[test]
fn the_notify_register_works_without_event_indexes() {
    let mut driver = Driver::new(Rng::new());
    driver.restart(1 << 29);
    for _ in 0..3 {
        driver.assert_sleeps();
        driver.submit(0, &[(DATA, 8, WRITE)]);
        driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        assert_eq!(driver.used(0), 8);
    }
}

#[test]
fn a_paused_device_serves_nothing_until_resumed() {
    let mut driver = Driver::new(Rng::new());
    driver.mmio.set_paused(true);
    driver.submit(0, &[(DATA, 8, WRITE)]);
    driver.assert_sleeps();
    assert!(!driver.has_used(0));
    driver.mmio.set_paused(false);
    assert_eq!(driver.used(0), 8);
}

#[test]
fn dropping_a_paused_device_ends_its_thread() {
    let driver = Driver::new(Rng::new());
    driver.mmio.set_paused(true);
    drop(driver.mmio);
    eventually("the thread to go", || !driver.thread.exists());
}

#[test]
fn a_bad_chain_fails_only_its_request() {
    let mut driver = Driver::new(Rng::new());
    for address in [REGION - 4, REGION, u64::MAX - 3] {
        assert_eq!(driver.request(0, &[(address, 8, WRITE)]), 0);
    }
    assert_eq!(driver.request(0, &[(DATA, 8, WRITE), (DATA, 8, 0)]), 0);
    assert_eq!(
        driver.request(0, &[(DATA, u32::MAX, WRITE), (DATA, 8, WRITE)]),
        0
    );
    for next in [0, SIZE] {
        driver.describe(rings(0)[0], 0, (DATA, 8, WRITE | NEXT), next);
        driver.offer(0, 0);
        assert_eq!(driver.used(0), 0);
    }
    assert_eq!(driver.peek(DATA, 8), [0; 8]);
    assert_eq!(driver.request(0, &[(DATA, 8, WRITE)]), 8);
}

#[test]
fn a_bad_queue_needs_a_reset() {
    let mut driver = Driver::new(Rng::new());
    for (register, value) in [
        (VIRTIO_MMIO_QUEUE_NUM, 0),
        (VIRTIO_MMIO_QUEUE_NUM, 100),
        (VIRTIO_MMIO_QUEUE_NUM, 0x10010),
        (VIRTIO_MMIO_QUEUE_DESC_LOW, 0x1001),
        (VIRTIO_MMIO_QUEUE_USED_LOW, REGION as u32 - 4),
        (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, u32::MAX),
    ] {
        driver.prepare(0);
        driver.set(register, value);
        driver.set(VIRTIO_MMIO_STATUS, 15);
        assert!(driver.needs_reset(), "{register:#x} = {value:#x}");
    }
    driver.restart(0);
    driver.offer(0, SIZE);
    eventually("NEEDS_RESET", || driver.needs_reset());
    driver.restart(0);
    assert_eq!(driver.request(0, &[(DATA, 8, WRITE)]), 8);
}

#[test]
fn a_legacy_driver_is_refused() {
    let mut driver = Driver::new(Rng::new());
    driver.prepare(1 << 32);
    assert_eq!(driver.get(VIRTIO_MMIO_STATUS), 3);
}
