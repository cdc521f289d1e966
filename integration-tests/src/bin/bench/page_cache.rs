//! A guest with a quarter of its memory as DRAM reads a file that does not compress.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use bellows_integration_tests::{
    Host, Link, MIB, PAGE, Piped, Vm, Vmm, linux_cmdline, scratch, workload_page,
};
use bellows_workload::{Data, Place};

use crate::rig::Bench;
use crate::stats::Sample;
use crate::stock;

const MEMORY: u64 = 2048 * MIB;
const FILE: u64 = 700 * MIB;
const ROUNDS: usize = 3;
const AGENT: [&str; 2] = ["on", "off"];

pub fn run(bench: &Bench) -> Result<()> {
    let (host, folder) = (Host::new(Vmm::Qemu)?, scratch()?);
    let (disk, image) = (
        folder.path().join("file.img"),
        bellows_images::default_image()?,
    );
    write_noise(&disk)?;
    let mut alone = Sample::default();
    let mut figures = <[[Sample; 2]; 2]>::default();
    for _ in 0..ROUNDS {
        let mut qemu = stock::qemu(
            MEMORY,
            &image.kernel,
            &image.initrd,
            &linux_cmdline(),
            &[&disk],
        )?;
        alone.push(read(&mut Piped::boot(&bench.host, &mut qemu, None)?)?);
        for (agent, [seconds, spilled]) in AGENT.iter().zip(&mut figures) {
            let builder = host.vm(MEMORY, MEMORY / 4).flag(
                "--disk",
                format!("{},cache=none,aio=native", disk.display()),
            );
            let mut vm = builder
                .kernel_parameter(&format!("bellows.agent={agent}"))
                .boot()?;
            seconds.push(read(&mut vm)?);
            spilled.push(vm.power_off()?.status.peak_spilled_bytes as f64 / MIB as f64);
        }
    }
    println!("QEMU alone: {alone:.1} s");
    for (agent, [seconds, spilled]) in AGENT.iter().zip(&figures) {
        let ratio = seconds.over(&alone);
        println!(
            "Agent {agent}: {seconds:.1} s, {ratio} times that; at most {spilled:.0} MiB spilled"
        );
    }
    Ok(())
}

fn write_noise(path: &Path) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    for page in 0..FILE / PAGE {
        file.write_all(&workload_page(Place::File, Data::Random, page))?;
    }
    Ok(file.into_inner()?.sync_all()?)
}

/// The seconds that the guest takes to read and check the file.
fn read(vm: &mut Vm<impl Link>) -> Result<f64> {
    // Linux drops a disk's cache when the last program closes it, and keeps a file's.
    vm.shell("exec 3</dev/vda")?;
    let (started, size) = (Instant::now(), FILE / MIB);
    vm.send(&format!(
        "bellows-workload --seed 1 verify-file:path=/dev/vda,size={size}M,data=random"
    ))?;
    vm.await_intact()?;
    Ok(started.elapsed().as_secs_f64())
}
