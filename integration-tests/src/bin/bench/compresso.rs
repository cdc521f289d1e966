//! Where `compresso` loses its ratio: step by step, from the codec's output to a VM's DRAM.

use std::fs::File;

use anyhow::{Result, ensure};
use bellows_compressor::{Charge, Codec, Encoded, Encoder, Scheme};
use bellows_integration_tests::{PAGE_LEN, for_each_page};

use crate::corpus::{GUESTS, Page};
use crate::paper_data::KINDS;
use crate::rig::Bench;

const LINE_BYTES: usize = 64;
const CHUNK_BYTES: usize = 512;
const BINS: [usize; 4] = [0, 8, 32, 64];
/// The bins of earlier work, which the paper finds 0.25% better.
const EVEN_BINS: [usize; 4] = [0, 22, 44, 64];

/// Each step adds to the one before it.
const STEPS: [&str; 6] = ["codec", "bins", "chunks", "metadata", "1.15x", "in a VM"];

#[derive(Default)]
struct Tally {
    /// The pages that are not all zeros, and what they take after each step.
    pages: usize,
    steps: [usize; STEPS.len()],
    /// Their chunks, had the lines been in [`EVEN_BINS`].
    evenly_binned: usize,
    /// Their lines in each of [`BINS`].
    lines: [usize; BINS.len()],
    zero_pages: usize,
}

impl Tally {
    fn add(&mut self, page: &Page, encoder: &mut Encoder) -> Result<()> {
        if *page == [0; PAGE_LEN] {
            self.zero_pages += 1;
            return Ok(());
        }
        let sizes = line_sizes(page);
        let bin = |bins: [usize; 4], size| bins.partition_point(|&bin| bin < size);
        let binned = |bins: [usize; 4]| sizes.iter().map(|&it| bins[bin(bins, it)]).sum::<usize>();
        let chunks = binned(BINS).next_multiple_of(CHUNK_BYTES);
        ensure!(chunks == Scheme::Compresso.charge(page).allocated_bytes);
        let mut stored = Encoded::default();
        encoder.encode(Codec::Compresso, page, &mut stored);
        let ruled = if stored.is_incompressible() {
            PAGE_LEN
        } else {
            chunks
        };
        let steps = [
            sizes.iter().sum(),
            binned(BINS),
            chunks,
            chunks + Charge::METADATA_BYTES,
            ruled + Charge::METADATA_BYTES,
            stored.arena_bytes(),
        ];
        self.pages += 1;
        (self.steps.iter_mut().zip(steps)).for_each(|(sum, bytes)| *sum += bytes);
        self.evenly_binned += binned(EVEN_BINS).next_multiple_of(CHUNK_BYTES);
        sizes.iter().for_each(|&it| self.lines[bin(BINS, it)] += 1);
        Ok(())
    }

    fn print(mut self, name: &str) -> Result<()> {
        let tables = bellows_pager::metadata_bytes(self.pages.try_into()?);
        self.steps[STEPS.len() - 1] += usize::try_from(tables)?;
        let ratio = |pages, bytes| format!("{:9.2}", (pages * PAGE_LEN) as f64 / bytes as f64);
        let steps = self.steps.map(|bytes| ratio(self.pages, bytes)).concat();
        let (all_pages, [_, _, chunks, ..]) = (self.pages + self.zero_pages, self.steps);
        let as_paper = ratio(all_pages, chunks);
        let even = ratio(all_pages, self.evenly_binned);
        let all_lines = self.lines.iter().sum::<usize>() as f64;
        let lines = (self.lines).map(|lines| format!("{:4.0}", 100.0 * lines as f64 / all_lines));
        let zeros = 100.0 * self.zero_pages as f64 / all_pages as f64;
        println!(
            "{name:<12}{steps} |{as_paper}{even}{zeros:8.0}% |{}",
            lines.concat()
        );
        Ok(())
    }
}

/// The codec's output for each line, which is that of a page with nothing else in it.
fn line_sizes(page: &Page) -> [usize; PAGE_LEN / LINE_BYTES] {
    let mut alone = [0; PAGE_LEN];
    std::array::from_fn(|line| {
        alone[..LINE_BYTES].copy_from_slice(&page[line * LINE_BYTES..][..LINE_BYTES]);
        Scheme::Compresso.charge(&alone).payload_bytes
    })
}

pub fn run(bench: &Bench) -> Result<()> {
    println!(
        "compresso: ratio after each step | with resident zero pages | % of lines in each bin"
    );
    let steps = STEPS.map(|step| format!("{step:>9}")).concat();
    let bins = BINS.map(|bin| format!("{bin:4}")).concat();
    println!("{:12}{steps} |   chunks 22/44/64    zeros |{bins}", "");
    let mut encoder = Encoder::new()?;
    for (name, make) in KINDS {
        let mut tally = Tally::default();
        for page in make(&mut fastrand::Rng::with_seed(1)) {
            tally.add(&page, &mut encoder)?;
        }
        tally.print(name)?;
    }
    for guest in GUESTS {
        // An image has holes where its guest had no page, and the paper leaves such pages out too.
        let (image, mut tally) = (File::open(bench.corpus.image(guest)?)?, Tally::default());
        for_each_page(&image, |_, page| tally.add(page, &mut encoder))?;
        tally.print(guest.0)?;
    }
    Ok(())
}
