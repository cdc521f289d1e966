//! What memory would cost in each format: MXT's estimator.

mod sample;
mod source;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use anyhow::{Result, ensure};
use bellows_compressor::{
    Charge, Cluster, ClusterEncoder, Encoded, Encoder, Location, PAGE_SIZE, Page, PageIndex,
    Scheme, Store, StoreFiles,
};
use bellows_pager::Format;
use bellows_policy::PAGE_BYTES;
use serde::Serialize;

use crate::analyze::sample::Sample;

pub use self::source::Source;

const STORED: [(&str, Format); 3] = [
    ("lz4", Format::Lz4),
    ("zstd", Format::Zstd),
    ("auto", Format::Auto),
];
const HARDWARE: [(&str, Scheme); 2] = [("mxt", Scheme::Mxt), ("compresso", Scheme::Compresso)];
const REFERENCES: [(&str, Scheme); 3] = [
    ("bdi", Scheme::Bdi),
    ("bdi-lcp", Scheme::BdiLcp),
    ("bpc-lcp", Scheme::BpcLcp),
];
const PASSES: usize = STORED.len() + HARDWARE.len() + REFERENCES.len();
/// Pages between compactions.
const STRETCH: u32 = 4096;
const BIN_BYTES: usize = 512;

#[derive(Debug, Default, Serialize)]
pub struct Analysis {
    /// `raw`, `core` or `process`.
    pub source: &'static str,
    pub image_bytes: u64,
    /// What was looked at. The other figures are scaled up from it.
    pub sampled_bytes: u64,
    pub nonzero_bytes: u64,
    pub formats: BTreeMap<&'static str, Cost>,
    /// Schemes that no VM can run on.
    pub references: BTreeMap<&'static str, Cost>,
    /// The pages that are not zero, by their size under zstd.
    pub histogram: Vec<Bin>,
}

/// Memory in one format, once all of it is cold.
#[derive(Debug, Default, Serialize)]
pub struct Cost {
    /// Payload, metadata and fragmentation together.
    pub dram_bytes: u64,
    /// How far sampling may have moved that, at 95% confidence.
    pub error_bytes: u64,
    /// What the codec made of the pages, with those that stay as they are at full size.
    pub payload_bytes: u64,
    pub incompressible_bytes: u64,
    pub metadata_bytes: u64,
    /// The rest: headers, padding, holes and the cold tier's tables.
    pub fragmentation_bytes: u64,
    /// The pages that are not all zeros, over `dram_bytes`.
    pub ratio: f64,
}

#[derive(Debug, Serialize)]
pub struct Bin {
    pub up_to_bytes: usize,
    pub pages: u64,
}

/// What a sample takes in one format.
#[derive(Default)]
struct Tally {
    payload: u64,
    allocated: u64,
    incompressible: u64,
    relative_error: f64,
}

impl Tally {
    #[expect(clippy::cast_possible_truncation, reason = "it rounds down")]
    fn cost(&self, sample: &Sample, metadata_bytes: u64, nonzero_bytes: u64) -> Cost {
        let (payload_bytes, allocated) = (sample.scale(self.payload), sample.scale(self.allocated));
        Cost {
            dram_bytes: allocated + metadata_bytes,
            error_bytes: ((allocated as f64 * self.relative_error) as i64).unsigned_abs(),
            payload_bytes,
            incompressible_bytes: sample.scale(self.incompressible),
            metadata_bytes,
            fragmentation_bytes: allocated.saturating_sub(payload_bytes),
            ratio: nonzero_bytes as f64 / (allocated + metadata_bytes) as f64,
        }
    }
}

