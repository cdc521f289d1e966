//! The store against a plain map, with the kernel's figures checked after every step.

use std::collections::BTreeMap;
use std::ops::Range;

use bellows_compressor::{Error, Location, Parcel, Reader, SpillSlot};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::samples::{filled, noise, random, records};
use crate::*;

const PAGES: u32 = 1200;

#[derive(Clone, Debug)]
enum Contents {
    Filled(u32),
    Noise(usize),
    Records,
    /// One of this many different pages.
    Repeated(u64),
}

#[derive(Clone, Debug)]
enum Step {
    Put(Range<u32>, Contents, Codec),
    Spill(u32, u32),
    /// Removes about this many quarters of the range.
    Remove(Range<u32>, u64),
    Compact(usize),
    /// Makes these pages cold. With `true` the last cluster is left for a later step to commit.
    Densify(Range<u32>, bool),
    /// Commits the last bale, and gathers the next from these pages.
    Bale(Range<u32>),
    Reopen,
}

fn step() -> impl Strategy<Value = Step> {
    let range = || {
        (0..PAGES, prop_oneof![1..8u32, 1..PAGES])
            .prop_map(|(start, len)| start..PAGES.min(start + len))
    };
    let contents = prop_oneof![
        1 => prop_oneof![Just(0), any::<u32>()].prop_map(Contents::Filled),
        2 => (0..=PAGE_SIZE).prop_map(Contents::Noise),
        // One large class, so that it spans several segments.
        3 => Just(Contents::Noise(3400)),
        1 => Just(Contents::Records),
        2 => (1..40u64).prop_map(Contents::Repeated),
    ];
    let codec = prop_oneof![3 => Just(Codec::Lz4), 1 => Just(Codec::Zstd)];
    prop_oneof![
        5 => (range(), contents, codec).prop_map(|(pages, with, codec)| Step::Put(pages, with, codec)),
        1 => (0..PAGES, 0..SpillSlot::LIMIT).prop_map(|(page, slot)| Step::Spill(page, slot)),
        3 => (range(), 1..=4u64).prop_map(|(pages, quarters)| Step::Remove(pages, quarters)),
        2 => prop_oneof![0..50usize, Just(usize::MAX)].prop_map(Step::Compact),
        3 => (range(), any::<bool>()).prop_map(|(pages, later)| Step::Densify(pages, later)),
        3 => range().prop_map(Step::Bale),
        2 => Just(Step::Reopen),
    ]
}

type Model = BTreeMap<u32, (Location, Box<Page>)>;

fn apply(
    mut store: Store,
    model: &mut Model,
    (cluster, baler): &mut (Cluster, Baler),
    step: Step,
    seed: u64,
) -> Store {
    let before = store.usage();
    match step {
        Step::Put(pages, contents, codec) => {
            let (mut encoder, mut encoded) = (Encoder::new().unwrap(), Encoded::default());
            for page in pages {
                let seed = random(seed, page.into());
                let contents = match contents {
                    Contents::Filled(pattern) => filled(pattern),
                    Contents::Noise(len) => noise(seed, len),
                    Contents::Records => records(seed),
                    Contents::Repeated(kinds) => noise(seed % kinds, 500),
                };
                encoder.encode(codec, &contents, &mut encoded);
                let limit = store.usage().arena_bytes + PAGE_SIZE as u64;
                let result = store.put(PageIndex(page), &encoded);
                assert!(store.usage().arena_bytes <= limit);
                if encoded.is_incompressible() {
                    assert!(matches!(result, Err(Error::Incompressible(_))));
                    continue;
                }
                result.unwrap();
                let repeats = contents.chunks(4).all(|word| word == &contents[..4]);
                let location = if repeats {
                    Location::Filled
                } else {
                    Location::Compressed
                };
                model.insert(page, (location, Box::new(contents)));
            }
        }
        Step::Spill(page, slot) => {
            let contents = noise(seed, PAGE_SIZE);
            store.put_spilled(PageIndex(page), SpillSlot(slot), &contents);
            model.insert(
                page,
                (Location::Spilled(SpillSlot(slot)), Box::new(contents)),
            );
        }
        Step::Remove(pages, quarters) => {
            for page in pages.filter(|&page| random(seed, page.into()) % 4 < quarters) {
                let expected = model.remove(&page).map_or(Location::Absent, |(was, _)| was);
                assert_eq!(store.remove(PageIndex(page)), expected);
            }
        }
        Step::Compact(max_moves) => {
            let freed = store.compact(max_moves).unwrap();
            assert_eq!(store.usage().arena_bytes, before.arena_bytes - freed);
            let left = store.usage().reclaimable_bytes;
            // The rest of what was freed is the cold tier's directory, index and desk.
            assert!((freed + left - before.reclaimable_bytes) % (1 << 20) <= 32 << 10);
            assert!(max_moves < usize::MAX || left == 0);
        }
        Step::Densify(pages, later) => {
            let (mut encoder, mut pages) = (
                ClusterEncoder::new().unwrap(),
                pages.map(PageIndex).peekable(),
            );
            let mut commit = |store: &mut Store, cluster: &mut Cluster| {
                encoder.encode(cluster);
                let budget = Cluster::MAX_GROWTH_BYTES + seed % 2 * 8192;
                let limit = store.usage().arena_bytes + budget;
                store.commit(cluster, budget);
                assert!(store.usage().arena_bytes <= limit);
            };
            while pages.peek().is_some() {
                commit(&mut store, cluster);
                cluster.set_small(seed % 5 == 4);
                store
                    .gather(cluster, &mut pages, !seed.is_multiple_of(3))
                    .unwrap();
            }
            if !later {
                commit(&mut store, cluster);
            }
        }
        Step::Bale(pages) => {
            baler.encode();
            store.commit_bale(baler);
            assert!(store.usage().arena_bytes <= before.arena_bytes + Baler::MAX_GROWTH_BYTES);
            store.gather_bale(baler, pages.map(PageIndex).take(80));
        }
        Step::Reopen => {
            store = reopen(store).unwrap();
            *cluster = Cluster::default();
            assert!(store.usage().arena_bytes <= before.arena_bytes);
            assert_eq!(
                (store.usage().payload_bytes, store.usage().stale_bytes),
                (before.payload_bytes, before.stale_bytes)
            );
        }
    }
    store
}

