//! Any page comes back from every codec, and from a cluster with its filters.

use std::cell::RefCell;

use arbitrary::{Result, Unstructured};
use bellows_compressor::{
    Cluster, ClusterEncoder, Codec, Encoded, Encoder, PAGE_SIZE, Page, PageIndex, Store, StoreFiles,
};

const PAGES: u32 = 4;
pub const CODECS: [Codec; 4] = [Codec::Lz4, Codec::Zstd, Codec::Mxt, Codec::Compresso];

/// Encoders and a cluster, which are dear to make.
pub struct Tools {
    encoder: Encoder,
    clusters: ClusterEncoder,
    cluster: Cluster,
}

thread_local! {
    pub static TOOLS: RefCell<Tools> = RefCell::new(Tools {
        encoder: Encoder::new().unwrap(),
        clusters: ClusterEncoder::new().unwrap(),
        cluster: Cluster::default(),
    });
}

impl Tools {
    /// Says whether the store took the page.
    pub fn put(&mut self, store: &mut Store, page: u32, codec: Codec, contents: &Page) -> bool {
        let mut encoded = Encoded::default();
        self.encoder.encode(codec, contents, &mut encoded);
        store.put(PageIndex(page), &encoded).is_ok()
    }

    /// Moves the first of `pages`, a cluster's worth, to the cold tier.
    pub fn densify(&mut self, store: &mut Store, pages: std::ops::Range<u32>) {
        let mut pages = pages.map(PageIndex);
        if store.gather(&mut self.cluster, &mut pages, true).is_ok() {
            self.clusters.encode(&mut self.cluster);
            store.commit(&mut self.cluster, u64::MAX);
        }
    }
}

/// Records of the input's bytes, each a step on from the last, so that few bytes make an array.
fn page(input: &mut Unstructured) -> Result<Page> {
    let (step, words): (u64, usize) = (input.arbitrary()?, input.int_in_range(1..=512)?);
    let record: Vec<u64> = (0..words)
        .map(|_| input.arbitrary())
        .collect::<Result<_>>()?;
    let mut page = [0; PAGE_SIZE];
    for (index, bytes) in page.as_chunks_mut().0.iter_mut().enumerate() {
        let advance = step.wrapping_mul((index / words) as u64);
        *bytes = record[index % words].wrapping_add(advance).to_le_bytes();
    }
    Ok(page)
}

pub fn run(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let mut store = Store::open(StoreFiles::create("fuzz", PAGES).unwrap()).unwrap();
    TOOLS.with_borrow_mut(|tools| {
        let mut held = Vec::new();
        for number in 0..PAGES {
            let (Ok(&codec), Ok(contents)) = (input.choose(&CODECS), page(&mut input)) else {
                break;
            };
            if tools.put(&mut store, number, codec, &contents) {
                held.push((number, contents));
            }
        }
        for _ in 0..2 {
            for (number, contents) in &held {
                let mut found = [0xa5; PAGE_SIZE];
                store.read(PageIndex(*number), &mut found).unwrap();
                assert!(found == *contents, "page {number} changed");
            }
            tools.densify(&mut store, 0..PAGES);
        }
    });
}
