//! Any registers, rings and descriptors: no device panics, spins or stays broken after a reset.

use std::cell::RefCell;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};

use arbitrary::{Result, Unstructured};
use bellows_virtio::{Balloon, BalloonHandle, Block, Console, Net, Rng};
use nix::sys::memfd::{MFdFlags, memfd_create};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;

#[expect(dead_code, reason = "the devices' tests use the rest")]
#[path = "../../vmm/virtio/tests/devices/driver.rs"]
mod driver;

use driver::{DATA, Driver, HIGH, REGION, WRITE, eventually, rings};

const DISK_BYTES: u64 = 1 << 16;

struct Target {
    driver: Driver,
    /// A queue that answers any request.
    queue: usize,
    /// The host's end of the device's socket.
    peer: Option<File>,
}

thread_local! {
    static DISK: File = memfd_create("disk", MFdFlags::MFD_CLOEXEC).unwrap().into();
    static DEVICES: RefCell<[Target; 5]> = RefCell::new(devices());
}

fn devices() -> [Target; 5] {
    let disk = DISK.with(|disk| disk.try_clone().unwrap());
    disk.set_len(DISK_BYTES).unwrap();
    let (port, console) = UnixStream::pair().unwrap();
    let (wire, tap) = UnixDatagram::pair().unwrap();
    port.set_nonblocking(true).unwrap();
    wire.set_nonblocking(true).unwrap();
    let net = Net::new(OwnedFd::from(tap).into(), [2; 6]).unwrap();
    let target = |driver, queue, peer: Option<OwnedFd>| Target {
        driver,
        queue,
        peer: peer.map(File::from),
    };
    [
        target(Driver::new(Block::new(disk, false, "").unwrap()), 0, None),
        target(Driver::new(Rng::new()), 0, None),
        target(Driver::new(Balloon::new(BalloonHandle::default())), 1, None),
        target(
            Driver::new(Console::new(console).unwrap()),
            1,
            Some(port.into()),
        ),
        target(Driver::new(net), 1, Some(wire.into())),
    ]
}

/// Mostly near the rings, the data and the edges of RAM.
fn address(input: &mut Unstructured) -> Result<u64> {
    let anywhere = input.arbitrary()?;
    let near = [DATA, DATA, rings(0)[0], REGION, HIGH, 0, anywhere];
    let offset = i64::from(input.arbitrary::<i8>()?);
    Ok(input.choose(&near)?.wrapping_add_signed(offset))
}

fn step(target: &mut Target, input: &mut Unstructured) -> Result<()> {
    let driver = &mut target.driver;
    let queue = input.choose_index(driver.mmio.queue_events().len())?;
    let len = input.int_in_range(0..=16)?;
    match input.int_in_range(0..=7)? {
        0 => {
            let (offset, mut bytes) = (input.int_in_range(0..=0x120)?, input.bytes(len)?.to_vec());
            driver.mmio.write(offset, &bytes);
            driver.mmio.read(offset, &mut bytes);
        }
        1 => driver.set(input.int_in_range(0..=0x48)? * 4, input.arbitrary()?),
        2 => {
            let base = *input.choose(&[DATA, rings(queue)[0], rings(queue)[1], rings(queue)[2]])?;
            driver.poke(base + input.int_in_range(0..=64)?, input.bytes(len)?);
        }
        3 => {
            let bytes = input.bytes(len)?;
            let _ = target.peer.as_ref().map(|mut peer| peer.write(bytes));
        }
        4 => {
            let table = *input.choose(&[rings(queue)[0], DATA])?;
            let size = input.arbitrary::<u32>()? >> input.int_in_range(0..=31)?;
            let part = (address(input)?, size, input.int_in_range(0..=8)?);
            driver.describe(
                table,
                len.try_into().unwrap(),
                part,
                input.int_in_range(0..=300)?,
            );
        }
        5 => driver.offer(queue, input.int_in_range(0..=300)?),
        _ => {
            let part = |_| {
                let size = *input.choose(&[0, 1, 4, 10, 16, 20, 512, 4096, 1 << 17])?;
                Ok((address(input)?, size, input.int_in_range(0..=1)? * WRITE))
            };
            let parts: Vec<_> = (0..=len % 4).map(part).collect::<Result<_>>()?;
            driver.submit(queue, &parts);
            driver.wait_for_sleep(1);
        }
    }
    Ok(())
}

pub fn run(input: &[u8]) {
    let mut input = Unstructured::new(input);
    DEVICES.with_borrow_mut(|devices| {
        let target = &mut devices[input.choose_index(5).unwrap()];
        target.driver.prepare(0);
        if !input.ratio(1, 4).unwrap() {
            target.driver.set(VIRTIO_MMIO_STATUS, 15);
        }
        for _ in 0..32 {
            if input.is_empty() || step(target, &mut input).is_err() {
                break;
            }
        }
        let Target {
            driver,
            queue,
            peer,
        } = target;
        driver.wait_for_sleep(1);
        driver.restart(0);
        driver.poke(DATA, &[0; 16]);
        driver.submit(*queue, &[(DATA, 16, 0), (DATA + 16, 1, WRITE)]);
        eventually("an answer after the reset", || {
            let drain = |mut peer: &File| while peer.read(&mut [0; 1 << 14]).is_ok() {};
            peer.iter().for_each(drain);
            driver.has_used(*queue)
        });
        assert!(!driver.needs_reset());
    });
    assert_eq!(DISK.with(|disk| disk.metadata().unwrap().len()), DISK_BYTES);
}