fn check(store: &mut Store, model: &Model) {
    let (mut filled, mut compressed, mut spilled, mut zeros) = (0, 0, 0, 0);
    let (reader, mut parcel) = (Reader::open(store.files()).unwrap(), Parcel::new().unwrap());
    for page in (0..PAGES).step_by(7).map(PageIndex) {
        let (location, expected) =
            (model.get(&page.0)).map_or((Location::Absent, [0; PAGE_SIZE]), |it| (it.0, *it.1));
        let packs = !matches!(location, Location::Spilled(_)) && !store.is_baled(page);
        parcel.clear();
        assert_eq!(
            [
                reader.pack(page, &mut parcel),
                store.pack(page, &mut parcel)
            ],
            [packs; 2]
        );
        for index in (0..2).filter(|_| packs) {
            let mut found = [0xa5; PAGE_SIZE];
            parcel.unpack(index, &mut found).unwrap();
            assert!(found == expected, "{page:?} differs");
        }
    }
    let loose = (0..PAGES).filter(|&page| store.is_loose(PageIndex(page)));
    assert_eq!(store.loose_pages(), loose.count() as u64);
    for page in 0..PAGES {
        let Some((location, contents)) = model.get(&page) else {
            assert_eq!(store.location(PageIndex(page)), Location::Absent);
            assert!(matches!(read(store, page), Err(Error::NotHeld(_))));
            continue;
        };
        assert_eq!(store.location(PageIndex(page)), *location);
        if let Location::Spilled(_) = location {
            store.verify_spilled(PageIndex(page), contents).unwrap();
            spilled += 1;
        } else {
            assert!(
                read(store, page).unwrap() == **contents,
                "page {page} differs"
            );
            zeros += u64::from(**contents == [0; PAGE_SIZE]);
            *(if *location == Location::Filled {
                &mut filled
            } else {
                &mut compressed
            }) += 1;
        }
    }
    let usage = store.usage();
    assert_eq!(
        (
            usage.filled_pages,
            usage.compressed_pages,
            usage.spilled_pages
        ),
        (filled, compressed, spilled)
    );
    assert_eq!(store.zero_pages(), zeros);
    assert!(usage.payload_bytes <= usage.arena_bytes - usage.reclaimable_bytes);
    assert_kernel_agrees(store);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_store_behaves_as_a_map(steps in prop::collection::vec(step(), 1..50)) {
        let (mut store, mut model, mut cluster) = (new_store(PAGES), Model::new(), (Cluster::default(), Baler::new().unwrap()));
        for (seed, step) in (0..).zip(steps) {
            store = apply(store, &mut model, &mut cluster, step, seed);
            check(&mut store, &model);
        }
        store = apply(store, &mut model, &mut cluster, Step::Remove(0..PAGES, 4), 0);
        store.compact(0).unwrap();
        assert_eq!((store.usage().arena_bytes, store.usage().payload_bytes), (0, 0));
        assert_kernel_agrees(&store);
    }
}