/// Looks at up to `sample_bytes` of the source. `progress` gets the share that is done.
pub fn analyze(
    source: &Source,
    sample_bytes: u64,
    mut progress: impl FnMut(f64),
) -> Result<Analysis> {
    let sample = Sample::take(source, sample_bytes);
    let (Ok(pages), Ok(all_pages)) = (sample.pages.try_into(), sample.all_pages.try_into()) else {
        anyhow::bail!("it has 16 TiB of memory or more");
    };
    let mut passes = (0..).map(f64::from);
    let mut bins = [0; PAGE_SIZE / BIN_BYTES];
    let mut stored = Vec::new();
    for ((name, format), pass) in STORED.into_iter().zip(&mut passes) {
        let count = |page: &Page, encoded: &Encoded| {
            let nonzero = format == Format::Zstd && *page != [0; PAGE_SIZE];
            bins[encoded.payload_bytes().saturating_sub(1) / BIN_BYTES] += u64::from(nonzero);
        };
        let mut progress = |share| progress((pass + share) / PASSES as f64);
        stored.push((name, store(&sample, pages, format, count, &mut progress)?));
    }
    let nonzero_bytes = sample.scale(bins.iter().sum::<u64>() * PAGE_BYTES);
    let metadata = bellows_pager::metadata_bytes(all_pages);
    let mut formats: BTreeMap<_, _> = (stored.iter())
        .map(|(name, tally)| (*name, tally.cost(&sample, metadata, nonzero_bytes)))
        .collect();
    let metadata = sample.all_pages * Charge::METADATA_BYTES as u64;
    let mut references = BTreeMap::new();
    for (costs, schemes) in [
        (&mut formats, &HARDWARE[..]),
        (&mut references, &REFERENCES),
    ] {
        for (&(name, scheme), pass) in schemes.iter().zip(&mut passes) {
            let mut progress = |share| progress((pass + share) / PASSES as f64);
            let tally = charge(&sample, scheme, &mut progress)?;
            costs.insert(name, tally.cost(&sample, metadata, nonzero_bytes));
        }
    }
    let histogram = bins.iter().zip(1..).map(|(&pages, number)| Bin {
        up_to_bytes: number * BIN_BYTES,
        pages: sample.scale(pages),
    });
    Ok(Analysis {
        source: source.kind,
        image_bytes: (source.extents.iter()).map(|it| it.end - it.start).sum(),
        sampled_bytes: sample.pages * PAGE_BYTES,
        nonzero_bytes,
        formats,
        references,
        histogram: histogram.collect(),
    })
}

/// Adds up what hardware would take.
fn charge(sample: &Sample, scheme: Scheme, progress: &mut dyn FnMut(f64)) -> Result<Tally> {
    let (mut tally, zeros) = (Tally::default(), scheme.charge(&[0; PAGE_SIZE]));
    let cost = |page: &Page| {
        let charge = match *page == [0; PAGE_SIZE] {
            true => zeros,
            false => scheme.charge(page),
        };
        tally.payload += charge.payload_bytes as u64;
        tally.allocated += charge.allocated_bytes as u64;
        tally.incompressible += PAGE_BYTES * u64::from(charge.allocated_bytes >= PAGE_SIZE);
        Ok(charge.allocated_bytes)
    };
    tally.relative_error = sample.weigh(cost, progress)?;
    Ok(tally)
}

/// Puts each page in a real store the way that the pager would, and reads all of them back.
fn store(
    sample: &Sample,
    pages: u32,
    format: Format,
    mut observe: impl FnMut(&Page, &Encoded),
    progress: &mut dyn FnMut(f64),
) -> Result<Tally> {
    let mut store = Store::open(StoreFiles::create("analyze", pages)?)?;
    let (mut encoder, mut encoded) = (Encoder::new()?, Encoded::default());
    let (mut cluster_encoder, mut cluster) = (ClusterEncoder::new()?, Cluster::default());
    let (hasher, mut hashes, mut cooled_to) = (RandomState::new(), Vec::new(), 0);
    let put = |contents: &Page| {
        encoder.encode_with_first(format.codecs(), contents, &mut encoded);
        observe(contents, &encoded);
        if !encoded.is_incompressible() {
            store.put(PageIndex(hashes.len().try_into()?), &encoded)?;
        }
        hashes.push(hasher.hash_one(contents));
        let end = u32::try_from(hashes.len())?;
        if end.is_multiple_of(STRETCH) || end == pages {
            let mut pages = (cooled_to..end).map(PageIndex);
            while format == Format::Auto && pages.len() > 0 {
                store.gather(&mut cluster, &mut pages, false)?;
                cluster_encoder.encode(&mut cluster);
                store.commit(&mut cluster, u64::MAX);
            }
            cooled_to = end;
            store.compact(usize::MAX)?;
        }
        Ok(encoded.arena_bytes())
    };
    let relative_error = sample.weigh(put, progress)?;

    let (mut incompressible, mut contents) = (0, [0; PAGE_SIZE]);
    for (page, hash) in (0..).map(PageIndex).zip(hashes) {
        if store.location(page) == Location::Absent {
            incompressible += PAGE_BYTES;
        } else {
            store.read(page, &mut contents)?;
            let intact = hasher.hash_one(contents) == hash;
            ensure!(intact, "page {} does not read back", page.0);
        }
    }
    Ok(Tally {
        payload: store.usage().payload_bytes + incompressible,
        allocated: store.usage().arena_bytes + incompressible,
        incompressible,
        relative_error,
    })
}

#[cfg(test)]
mod tests;
