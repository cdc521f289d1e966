//! `bellows upgrade`.

use std::path::PathBuf;

use anyhow::Result;
use bellows_api::{Upgrade, Upgraded};

use super::client::{Client, Route};
use super::output::Output;
use super::vms::absolute;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The bellows program for pagers to run [default: the one now at the daemon's own path]
    #[arg(long, value_name = "FILE")]
    pager: Option<PathBuf>,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let pager = args.pager.as_deref().map(absolute).transpose()?;
    let request = Upgrade {
        pager: pager.map(PathBuf::from),
    };
    let reply = args.client.post(Route::Upgrade, &request)?;
    args.output.print(&reply, |Upgraded { pager, blocks }| {
        Ok(vec![match blocks.len() {
            0 => format!("no VM is running; new pagers will run {pager:?}"),
            1 => format!("moved 1 block to {pager:?}"),
            count => format!("moved {count} blocks to {pager:?}"),
        }])
    })
}
