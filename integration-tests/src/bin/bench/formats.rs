//! Every format on real memory, and what the predictor saves and loses.

use std::time::Duration;

use anyhow::Result;
use bellows_compressor::Codec::{Lz4, Zstd};
use bellows_compressor::{Encoded, Encoder};
use bellows_integration_tests::PAGE;
use bellows_policy::{BATCH_PAGES, PageId, Predictor};
use nix::time::{ClockId, clock_gettime};

use crate::compresso;
use crate::corpus::{GUESTS, Page, analyze, nonzero_pages};
use crate::rig::Bench;
use crate::stats::Sample;

/// Noise replaces every other stretch of this many pages, as an encrypted file's cache would.
const STRETCH: usize = 4096;
const ROUNDS: usize = 3;

pub fn run(bench: &Bench) -> Result<()> {
    for guest in GUESTS {
        let analysis = analyze(&bench.corpus.image(guest)?)?;
        println!("{}: ratio without the zero pages, and with them", guest.0);
        let groups = ["formats", "references"].map(|key| analysis[key].as_object());
        for (name, cost) in groups.into_iter().flatten().flatten() {
            let figure = |value: &serde_json::Value| value.as_f64().unwrap_or(f64::NAN);
            let whole = figure(&analysis["image_bytes"]) / figure(&cost["dram_bytes"]);
            println!("  {name:<10} {:.2}x {whole:.2}x", figure(&cost["ratio"]));
        }
    }
    compresso::run(bench)
}

pub fn predictor(bench: &Bench) -> Result<()> {
    let mut pages = nonzero_pages(&bench.corpus.mixture()?)?;
    pages.truncate(16 * STRETCH);
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, every) in [("real memory", 0), ("half noise", 2), ("all noise", 1)] {
        if every > 0 {
            let stretches = pages.chunks_mut(STRETCH).step_by(every);
            stretches.for_each(|stretch| rng.fill(stretch.as_flattened_mut()));
        }
        let (mut cpu, mut bytes) = (Sample::default(), 0.0);
        for _ in 0..ROUNDS {
            let (with, without) = (encode(&pages, true)?, encode(&pages, false)?);
            cpu.push(with.0.div_duration_f64(without.0));
            bytes = with.1 as f64 / without.1 as f64;
        }
        println!("{name}: {cpu} of the codecs' CPU time, {bytes:.4} of the DRAM");
    }
    Ok(())
}

/// The CPU time and the bytes of evicting `pages` in order, before any recheck.
fn encode(pages: &[Page], predicting: bool) -> Result<(Duration, u64)> {
    let cpu = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
    let (mut encoder, mut predictor) = (Encoder::new()?, Predictor::default());
    let mut encoded = vec![Encoded::default(); BATCH_PAGES];
    let (before, mut bytes) = (cpu()?, pages.len() as u64 * PAGE);
    let ids: Vec<_> = (0..).map(PageId).take(pages.len()).collect();
    for batch in ids.chunks(BATCH_PAGES) {
        let mut tried = batch.to_vec();
        tried.retain(|&id| !predicting || predictor.should_try(id));
        for (id, out) in tried.iter().zip(&mut encoded) {
            encoder.encode_with_first(&[Lz4, Zstd], &pages[id.0 as usize], out);
            bytes -= PAGE - out.arena_bytes() as u64;
        }
        predictor.learn(&tried, |slot| !encoded[slot].is_incompressible());
    }
    Ok((cpu()? - before, bytes))
}
