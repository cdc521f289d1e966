//! Snapshot files. The input changes a sound one, whose checksums are then made to fit, so that the
//! checks behind them are reached. It is also tried as a file by itself, and as a pager's shipment.

use std::fs::File;
use std::io::Write;
use std::ops::Range;

use bellows_compressor::PAGE_SIZE;
use bellows_compressor::snapshot::{Attachment, Index, Packer, Shipment, Unpacker, Writer};
use nix::sys::memfd::{MFdFlags, memfd_create};

const PAGES: u32 = 1500;
const FOOTER_BYTES: usize = 80;
const ENTRY_BYTES: usize = 76;

fn write(shipment: &Shipment) -> Option<Vec<u8>> {
    let mut writer = Writer::new(Vec::new(), PAGES, None).unwrap();
    writer
        .append(&Packer::new().unwrap().pack(shipment).ok()?)
        .ok()?;
    Some(writer.finish(&[7; 300], b"{}").unwrap().0)
}

fn sound() -> Vec<u8> {
    let mut shipment = Shipment::default();
    for first in [0_u8, 5, 11] {
        let page = |seed: u8| std::array::from_fn(|at| (at % 23).to_le_bytes()[0] ^ seed);
        shipment.add_plain(u32::from(first) * 128, &[page(first), page(first + 1)]);
    }
    write(&shipment).unwrap()
}

/// Puts the checksum of `part` at `at`.
fn seal(bytes: &mut [u8], part: Range<usize>, at: usize) -> Option<()> {
    let checksum = crc32fast::hash(bytes.get(part)?);
    bytes
        .get_mut(at..at + 4)?
        .copy_from_slice(&checksum.to_le_bytes());
    Some(())
}

fn reseal(bytes: &mut [u8]) {
    let (end, footer) = (bytes.len(), bytes.len() - FOOTER_BYTES);
    let number =
        |bytes: &[u8], at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
    let [mut leaf, devices, manifest, directory] =
        [12, 20, 36, 52].map(|at| number(bytes, footer + at));
    for entry in (directory..footer).step_by(ENTRY_BYTES) {
        let next = leaf + number(bytes, entry + 4);
        seal(bytes, std::mem::replace(&mut leaf, next)..next, entry + 8);
    }
    seal(bytes, devices..manifest, footer + 28);
    seal(bytes, manifest..directory, footer + 44);
    seal(bytes, directory..footer, footer + 60);
    bytes[footer + 68..][..4].fill(0);
    seal(bytes, footer..end, footer + 68);
}

/// Reads all that opens, and says how many pages were sound.
fn read(bytes: &[u8]) -> usize {
    let mut file = File::from(memfd_create("snapshot", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let mut firsts = Vec::new();
    let Ok(index) = Index::open_with(&file, |first, _| firsts.push(first)) else {
        return 0;
    };
    assert_eq!(index.file_bytes(), bytes.len() as u64);
    let _ = index.verify(&file, |done| assert!(done <= index.file_bytes()));
    let _ = [Attachment::Devices, Attachment::Manifest].map(|it| index.attachment(&file, it));
    // A pager takes these places on trust.
    let at =
        |place: Range<u64>| &bytes[place.start.try_into().unwrap()..place.end.try_into().unwrap()];
    let (mut unpacker, mut sound) = (Unpacker::new().unwrap(), 0);
    for first in firsts {
        assert!(first < index.pages());
        let Ok(leaf) = index.leaf(first, at(index.leaf_place(first).unwrap()), &mut unpacker)
        else {
            continue;
        };
        for (page, spot) in (first..first + 512).filter_map(|page| Some((page, leaf.spot(page)?))) {
            let unpacked = unpacker.unpack(page, &spot, at(spot.place()), &mut [0; PAGE_SIZE]);
            sound += usize::from(unpacked.is_ok());
        }
    }
    sound
}

pub fn run(input: &[u8]) {
    read(input);
    write(&input.to_vec().into()).map(|bytes| read(&bytes));
    let (mut bytes, (changes, _)) = (sound(), input.as_chunks());
    for &[low, high, value] in changes.iter().take(input.len() % 7) {
        let at = usize::from(u16::from_le_bytes([low, high])) % bytes.len();
        bytes[at] = value;
    }
    let is_unchanged = bytes == sound();
    reseal(&mut bytes);
    let pages = read(&bytes);
    assert!(!is_unchanged || pages == 6, "{pages} pages");
}
