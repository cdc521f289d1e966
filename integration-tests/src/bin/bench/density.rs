//! How much DRAM memory takes in the store.

use std::fs::File;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bellows_compressor::{
    Baler, Cluster, ClusterEncoder, Encoded, Encoder, Location, PageIndex, Store, StoreFiles,
};
use bellows_integration_tests::{MIB, PAGE, PAGE_LEN, Status, for_each_page, mib};
use bellows_pager::Format;
use serde_json::json;

use crate::corpus::{GUESTS, Page, nonzero_pages};
use crate::plot::Bars;
use crate::rig::{Bench, plan};

/// What a codec makes of each page alone, with nothing for headers, tables or holes.
fn payload(pages: &[Page], size: impl Fn(&Page) -> Result<usize>) -> Result<u64> {
    pages
        .iter()
        .map(|page| Ok(PAGE.min(size(page)? as u64)))
        .sum()
}

/// What an image takes in each form of the cold tier, from the youngest, with all of its metadata.
fn forms(image: &Path) -> Result<[u64; 3]> {
    let all = u32::try_from(image.metadata()?.len() / PAGE)?;
    let mut store = Store::open(StoreFiles::create("density", all)?)?;
    let (mut encoder, mut encoded, mut rest) = (Encoder::new()?, Encoded::default(), 0);
    for_each_page(&File::open(image)?, |offset, page: &mut Page| {
        encoder.encode_with_first(Format::Auto.codecs(), page, &mut encoded);
        match encoded.is_incompressible() {
            true => rest += PAGE,
            false => store.put(PageIndex((offset / PAGE).try_into()?), &encoded)?,
        }
        Ok(())
    })?;
    let bytes = |store: &mut Store| {
        store.compact(usize::MAX)?;
        anyhow::Ok(store.usage().arena_bytes + rest + bellows_pager::metadata_bytes(all))
    };
    let (mut encoder, mut cluster) = (ClusterEncoder::new()?, Cluster::default());
    let mut cluster_all = |store: &mut Store, small| {
        let mut pages = (0..all).map(PageIndex);
        cluster.set_small(small);
        while pages.len() > 0 {
            store.gather(&mut cluster, &mut pages, false)?;
            encoder.encode(&mut cluster);
            store.commit(&mut cluster, u64::MAX);
        }
        bytes(store)
    };
    let (small, full) = (
        cluster_all(&mut store, true)?,
        cluster_all(&mut store, false)?,
    );
    let (mut baler, mut pages) = (Baler::new()?, (0..all).map(PageIndex));
    while pages.len() > 0 {
        store.gather_bale(&mut baler, &mut pages);
        baler.encode();
        store.commit_bale(&baler);
    }
    let baled = bytes(&mut store)?;
    let mut found = [0; PAGE_LEN];
    for_each_page(&File::open(image)?, |offset, page: &mut Page| {
        let index = PageIndex((offset / PAGE).try_into()?);
        if store.location(index) != Location::Absent {
            store.read(index, &mut found)?;
            ensure!(found == *page, "{index:?} does not read back");
        }
        Ok(())
    })?;
    Ok([small, full, baled])
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut ratios = [const { Vec::new() }; 3];
    let images = GUESTS.map(|guest| bench.corpus.image(guest));
    let images = images.into_iter().collect::<Result<Vec<_>>>()?;
    let forms: Result<Vec<_>> = thread::scope(|scope| {
        let threads: Vec<_> = (images.iter().map(|it| scope.spawn(|| forms(it)))).collect();
        (threads
            .into_iter()
            .map(|it| it.join().expect("it does not panic")))
        .collect()
    });
    println!(
        "guest        not zero         lz4      zstd-3       bales  over zstd-3: small clusters, full ones, bales"
    );
    for ((guest, image), forms) in GUESTS.iter().zip(images).zip(forms?) {
        let pages = nonzero_pages(&image)?;
        let lz4 = payload(&pages, |page| {
            Ok(lz4::block::compress(page, None, false)?.len())
        })?;
        let zstd = payload(&pages, |page| {
            zstd_safe::compress(&mut [0; 2 * PAGE_LEN][..], page, 3)
                .map_err(|code| anyhow!(zstd_safe::get_error_name(code)))
        })?;
        let ours = forms[2];
        let bytes = pages.len() as u64 * PAGE;
        println!(
            "{:<10} {:>10} {:>11} {:>11} {:>11}  {:.3?}",
            guest.0,
            mib(bytes),
            mib(lz4),
            mib(zstd),
            mib(ours),
            forms.map(|bytes| zstd as f64 / bytes as f64)
        );
        for (ratios, size) in ratios.iter_mut().zip([lz4, zstd, ours]) {
            ratios.push(bytes as f64 / size as f64);
        }
    }
    let names = [
        "lz4, payload alone",
        "zstd-3, payload alone",
        "Bellows, all overhead counted",
    ];
    Bars {
        title: "Cold memory of Linux guests",
        unit: "compression ratio",
        groups: &GUESTS.map(|(name, _)| name),
        series: names.into_iter().zip(ratios).collect(),
    }
    .save(&bench.out.join("density.svg"))
}

/// Takes pages out of the store at random and puts changed ones back, with pauses in which they
/// go cold.
pub fn churn(bench: &Bench) -> Result<()> {
    const ROUNDS: usize = 3;
    const MEMORY: u64 = 512 * MIB;
    const FOOTPRINT: u64 = 448 * MIB;
    let daemon = bench.daemon()?;
    let plan = plan(
        FOOTPRINT,
        &["run:access=uniform,writes=50,passes=1"],
        ROUNDS,
    );
    let request = json!({"name": "churn", "memory": MEMORY, "dram": "192M"});
    let mut vm = bench.guest(&daemon, request, &plan)?;
    vm.advance()?;
    let share = |status: &Status| {
        100.0 * status.fragmentation_bytes as f64 / status.compressed_bytes as f64
    };
    for round in 1..=ROUNDS {
        thread::sleep(Duration::from_secs(5));
        vm.advance()?;
        let (at_once, settled) = (vm.status()?, vm.settle()?);
        println!(
            "after churn {round}: fragmentation {:.1}% of the store at once, {:.1}% settled; {} of {} in the cold tier",
            share(&at_once),
            share(&settled),
            mib(settled.cold_original_bytes),
            mib(settled.compressed_original_bytes)
        );
    }
    let metadata = vm.block_reading()?.metadata;
    println!(
        "metadata: {:.2}% of guest memory",
        100.0 * metadata as f64 / MEMORY as f64
    );
    vm.finish_workload()
}
