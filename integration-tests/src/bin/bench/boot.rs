//! Linux's boot in hardly more DRAM than its working set.

use std::time::Instant;

use anyhow::Result;
use bellows_integration_tests::{Host, MIB, Vmm};

use crate::stats::Sample;

const MEMORY: u64 = 256 * MIB;
const TIGHT: u64 = 36 * MIB;
const ROUNDS: usize = 3;

pub fn run() -> Result<()> {
    let host = Host::new(Vmm::for_linux())?;
    let [mut free, mut tight, mut returned, mut each] = <[Sample; 4]>::default();
    for _ in 0..ROUNDS {
        for (dram, seconds) in [(2 * MEMORY, &mut free), (TIGHT, &mut tight)] {
            let started = Instant::now();
            let mut vm = host.vm(MEMORY, dram).boot()?;
            seconds.push(started.elapsed().as_secs_f64());
            let status = vm.status()?;
            vm.power_off()?;
            if dram == TIGHT {
                returned.push(status.promoted_pages as f64 / 256.0);
                each.push(status.promoted_pages as f64 / status.compressed_page_accesses as f64);
            }
        }
    }
    println!(
        "No limit: {free:.1} s; in {} MiB: {tight:.1} s, {} times that",
        TIGHT / MIB,
        tight.over(&free)
    );
    println!("{returned:.0} MiB came back from the store, {each:.1} pages for each fault");
    Ok(())
}
