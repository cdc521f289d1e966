//! What a raw memory image would cost in each format, found by storing it for real.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellows_compressor::{
    Cluster, ClusterEncoder, Encoded, Encoder, Location, PAGE_SIZE, Page, PageIndex, Store,
    StoreFiles,
};
use bellows_pager::Format;
use bellows_policy::PAGE_BYTES;
use serde::Serialize;

use crate::size::Size;
use crate::spec::{self, MAX_MEMORY};

const FORMATS: [(&str, Format); 3] = [
    ("lz4", Format::Lz4),
    ("zstd", Format::Zstd),
    ("auto", Format::Auto),
];
/// Pages between compactions and reports of progress.
const STRETCH: u32 = 4096;

#[derive(Debug, Serialize)]
pub struct Analysis {
    pub image_bytes: u64,
    pub nonzero_bytes: u64,
    pub formats: BTreeMap<&'static str, Cost>,
}

/// An image in one format, once all of it is cold.
#[derive(Debug, Serialize)]
pub struct Cost {
    /// The store, the pages that stay as they are, and the metadata of every page.
    pub dram_bytes: u64,
    /// What the codec made of the pages, with those that stay as they are at full size.
    pub payload_bytes: u64,
    pub incompressible_bytes: u64,
    pub metadata_bytes: u64,
    /// The rest: headers, padding, holes and the cold tier's tables.
    pub fragmentation_bytes: u64,
    /// The image's pages that are not all zeros, over `dram_bytes`.
    pub ratio: f64,
}

/// A file read as pages. A last part of a page is filled up with zeros.
struct Image {
    file: File,
    bytes: u64,
}

impl Image {
    fn open(path: &Path) -> Result<Self> {
        spec::check_file(path, File::options().read(true))?;
        let mut file = File::open(path)?;
        let bytes = file.seek(SeekFrom::End(0))?;
        ensure!(
            bytes >= PAGE_BYTES,
            "it has {bytes} bytes, which is less than one page"
        );
        ensure!(
            bytes <= MAX_MEMORY,
            "it has {}, and a guest has at most {}",
            Size(bytes),
            Size(MAX_MEMORY)
        );
        Ok(Self { file, bytes })
    }

    fn pages(&self) -> u32 {
        self.bytes.div_ceil(PAGE_BYTES) as u32
    }

    fn for_each(&self, mut visit: impl FnMut(PageIndex, &Page) -> Result<()>) -> Result<()> {
        let mut reader = BufReader::with_capacity(1 << 20, &self.file);
        reader.rewind()?;
        (0..self.pages()).try_for_each(|page| {
            let mut contents = [0; PAGE_SIZE];
            let len = (self.bytes - u64::from(page) * PAGE_BYTES).min(PAGE_BYTES);
            reader.read_exact(&mut contents[..len as usize])?;
            visit(PageIndex(page), &contents)
        })
    }
}

/// Stores the image in every format and reads it back. `progress` gets a format's name and the
/// share of the image that it has taken.
pub fn analyze(path: &Path, mut progress: impl FnMut(&str, f64)) -> Result<Analysis> {
    let image = Image::open(path).with_context(|| format!("cannot analyze {path:?}"))?;
    let mut nonzero_bytes = 0;
    image.for_each(|_, contents| {
        nonzero_bytes += if *contents == [0; PAGE_SIZE] {
            0
        } else {
            PAGE_BYTES
        };
        Ok(())
    })?;
    let mut formats = BTreeMap::new();
    for (name, format) in FORMATS {
        let store = fill(&image, format, |share| progress(name, share));
        let cost = store.and_then(|store| measure(&image, store, nonzero_bytes));
        formats.insert(
            name,
            cost.with_context(|| format!("cannot analyze {path:?} as {name}"))?,
        );
    }
    Ok(Analysis {
        image_bytes: image.bytes,
        nonzero_bytes,
        formats,
    })
}

