//! The cost of each step of a page's way into the store and out. One iteration is one page,
//! except in `open`.
#![allow(missing_docs, reason = "criterion_group! defines a public function")]

#[path = "../tests/store/samples.rs"]
mod samples;

use std::hint::black_box;
use std::time::{Duration, Instant};

use bellows_compressor::{Codec, Encoded, Encoder, PAGE_SIZE, Page, PageIndex, Store, StoreFiles};
use criterion::{Criterion, criterion_group, criterion_main};

/// Enough distinct pages that the branch predictor cannot learn them.
const PAGES: u32 = 4096;
const CODECS: [(&str, Codec); 2] = [("lz4", Codec::Lz4), ("zstd", Codec::Zstd)];

fn corpus(page: impl Fn(u64) -> Page) -> Vec<Page> {
    (0..PAGES.into()).map(page).collect()
}

fn encode_all(codec: Codec, corpus: &[Page]) -> Vec<Encoded> {
    let (mut encoder, mut all) = (
        Encoder::new().unwrap(),
        vec![Encoded::default(); corpus.len()],
    );
    corpus
        .iter()
        .zip(&mut all)
        .for_each(|(page, out)| encoder.encode(codec, page, out));
    all
}

fn new_store(pages: u32) -> Store {
    Store::open(StoreFiles::create("bench", pages).unwrap()).unwrap()
}

fn fill(store: &mut Store, encoded: &[Encoded]) {
    for (page, encoded) in (0..store.pages()).zip(encoded.iter().cycle()) {
        store.put(PageIndex(page), encoded).unwrap();
    }
}

fn remove(store: &mut Store, step: usize) {
    for page in (0..PAGES).step_by(step) {
        store.remove(PageIndex(page));
    }
}

fn codecs(c: &mut Criterion) {
    let corpora = [
        ("records", corpus(samples::records)),
        ("random", corpus(|seed| samples::noise(seed, PAGE_SIZE))),
        ("zero", corpus(|_| samples::filled(0))),
    ];
    for (codec_name, codec) in CODECS {
        for (name, corpus) in &corpora {
            let (mut encoder, mut out) = (Encoder::new().unwrap(), Encoded::default());
            let mut pages = corpus.iter().cycle();
            c.bench_function(&format!("encode/{codec_name}/{name}"), |b| {
                b.iter(|| encoder.encode(codec, pages.next().unwrap(), black_box(&mut out)));
            });
            let encoded = encode_all(codec, corpus);
            if encoded.iter().any(Encoded::is_incompressible) {
                continue;
            }
            let (mut store, mut out) = (new_store(PAGES), [0; PAGE_SIZE]);
            fill(&mut store, &encoded);
            let mut pages = (0..PAGES).map(PageIndex).cycle();
            c.bench_function(&format!("read/{codec_name}/{name}"), |b| {
                b.iter(|| {
                    store
                        .read(pages.next().unwrap(), black_box(&mut out))
                        .unwrap()
                });
            });
            let usage = store.usage();
            println!(
                "{PAGES} pages: payload {}, arena {}",
                usage.payload_bytes, usage.arena_bytes
            );
        }
    }
}

/// Times `pass`, which handles `pages` pages, after an untimed `prepare`.
fn bench_passes(
    c: &mut Criterion,
    name: &str,
    pages: u32,
    prepare: impl Fn(&mut Store),
    pass: impl Fn(&mut Store),
) {
    let mut store = new_store(PAGES);
    c.bench_function(name, |b| {
        b.iter_custom(|iterations| {
            let passes = iterations.div_ceil(pages.into());
            let mut total = Duration::ZERO;
            for _ in 0..passes {
                prepare(&mut store);
                let start = Instant::now();
                pass(&mut store);
                total += start.elapsed();
            }
            total.mul_f64(iterations as f64 / (passes * u64::from(pages)) as f64)
        });
    });
}

fn arena(c: &mut Criterion) {
    let encoded = encode_all(Codec::Lz4, &corpus(samples::records));
    let put = |store: &mut Store| fill(store, &encoded);
    let clear = |store: &mut Store| remove(store, 1);
    let compact = |store: &mut Store| _ = store.compact(usize::MAX).unwrap();
    let empty = |store: &mut Store| {
        clear(store);
        compact(store);
    };
    let fragment = |store: &mut Store| {
        empty(store);
        put(store);
        remove(store, 2);
    };
    bench_passes(c, "put/growing", PAGES, empty, put);
    bench_passes(c, "put/into-hole", PAGES, clear, put);
    bench_passes(c, "remove", PAGES, put, clear);
    bench_passes(c, "compact/per-hole", PAGES / 2, fragment, compact);

    let mut store = new_store(1 << 16);
    fill(&mut store, &encoded);
    let duplicate = |files: &StoreFiles| StoreFiles {
        table: files.table.try_clone().unwrap(),
        arena: files.arena.try_clone().unwrap(),
    };
    let files = duplicate(store.files());
    drop(store);
    c.bench_function("open/65536-pages", |b| {
        b.iter(|| Store::open(duplicate(&files)).unwrap())
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(20)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600));
    targets = codecs, arena
}
criterion_main!(benches);
