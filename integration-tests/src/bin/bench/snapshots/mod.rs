//! Snapshots, clones and migration, against QEMU's own migration.

mod bare;
mod clones;
mod comparison;
mod files;
mod peer;
mod redis;
mod relay;
mod requests;
mod table;

use anyhow::Result;

use crate::rig::Bench;

pub fn run(bench: &Bench) -> Result<()> {
    let mut table = table::Table::default();
    let mut outcome = Ok(());
    if bench.wants(&"redis") {
        outcome = comparison::run(bench, &mut table);
    }
    if bench.wants(&"bare") {
        outcome = outcome.and_then(|()| bare::run(bench, &mut table));
    }
    print!("{table}");
    outcome
}