/// Takes each page the way that the pager would.
fn fill(image: &Image, format: Format, mut progress: impl FnMut(f64)) -> Result<Store> {
    let mut store = Store::open(StoreFiles::create("analyze", image.pages())?)?;
    let (mut encoder, mut encoded) = (Encoder::new()?, Encoded::default());
    let (mut cluster_encoder, mut cluster) = (ClusterEncoder::new()?, Cluster::default());
    let mut cooled_to = 0;
    image.for_each(|page, contents| {
        encoder.encode_with_first(format.codecs(), contents, &mut encoded);
        if !encoded.is_incompressible() {
            store.put(page, &encoded)?;
        }
        let end = page.0 + 1;
        if end.is_multiple_of(STRETCH) || end == image.pages() {
            let mut pages = (cooled_to..end).map(PageIndex);
            while format == Format::Auto && pages.len() > 0 {
                store.gather(&mut cluster, &mut pages, false)?;
                cluster_encoder.encode(&mut cluster);
                store.commit(&mut cluster, u64::MAX);
            }
            cooled_to = end;
            store.compact(usize::MAX)?;
            progress(f64::from(end) / f64::from(image.pages()));
        }
        Ok(())
    })?;
    Ok(store)
}

fn measure(image: &Image, mut store: Store, nonzero_bytes: u64) -> Result<Cost> {
    let (mut incompressible_bytes, mut stored) = (0, [0; PAGE_SIZE]);
    image.for_each(|page, contents| {
        if store.location(page) == Location::Absent {
            incompressible_bytes += PAGE_BYTES;
            return Ok(());
        }
        store.read(page, &mut stored)?;
        ensure!(
            stored == *contents,
            "page {} does not read back; is the file being written to?",
            page.0
        );
        Ok(())
    })?;
    let (usage, metadata_bytes) = (store.usage(), bellows_pager::metadata_bytes(image.pages()));
    let dram_bytes = usage.arena_bytes + incompressible_bytes + metadata_bytes;
    Ok(Cost {
        dram_bytes,
        payload_bytes: usage.payload_bytes + incompressible_bytes,
        incompressible_bytes,
        metadata_bytes,
        fragmentation_bytes: usage.arena_bytes - usage.payload_bytes,
        ratio: nonzero_bytes as f64 / dram_bytes as f64,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn analyze_bytes(bytes: &[u8]) -> Result<Analysis> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        analyze(file.path(), |_, _| {})
    }

    fn noise(len: usize) -> Vec<u8> {
        let states = std::iter::successors(Some(1_u64), |state| {
            Some(
                state
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1),
            )
        });
        states.map(|state| (state >> 56) as u8).take(len).collect()
    }

    #[test]
    fn zeros_cost_their_metadata_and_noise_its_size() {
        let analysis =
            analyze_bytes(&[vec![0; 100 * PAGE_SIZE], noise(10 * PAGE_SIZE)].concat()).unwrap();
        assert_eq!(analysis.nonzero_bytes, 10 * PAGE_BYTES);
        for cost in analysis.formats.values() {
            assert_eq!(
                cost.dram_bytes,
                10 * PAGE_BYTES + bellows_pager::metadata_bytes(110)
            );
        }
    }

    #[test]
    fn auto_finds_what_pages_have_in_common() {
        let page = [noise(2048), vec![0; 2048]].concat();
        let formats = analyze_bytes(&[page.repeat(1000), vec![7; 5]].concat())
            .unwrap()
            .formats;
        assert!(
            formats["zstd"].dram_bytes > 2_048_000 && formats["auto"].dram_bytes < 100_000,
            "{formats:?}"
        );
    }

    #[test]
    fn a_file_without_a_page_is_refused() {
        for (bytes, cause) in [(&[][..], "it is empty"), (&[1, 2], "it has 2 bytes")] {
            assert!(format!("{:#}", analyze_bytes(bytes).unwrap_err()).contains(cause));
        }
    }
}
