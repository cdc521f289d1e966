//! Snapshots: every stored form goes in as it is and comes out whole, and damage is refused.

use std::fs::File;
use std::io::Write;

use bellows_compressor::snapshot::{Attachment, Index, Mark, Packer, Shipment, Unpacker, Writer};

use crate::samples::{filled, noise, records};
use crate::*;

const PAGES: u32 = 1100;
/// What [`written`] made when the format had version 1.
const VERSION_1: &[u8] = include_bytes!("fixtures/snapshot-1");

/// Each kind of page is in a range of its own.
fn contents(page: u32) -> Page {
    match page {
        0..48 => records(page.into()),
        48..64 => records(40),
        64..70 | 600..603 => noise(page.into(), 700),
        70 => filled(0xdead_beef),
        1030..1032 => noise(page.into(), PAGE_SIZE),
        1032..1035 => records(page.into()),
        _ => [0; PAGE_SIZE],
    }
}

fn mixed_store() -> Store {
    let mut store = new_store(PAGES);
    let codecs = [Codec::Lz4, Codec::Zstd, Codec::Mxt, Codec::Compresso];
    for page in (0..72).chain(600..603) {
        let codec = codecs[if page < 70 { page as usize % 4 } else { 1 }];
        let encoded = encode(codec, &contents(page));
        let encoded = if encoded.is_incompressible() {
            encode(Codec::Zstd, &contents(page))
        } else {
            encoded
        };
        store.put(PageIndex(page), &encoded).unwrap();
    }
    densify(&mut store, 0..64, false);
    bale(&mut store, 0..32);
    assert!(store.is_baled(PageIndex(0)) && !store.is_baled(PageIndex(40)));
    store
}

fn finish(shipments: &[Shipment], ancestor: Option<File>) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), PAGES, ancestor).unwrap();
    for shipment in shipments {
        let packed = Packer::new().unwrap().pack(shipment).unwrap();
        writer.append(&packed).unwrap();
    }
    let (bytes, len) = writer.finish(b"devices", b"manifest").unwrap();
    assert_eq!(bytes.len() as u64, len);
    bytes
}

fn written() -> Vec<u8> {
    let (mut store, mut shipment) = (mixed_store(), Shipment::default());
    // These are overtaken.
    shipment.add_plain(500, &[records(1)]);
    shipment.add_plain(600, &[records(2)]);
    shipment.add_zeros(400..501);
    for page in (0..72).chain(600..603) {
        store.ship(PageIndex(page), &mut shipment).unwrap();
    }
    shipment.mark(Mark::WorkingSet);
    shipment.add_plain(1024, &(1024..1040).map(contents).collect::<Vec<_>>());
    finish(&[shipment], None)
}

fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// All pages, and those of them that the file has.
fn read_all(bytes: &[u8]) -> Result<(Vec<Page>, Vec<u32>)> {
    let (file, mut present) = (file_of(bytes), Vec::new());
    let index = Index::open_with(&file, |first, bits| {
        let has = |at: &u32| bits[*at as usize / 8] >> (at % 8) & 1 == 1;
        present.extend((0..512).filter(has).map(|at| first + at));
    })?;
    let at = |place: std::ops::Range<u64>| &bytes[place.start as usize..place.end as usize];
    let (mut pages, mut unpacker) = (vec![[0; PAGE_SIZE]; PAGES as usize], Unpacker::new()?);
    for &page in &present {
        let leaf = index.leaf(page, at(index.leaf_place(page)?), &mut unpacker)?;
        let spot = leaf.spot(page).unwrap();
        unpacker.unpack(page, &spot, at(spot.place()), &mut pages[page as usize])?;
    }
    assert_eq!(index.attachment(&file, Attachment::Devices)?, b"devices");
    assert_eq!(index.attachment(&file, Attachment::Manifest)?, b"manifest");
    Ok((pages, present))
}

#[track_caller]
fn assert_whole(bytes: &[u8]) -> Vec<u32> {
    let (pages, present) = read_all(bytes).unwrap();
    assert!(pages.into_iter().eq((0..PAGES).map(contents)));
    let file = file_of(bytes);
    Index::open(&file).unwrap().verify(&file, |_| {}).unwrap();
    present
}

#[test]
fn every_form_comes_back_and_zeros_take_no_room() {
    let present = assert_whole(&written());
    let has_data = |page: &u32| contents(*page) != [0; PAGE_SIZE];
    assert!(present.into_iter().eq((0..PAGES).filter(has_data)));
}

#[test]
fn version_1_opens_whole() {
    assert_whole(VERSION_1);
}

#[test]
fn stored_pages_take_no_more_than_they_did_in_the_store() {
    let (mut store, mut shipment) = (mixed_store(), Shipment::default());
    (0..72).for_each(|page| store.ship(PageIndex(page), &mut shipment).unwrap());
    assert!(finish(&[shipment], None).len() as u64 <= store.usage().payload_bytes);
}

#[test]
fn a_cluster_that_is_rewritten_between_two_of_its_pages_is_shipped_again() {
    let (mut store, mut shipment) = (mixed_store(), Shipment::default());
    store.ship(PageIndex(32), &mut shipment).unwrap();
    (32..38).for_each(|page| _ = store.remove(PageIndex(page)));
    densify(&mut store, 64..70, true);
    (38..70).for_each(|page| store.ship(PageIndex(page), &mut shipment).unwrap());
    let (pages, _) = read_all(&finish(&[shipment], None)).unwrap();
    assert!(
        (38..70)
            .chain([32])
            .all(|page| pages[page as usize] == contents(page))
    );
}

#[test]
fn a_snapshot_of_a_restored_guest_copies_what_it_inherited() {
    let (first, mut shipment) = (written(), Shipment::default());
    (assert_whole(&first).into_iter()).for_each(|page| shipment.add_inherited(page..page + 1));
    let second = finish(&[shipment], Some(file_of(&first)));
    assert_whole(&second);
    assert!(second.len() < first.len());
}

#[test]
fn no_flipped_bit_passes_or_gives_a_wrong_page() {
    let end = VERSION_1.len();
    for at in (0..12)
        .chain((12..end - 900).step_by(997))
        .chain((end - 900..end).step_by(3))
    {
        let mut bytes = VERSION_1.to_vec();
        bytes[at] ^= 1 << (at % 8);
        let file = file_of(&bytes);
        let verified = Index::open(&file).and_then(|index| index.verify(&file, |_| {}));
        assert!(verified.is_err(), "byte {at}");
        if let Ok((pages, _)) = read_all(&bytes) {
            assert!(pages.into_iter().eq((0..PAGES).map(contents)), "byte {at}");
        }
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let refusal = |bytes: &[u8]| Index::open(&file_of(bytes)).unwrap_err().to_string();
    for len in [8, 12, 80, 5000, VERSION_1.len() - 1] {
        assert!(refusal(&VERSION_1[..len]).contains("cut short"), "{len}");
    }
    assert!(refusal(b"").contains("not a Bellows snapshot"));
    assert!(refusal(b"QEVM\0\0\0\x03 and so on").contains("not a Bellows snapshot"));
    assert!(refusal(b"BLWSNAPS\x02\0\0\0").contains("format version 2"));
    let mut lacking_a_part = VERSION_1.to_vec();
    lacking_a_part.drain(100..5000);
    assert!(refusal(&lacking_a_part).contains("damaged"));
}
