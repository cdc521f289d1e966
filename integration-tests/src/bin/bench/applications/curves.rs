//! Each application's speed against its DRAM in each format, and what `advise` makes of it.
//!
//! No rival needs the host's swap here, so the guests are emulated once instead of in the lab.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Host, MIB, Piped, Vm, number, output, scratch};

use super::guest::{self, Application, Image, MEMORY, Summary};
use super::managed::Managed;
use crate::plot::Curves;
use crate::rig::Bench;

/// DRAM, in percent of the footprint. Speeds are relative to the first, at which the guest fits.
const SIZES: [u64; 5] = [125, 67, 50, 33, 25];
/// The last is a guest of that size with swap of its own, and no Bellows.
const FORMATS: [&str; 4] = ["auto", "mxt", "compresso", "no compression"];
const WARM_UP_SECONDS: u32 = 4;
const SECONDS: u32 = 6;
const SETTLING: Duration = Duration::from_secs(4);
const ADVICE_SECONDS: u32 = 15;
const SLOWDOWN_PERCENT: u32 = 10;

pub fn run(bench: &Bench) -> Result<()> {
    let pairs = Application::ALL
        .iter()
        .flat_map(|&it| FORMATS.map(|format| (it, format)));
    let pairs: Vec<_> = pairs
        .filter(|(it, format)| bench.wants(&format!("{it:?} {format}")))
        .collect();
    println!("Speed, in percent, with {SIZES:?} percent of the footprint:");
    let curves = pairs.iter().map(|&(application, format)| {
        let rates = match format == FORMATS[3] {
            true => SIZES
                .iter()
                .map(|&size| smaller(&bench.host, application, size))
                .collect(),
            false => compressed(&bench.host, application, format),
        };
        let rates: Vec<f64> = rates.with_context(|| format!("{application:?} under {format}"))?;
        let speeds: Vec<_> = rates.iter().map(|rate| 100.0 * rate / rates[0]).collect();
        println!(
            "{application:?}, {format}: {speeds:.0?} of {:.1} a second",
            rates[0]
        );
        anyhow::Ok((application, format, speeds))
    });
    let curves = curves.collect::<Result<Vec<_>>>()?;
    let panels = curves.chunk_by(|a, b| a.0 == b.0).map(|curves| {
        let lines = curves
            .iter()
            .map(|(_, format, speeds)| (*format, speeds.clone()));
        (format!("{:?}", curves[0].0), lines.collect())
    });
    Curves {
        x_unit: "DRAM, % of the footprint",
        y_unit: "Speed, %",
        xs: &SIZES.map(|size| size as f64),
        panels: panels.collect(),
    }
    .save(&bench.out.join("curves.svg"))
}

fn bytes(application: Application, percent: u64) -> u64 {
    application.footprint() / MIB * percent / 100 * MIB
}

fn rate(vm: &mut Vm<Piped>, application: Application, seed: u64) -> Result<f64> {
    application.begin(vm, WARM_UP_SECONDS, SECONDS, seed)?;
    guest::finish(vm, SECONDS)?;
    Ok(Summary::of(vm, 0, SECONDS)?.per_second)
}

fn smaller(host: &Host, application: Application, size: u64) -> Result<f64> {
    let folder = scratch()?;
    let (image, swap) = (
        Image::in_folder(folder.path())?,
        folder.path().join("swap.img"),
    );
    File::create(&swap)?.set_len(MEMORY)?;
    output(Command::new("/sbin/mkswap").arg(&swap))?;
    let mut vm = image.boot_with_swap(host, application, bytes(application, size), &swap)?;
    application.start(&mut vm)?;
    rate(&mut vm, application, size)
}

/// One guest, whose DRAM is lowered step by step.
fn compressed(host: &Host, application: Application, format: &str) -> Result<Vec<f64>> {
    let folder = scratch()?;
    let image = Image::in_folder(folder.path())?;
    let (managed, mut vm) = Managed::boot(host, &image, bytes(application, SIZES[0]), format)?;
    application.start(&mut vm)?;
    let mut rates = Vec::new();
    for size in SIZES {
        managed.shrink(&mut vm, bytes(application, size), SETTLING)?;
        rates.push(rate(&mut vm, application, size)?);
        if format == FORMATS[0] && [SIZES[0], SIZES[2]].contains(&size) {
            let percent = 100 * advise(&managed, &mut vm, application)? / application.footprint();
            println!(
                "{application:?}, asked at {size}%: {percent}% is advised for a slowdown of {SLOWDOWN_PERCENT}%"
            );
        }
    }
    Ok(rates)
}

fn advise(managed: &Managed, vm: &mut Vm<Piped>, application: Application) -> Result<u64> {
    let mut advise = managed.command("advise");
    advise.args(["vm", "--json", "--slowdown", &SLOWDOWN_PERCENT.to_string()]);
    advise.args(["--seconds", &ADVICE_SECONDS.to_string()]);
    let asking = advise
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    application.begin(vm, 1, ADVICE_SECONDS, 0)?;
    guest::finish(vm, ADVICE_SECONDS)?;
    let answer = asking.wait_with_output()?;
    ensure!(answer.status.success(), "{answer:?}");
    number(&serde_json::from_slice(&answer.stdout)?, "advised_bytes")
}
