//! `bellows migrate` and `drain`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bellows_api::{Drained, Migrated, Migration, Name, Size};

use super::client::{Client, Route};
use super::output::{Closed, Output, size};
use super::snapshot::{text, timing};
use super::transfer::{Subject, follow};
use super::vms::{One, absolute};

/// Twice the longest token that a daemon takes.
const MAX_TOKEN_FILE_BYTES: u64 = 8192;

/// How to get in at the other host, and where VMs go there.
#[derive(clap::Args)]
struct Destination {
    /// The file that holds the other daemon's token [default: this daemon's own token]
    #[arg(long, value_name = "FILE", requires = "to")]
    token_file: Option<PathBuf>,
    /// The certificates to trust, in PEM [default: the host's, and this daemon's own]
    #[arg(long, value_name = "FILE", requires = "to")]
    ca_file: Option<PathBuf>,
    /// The block to join there [default: as here]
    #[arg(long, value_name = "NAME", requires = "to")]
    block: Option<Name>,
}

#[derive(clap::Args)]
pub(super) struct Migrate {
    #[command(flatten)]
    vm: One,
    /// The other daemon, as HOST, HOST:PORT or a URL
    #[arg(long, value_name = "HOST")]
    to: String,
    /// DRAM to buy there, such as 1G [default: as here]
    #[arg(
        long,
        value_name = "SIZE",
        allow_hyphen_values = true,
        conflicts_with = "block"
    )]
    dram: Option<Size>,
    #[command(flatten)]
    destination: Destination,
}

#[derive(clap::Args)]
pub(super) struct Drain {
    /// The daemons to try for each VM, in this order [default: suspend them all]
    #[arg(long, value_name = "HOST", num_args = 1..)]
    to: Vec<String>,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

impl Destination {
    fn token(&self) -> Result<Option<String>> {
        let read = |path: &Path| {
            let mut token = String::new();
            (File::open(path)
                .and_then(|it| it.take(MAX_TOKEN_FILE_BYTES).read_to_string(&mut token)))
            .with_context(|| format!("cannot read the token in {path:?}"))?;
            Ok(token)
        };
        self.token_file.as_deref().map(read).transpose()
    }

    /// The daemon reads the file, since a bundle may be larger than a request.
    fn ca(&self) -> Result<Option<String>> {
        self.ca_file.as_deref().map(absolute).transpose()
    }
}

pub(super) fn migrate(args: &Migrate) -> Result<()> {
    let (vm, destination) = (&args.vm, &args.destination);
    let request = Migration {
        to: args.to.clone(),
        token: destination.token()?,
        ca: destination.ca()?,
        dram: args.dram,
        block: text(destination.block.as_ref()),
    };
    let post = || vm.client.post(Route::Migrate(&vm.name), &request);
    let reply = follow(&vm.client, Subject::Vm(&vm.name), post)?;
    vm.output.print(&reply, |moved: Migrated| {
        let (name, sent) = (vm.name.as_str(), size(moved.sent_bytes));
        let timing = timing(moved.seconds, moved.pause_seconds);
        Ok(vec![format!(
            "{name}: moved to {}; sent {sent} {timing}",
            args.to
        )])
    })
}

pub(super) fn drain(args: &Drain) -> Result<()> {
    let (client, destination) = (&args.client, &args.destination);
    let request = bellows_api::Drain {
        to: args.to.clone(),
        token: destination.token()?,
        ca: destination.ca()?,
        block: text(destination.block.as_ref()),
    };
    let subject = Subject::Kinds(&["migration", "suspension"]);
    let reply = follow(client, subject, || client.post(Route::Drain, &request))?;
    let line = |it: &Drained| {
        let to = (it.to.as_ref()).map_or(String::new(), |host| format!(" to {host}"));
        let reason = (it.reason.as_ref()).map_or(String::new(), |why| format!(": {why}"));
        format!("{}: {}{to}{reason}", it.vm, it.outcome)
    };
    let printed = args.output.print(&reply, |all: Vec<Drained>| {
        Ok(match all.is_empty() {
            true => vec!["no VM is running".to_owned()],
            false => all.iter().map(line).collect(),
        })
    });
    // A reader that has gone away does not change the verdict.
    printed.or_else(|error| {
        if error.is::<Closed>() {
            Ok(())
        } else {
            Err(error)
        }
    })?;
    let mut remaining: Vec<Drained> = reply.parse()?;
    remaining.retain(|it| it.outcome == Drained::REMAINS);
    let names: Vec<_> = remaining.iter().map(|it| &*it.vm).collect();
    ensure!(names.is_empty(), "the host still has {}", names.join(", "));
    Ok(())
}
