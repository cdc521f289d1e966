use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use bellows_virtio::Block;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use crate::driver::*;

const STATUS: u64 = DATA - 1;
const HEADER: u64 = DATA - 32;
const TABLE: u64 = DATA - 0x2000;
const DISK_BYTES: usize = 512 * 512;

fn disk(read_only: bool) -> (Driver, File) {
    let file = tempfile::tempfile().unwrap();
    file.set_len(DISK_BYTES as u64).unwrap();
    let device = Block::new(file.try_clone().unwrap(), read_only, "root").unwrap();
    (Driver::new(device), file)
}

/// A disk that is open with `O_DIRECT`, and the same file without.
fn direct_disk(bytes: u64) -> (Driver, File) {
    let image = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    image.as_file().set_len(bytes).unwrap();
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_DIRECT);
    let device = Block::new(options.open(image.path()).unwrap(), false, "root").unwrap();
    (Driver::new(device), image.into_file())
}

/// Sends a request through an indirect table, as Linux does, and returns its status and length.
fn send(driver: &mut Driver, kind: u32, sector: u64, data: &[Part]) -> (u32, u32) {
    driver.poke(
        HEADER,
        &[u64::from(kind), sector].map(u64::to_le_bytes).concat(),
    );
    driver.poke(STATUS, &[0xff]);
    let parts = [&[(HEADER, 16, 0)], data, &[(STATUS, 1, WRITE)]].concat();
    driver.chain(TABLE, &parts);
    let len = driver.request(0, &[(TABLE, parts.len() as u32 * 16, INDIRECT)]);
    (driver.peek(STATUS, 1)[0].into(), len)
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn data_round_trips_in_the_most_segments_allowed() {
    let (mut driver, file) = disk(false);
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG), 512);
    let segments = driver.get(VIRTIO_MMIO_CONFIG + 12);
    let data: Vec<u8> = (0..segments * 512).map(|i| (i % 251) as u8).collect();
    let mut parts = Vec::new();
    for (address, sector) in (DATA..).step_by(4096).zip(data.chunks(512)) {
        driver.poke(address, sector);
        parts.push((address, 512, 0));
    }
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_OUT, 3, &parts), (0, 1));
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[]), (0, 1));
    assert_eq!(contents(&file)[3 * 512..][..data.len()], data);

    let len = data.len() as u32;
    let parts = [(DATA, 100, WRITE), (HIGH, len - 100, WRITE)];
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_IN, 3, &parts), (0, len + 1));
    assert_eq!(
        [driver.peek(DATA, 100), driver.peek(HIGH, data.len() - 100)].concat(),
        data
    );
}

#[test]
fn a_direct_disk_takes_large_requests_from_any_address() {
    let (mut driver, file) = direct_disk(2 << 20);
    let len = (1 << 20) + 3 * 4096;
    let data: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
    driver.poke(DATA + 1, &data[..777]);
    driver.poke(HIGH + 5, &data[777..]);
    let parts = [(DATA + 1, 777, 0), (HIGH + 5, len - 777, 0)];
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_OUT, 8, &parts), (0, 1));
    let mut expected = vec![0; 2 << 20];
    expected[4096..][..data.len()].copy_from_slice(&data);
    assert!(contents(&file) == expected);

    let parts = [(HIGH + 9, len - 3, WRITE), (DATA + 7, 3, WRITE)];
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_IN, 8, &parts), (0, len + 1));
    let read = [(HIGH + 9, data.len() - 3), (DATA + 7, 3)].map(|(at, len)| driver.peek(at, len));
    assert!(read.concat() == data);

    let half_outside = [(HIGH, 1 << 20, 0), (REGION, 4096, 0)];
    let failed = (VIRTIO_BLK_S_IOERR, 1);
    assert_eq!(
        send(&mut driver, VIRTIO_BLK_T_OUT, 0, &half_outside),
        failed
    );
    assert!(contents(&file) == expected);
    file.set_len(4096).unwrap();
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_IN, 0, &parts), failed);
}

#[test]
fn the_serial_is_padded_and_a_long_one_refused() {
    let (mut driver, file) = disk(false);
    driver.poke(DATA, &[1; 20]);
    assert_eq!(
        send(&mut driver, VIRTIO_BLK_T_GET_ID, 0, &[(DATA, 20, WRITE)]),
        (0, 21)
    );
    assert_eq!(driver.peek(DATA, 20), [&b"root"[..], &[0; 16]].concat());
    assert!(Block::new(file, false, &"x".repeat(21)).is_err());
}

#[test]
fn a_bad_write_fails_and_changes_nothing() {
    let (mut driver, file) = disk(false);
    driver.poke(DATA, &[1; 1024]);
    for (sector, data) in [
        (511, &[(DATA, 1024, 0)][..]),
        (u64::MAX, &[(DATA, 512, 0)]),
        (1 << 55, &[(DATA, 512, 0)]),
        (0, &[(DATA, 511, 0)]),
        (0, &[(DATA, 512, WRITE)]),
        (0, &[(DATA, 512, 0), (REGION, 512, 0)]),
    ] {
        assert_eq!(
            send(&mut driver, VIRTIO_BLK_T_OUT, sector, data),
            (VIRTIO_BLK_S_IOERR, 1)
        );
    }
    assert_eq!(send(&mut driver, 99, 0, &[]), (VIRTIO_BLK_S_UNSUPP, 1));
    assert_eq!(contents(&file), vec![0; DISK_BYTES]);
}

#[test]
fn a_read_only_disk_refuses_writes() {
    let (mut driver, file) = disk(true);
    driver.poke(DATA, &[1; 512]);
    assert_eq!(
        send(&mut driver, VIRTIO_BLK_T_OUT, 0, &[(DATA, 512, 0)]).0,
        VIRTIO_BLK_S_IOERR
    );
    assert_eq!(contents(&file), vec![0; DISK_BYTES]);
}

#[test]
fn reading_past_a_truncated_image_fails() {
    let (mut driver, file) = disk(false);
    file.set_len(512).unwrap();
    assert_eq!(
        send(&mut driver, VIRTIO_BLK_T_IN, 0, &[(DATA, 1024, WRITE)]).0,
        VIRTIO_BLK_S_IOERR
    );
}

#[test]
fn a_request_without_a_status_is_never_completed() {
    let (mut driver, _) = disk(false);
    driver.submit(0, &[(HEADER, 16, 0)]);
    eventually("NEEDS_RESET", || driver.needs_reset());
    assert!(!driver.has_used(0));
}
