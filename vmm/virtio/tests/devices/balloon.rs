use std::os::unix::fs::MetadataExt;

use bellows_virtio::{Balloon, BalloonHandle, BalloonReport};
use virtio_bindings::virtio_mmio::*;

use crate::driver::*;

const PAGE: u64 = 4096;
const ACTUAL: u32 = VIRTIO_MMIO_CONFIG + 4;
const POISON: u32 = VIRTIO_MMIO_CONFIG + 12;

fn balloon() -> (Driver, BalloonHandle) {
    let handle = BalloonHandle::default();
    (Driver::new(Balloon::new(handle.clone())), handle)
}

/// The first byte of each of `count` pages.
fn pages(driver: &Driver, start: u64, count: u64) -> Vec<u8> {
    (0..count)
        .map(|page| driver.peek(start + page * PAGE, 1)[0])
        .collect()
}

#[test]
fn inflating_discards_exactly_the_named_pages() {
    let (mut driver, _) = balloon();
    let low = REGION - 2 * PAGE;
    driver.poke(low, &[1; 2 * PAGE as usize]);
    driver.poke(HIGH, &[1; 5 * PAGE as usize]);
    let (end, high) = ((REGION / PAGE) as u32, (HIGH / PAGE) as u32);
    let numbers = [
        high + 3,
        end,
        high + 1,
        u32::MAX,
        end - 1,
        high,
        high + 1,
        high - 1,
    ];
    driver.poke(DATA, &numbers.map(u32::to_le_bytes).concat());
    driver.request(1, &[(DATA, 32, 0)]);
    assert_eq!(
        pages(&driver, HIGH, 5),
        [1; 5],
        "deflating discards nothing"
    );
    driver.request(0, &[(DATA, 6, 0), (DATA + 6, 26, 0)]);
    assert_eq!(pages(&driver, low, 2), [1, 0]);
    assert_eq!(pages(&driver, HIGH, 5), [0, 0, 1, 0, 1]);
}

#[test]
fn reported_pages_leave_the_file_with_or_without_statistics() {
    let (mut driver, _) = balloon();
    for (refused, queue) in [(0, 3), (1 << 1, 2)] {
        driver.restart(refused);
        driver.poke(HIGH, &vec![1; REGION as usize]);
        let before = driver.ram.metadata().unwrap().blocks();
        driver.request(queue, &[(HIGH, REGION as u32, WRITE)]);
        assert_eq!(
            before - driver.ram.metadata().unwrap().blocks(),
            REGION / 512
        );
    }
}

#[test]
fn partial_and_poisoned_pages_are_kept() {
    let (mut driver, _) = balloon();
    driver.poke(HIGH, &[1; 3 * PAGE as usize]);
    driver.request(3, &[(HIGH + 1, 2 * PAGE as u32, WRITE)]);
    assert_eq!(pages(&driver, HIGH, 3), [1, 0, 1]);
    driver.set(POISON, 0xaaaa_aaaa);
    driver.request(3, &[(HIGH, 3 * PAGE as u32, WRITE)]);
    assert_eq!(pages(&driver, HIGH, 3), [1, 0, 1]);
}

#[test]
fn the_target_interrupts_and_survives_a_reboot() {
    let (driver, handle) = balloon();
    handle.set_target(10 * PAGE + 1);
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 2);
    assert!(driver.interrupt.read().is_ok());
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG), 10);
    driver.set(ACTUAL, 7);
    assert_eq!(handle.report().size_bytes, 7 * PAGE);
    driver.set(ACTUAL, u32::MAX);
    assert_eq!(handle.report().size_bytes, 2 * REGION);
    drop(driver);

    let driver = Driver::new(Balloon::new(handle.clone()));
    assert_eq!(handle.report(), BalloonReport::default());
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG), 10);
    eventually("an interrupt", || {
        driver.get(VIRTIO_MMIO_INTERRUPT_STATUS) == 2
    });
}

#[test]
fn statistics_are_asked_for_again_and_forgotten_on_reset() {
    let (mut driver, handle) = balloon();
    let entry = |tag: u16, value: u64| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat();
    for available in [12345, 54321] {
        driver.poke(
            DATA,
            &[entry(4, 1), entry(6, available), entry(7, 2)].concat(),
        );
        driver.request(2, &[(DATA, 30, 0)]);
        assert_eq!(handle.report().available_bytes, Some(available));
        assert!(!handle.report().available_age.is_zero());
    }
    driver.restart(0);
    assert_eq!(handle.report().available_bytes, None);
}
