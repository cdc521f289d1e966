//! `bellows analyze`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bellows_api::{MIB, Size};

use super::output::Column::{Left, Right};
use super::output::{self, bar, size};
use crate::analyze::{Analysis, Source, analyze};

const MIN_SAMPLE: Size = Size(8 * MIB);

#[derive(clap::Args)]
pub(super) struct Args {
    /// A raw image of memory, or an ELF core such as QEMU's dump-guest-memory writes
    #[arg(required_unless_present = "pid")]
    file: Option<PathBuf>,
    /// Look at a running VMM or other process instead
    #[arg(long, conflicts_with_all = ["file", "raw"])]
    pid: Option<u32>,
    /// Take the file as a raw image, whatever it looks like
    #[arg(long)]
    raw: bool,
    /// Look at no more than this, which also bounds the DRAM that it takes
    #[arg(long, value_name = "SIZE", default_value = "1G")]
    sample: Size,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    ensure!(
        args.sample.0 >= MIN_SAMPLE.0,
        "--sample is at least {MIN_SAMPLE}, not {}",
        args.sample
    );
    let (what, source) = match (&args.file, args.pid.unwrap_or_default()) {
        (Some(path), _) => (format!("{path:?}"), Source::file(path, args.raw)),
        (None, pid) => (format!("process {pid}"), Source::process(pid)),
    };
    let (watched, mut shown) = (io::stderr().is_terminal(), String::new());
    let mut show = |text: String| {
        if watched && text != shown {
            eprint!("\r\x1b[K{text}");
            shown = text;
        }
    };
    let progress = |share| show(format!("[{}] {:.0}%", bar(share), share * 100.0));
    let analysis = source.and_then(|source| analyze(&source, args.sample.0, progress));
    show(String::new());
    let analysis = analysis.with_context(|| format!("cannot analyze {what}"))?;
    let text = match args.json {
        true => serde_json::to_string_pretty(&analysis)?,
        false => describe(&analysis).join("\n"),
    };
    output::write((text + "\n").as_bytes())
}

fn describe(analysis: &Analysis) -> Vec<String> {
    let mut lines = vec![format!(
        "{} of memory, {} of it in pages that are not zero",
        size(analysis.image_bytes),
        size(analysis.nonzero_bytes)
    )];
    if analysis.sampled_bytes < analysis.image_bytes {
        lines.push(format!(
            "Estimated from a sample of {}; errors are at 95% confidence",
            size(analysis.sampled_bytes)
        ));
    }
    let columns = [
        Left("FORMAT"),
        Right("DRAM"),
        Right("ERROR"),
        Right("RATIO"),
        Right("PAYLOAD"),
        Right("METADATA"),
        Right("FRAGMENTATION"),
    ];
    let formats = analysis.formats.iter().map(|row| (row, ""));
    let references = analysis.references.iter().map(|row| (row, " (reference)"));
    let rows = formats.chain(references).map(|((name, cost), mark)| {
        let error = 100.0 * cost.error_bytes as f64 / cost.dram_bytes as f64;
        [
            format!("{name}{mark}"),
            size(cost.dram_bytes),
            format!("±{error:.1}%"),
            format!("{:.2}x", cost.ratio),
            size(cost.payload_bytes),
            size(cost.metadata_bytes),
            size(cost.fragmentation_bytes),
        ]
    });
    lines.push(String::new());
    lines.extend(output::table(columns, rows));

    let pages: u64 = analysis.histogram.iter().map(|bin| bin.pages).sum();
    let rows = analysis.histogram.iter().map(|bin| {
        let share = bin.pages as f64 / pages.max(1) as f64;
        [
            format!("{} B", bin.up_to_bytes),
            format!("{:.1}%", 100.0 * share),
            bar(share),
        ]
    });
    lines.push(String::new());
    let columns = [Right("ZSTD, UP TO"), Right("PAGES"), Left("")];
    lines.extend(output::table(columns, rows));
    lines
}
