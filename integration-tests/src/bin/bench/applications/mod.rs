//! Real applications at a half and a third of their footprints, under Bellows and its rivals.
//!
//! The rivals need the host's swap, so all run in the lab and their times are emulated.

pub mod curves;
mod guest;
mod managed;
mod system;
mod table;
mod trial;

use anyhow::{Result, ensure};
use bellows_integration_tests::{scratch, swap_device};

use self::guest::{Application, Image};
use self::system::System;
use self::trial::Trial;
use crate::lab_job;
use crate::rig::Bench;

pub fn run(bench: &Bench) -> Result<()> {
    if let Some(spare) = swap_device() {
        return lab_job::serve(|(trials, image): (Vec<Trial>, Image)| {
            trial::measure(&trials, &bench.host, &image, &spare)
        });
    }
    let folder = scratch()?;
    let image = Image::in_folder(folder.path())?;
    let mut series: Vec<_> = Application::ALL.into_iter().flat_map(series_of).collect();
    series
        .iter_mut()
        .for_each(|trials| trials.retain(|trial| bench.wants(trial)));
    series.retain(|trials| !trials.is_empty());
    println!("{}", table::HEAD);
    let results = lab_job::on_each_core(&series, |trials| {
        let rounds = trial::run(trials, &image)
            .inspect_err(|error| println!("{} failed: {error:#}", trials[0]));
        let results: Vec<_> = trials.iter().copied().zip(rounds.ok()?).collect();
        for (trial, rounds) in &results {
            println!("{}", table::row(*trial, rounds));
        }
        Some(results)
    });
    let failed = results.iter().any(Option::is_none);
    table::print_ratios(&results.into_iter().flatten().flatten().collect::<Vec<_>>());
    ensure!(!failed, "some trials failed");
    Ok(())
}

/// The trials that share a guest, which goes from a half to a third while it runs.
fn series_of(application: Application) -> [Vec<Trial>; 6] {
    [
        (System::Bellows, &[2, 3][..]),
        (System::Zswap, &[2, 3]),
        (System::Zram, &[2, 3]),
        (System::Smaller, &[3]),
        (System::Smaller, &[2]),
        (System::NoLimit, &[1]),
    ]
    .map(|(system, parts)| {
        parts
            .iter()
            .map(|&parts| Trial {
                application,
                system,
                parts,
            })
            .collect()
    })
}
