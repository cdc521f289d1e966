//! `bellows analyze`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;

use super::progress::print;
use crate::analyze::analyze;
use crate::size::Size;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A raw image of a guest's memory
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let watched = io::stderr().is_terminal();
    let show = |text: String| watched.then(|| eprint!("\r\x1b[K{text}"));
    let analysis = analyze(&args.file, |format, share| {
        _ = show(format!("{format}: {:.0}%", share * 100.0))
    });
    show(String::new());
    let analysis = analysis?;
    if args.json {
        print(&format!("{}\n", serde_json::to_string_pretty(&analysis)?));
        return Ok(());
    }
    print(&format!(
        "{} of memory, {} of it in pages that are not zero\n\n",
        Size(analysis.image_bytes),
        Size(analysis.nonzero_bytes)
    ));
    print(&format!(
        "FORMAT {:>11} {:>7} {:>11} {:>11} {:>14}\n",
        "DRAM", "RATIO", "PAYLOAD", "METADATA", "FRAGMENTATION"
    ));
    for (name, cost) in &analysis.formats {
        let [dram, payload, metadata, rest] = [
            cost.dram_bytes,
            cost.payload_bytes,
            cost.metadata_bytes,
            cost.fragmentation_bytes,
        ]
        .map(Size);
        print(&format!(
            "{name:<6} {dram:>11} {:>6.2}x {payload:>11} {metadata:>11} {rest:>14}\n",
            cost.ratio
        ));
    }
    Ok(())
}
