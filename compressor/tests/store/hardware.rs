//! The formats of memory controllers: pages come back, and cost what the hardware would charge.

use bellows_compressor::{Charge, Scheme};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::samples::noise;
use crate::*;

const FORMATS: [(Codec, Scheme); 2] = [
    (Codec::Mxt, Scheme::Mxt),
    (Codec::Compresso, Scheme::Compresso),
];
/// A slot's header, rounded up.
const HEADER_BYTES: usize = 16;

fn taken(scheme: Scheme, page: &Page) -> usize {
    Charge::METADATA_BYTES + scheme.charge(page).allocated_bytes
}

/// Runs of zeros, repeats, counters, lone bits and noise, as 32-bit words.
fn page() -> impl Strategy<Value = Page> {
    let word = prop_oneof![
        Just(0_u32),
        0..300_u32,
        (0..32).prop_map(|bit| 1_u32 << bit),
        any::<u32>()
    ];
    let run = (word.clone(), word, any::<bool>(), 0..5_u8, 1..90_u32);
    vec(run, 1..40).prop_map(|runs| {
        let words = runs
            .iter()
            .cycle()
            .flat_map(|&(first, step, down, kind, len)| {
                let step = if down { step.wrapping_neg() } else { step };
                (0..len).map(move |index| match kind {
                    0 => 0,
                    1 => (first ^ index).wrapping_mul(0x9e37_79b1).rotate_left(index),
                    _ => first.wrapping_add(step.wrapping_mul(index)),
                })
            });
        let bytes: Vec<u8> = words.flat_map(u32::to_le_bytes).take(PAGE_SIZE).collect();
        bytes.try_into().unwrap()
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_page_comes_back_and_takes_what_the_hardware_would(contents in page()) {
        let mut store = new_store(1);
        for (codec, scheme) in FORMATS {
            let (encoded, slot) = (encode(codec, &contents), taken(scheme, &contents) + HEADER_BYTES);
            prop_assert_eq!(encoded.is_incompressible(), slot * 115 > PAGE_SIZE * 100);
            if store.put(PageIndex(0), &encoded).is_ok() {
                prop_assert_eq!(encoded.arena_bytes(), slot);
                store = reopen(store).unwrap();
                prop_assert!(read(&mut store, 0).unwrap() == contents);
            }
        }
    }

    #[test]
    fn no_scheme_takes_less_than_its_payload_or_more_than_the_page(contents in page()) {
        for scheme in [Scheme::Mxt, Scheme::Compresso, Scheme::Bdi, Scheme::BdiLcp, Scheme::BpcLcp] {
            let Charge { payload_bytes, allocated_bytes } = scheme.charge(&contents);
            prop_assert!(payload_bytes <= allocated_bytes && allocated_bytes <= PAGE_SIZE);
        }
    }
}

#[test]
fn zeros_reach_64_to_1_and_noise_pays_a_64th_more() {
    for (_, scheme) in FORMATS {
        assert_eq!(taken(scheme, &[0; PAGE_SIZE]), PAGE_SIZE / 64);
        assert_eq!(
            taken(scheme, &noise(1, PAGE_SIZE)),
            PAGE_SIZE + PAGE_SIZE / 64
        );
    }
    // One line of noise, and three trivial ones.
    assert_eq!(taken(Scheme::Mxt, &noise(1, 1024)), 64 + 4 * 256);
}

#[test]
fn compresso_takes_a_chunk_for_each_512_bytes_of_bins() {
    // Lines that count fill the bin of 8 bytes, so 64 of them fill one chunk exactly.
    let mut page: Page = std::array::from_fn(|at| (at as u32 / 4).to_le_bytes()[at % 4]);
    assert_eq!(taken(Scheme::Compresso, &page), 64 + 512);
    // One that needs the bin of 64 takes another: 63 * 8 + 64 is 568.
    page[..64].copy_from_slice(&noise(2, 64)[..64]);
    assert_eq!(taken(Scheme::Compresso, &page), 64 + 1024);
    // Seven lines of zeros give it back: 56 * 8 + 64 is 512.
    page[64..512].fill(0);
    assert_eq!(taken(Scheme::Compresso, &page), 64 + 512);
}
