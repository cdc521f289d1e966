//! `bellows snapshot`, `restore`, `clone` and `suspend`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bellows_api::{Name, NewClones, NewSnapshot, Saved, Size};

use super::client::{Client, Refused, Route};
use super::output::{Output, size};
use super::transfer::{Subject, follow};
use super::view::Vm;
use super::vms::{One, absolute, print_state};

#[derive(clap::Args)]
pub(super) struct Take {
    #[command(flatten)]
    vm: One,
    /// The file to write; one that is there is replaced
    file: PathBuf,
    /// Leave the VM stopped, so that its disks stay as the snapshot knows them
    #[arg(long)]
    stop: bool,
}

/// What `restore` and `clone` share.
#[derive(clap::Args)]
struct Origin {
    /// The snapshot
    file: PathBuf,
    /// Go ahead although a disk has changed since the snapshot
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(super) struct Restore {
    /// The VM's name [default: the original's]
    #[arg(long, value_name = "NAME")]
    name: Option<Name>,
    /// DRAM to buy for it, such as 1G [default: as the original had it]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    dram: Option<Size>,
    /// Share this block's DRAM instead
    #[arg(long, value_name = "NAME", conflicts_with = "dram")]
    block: Option<Name>,
    /// What a network card is on, once for each card [default: as the original had it]
    #[arg(long, value_name = "tap=NAME|user[,OPTION]...")]
    net: Vec<String>,
    #[command(flatten)]
    origin: Origin,
}

#[derive(clap::Args)]
pub(super) struct Clones {
    /// How many to make
    #[arg(long, value_name = "N", default_value_t = 1)]
    count: u32,
    /// The block that they join
    #[arg(long, value_name = "NAME")]
    block: Name,
    /// Name them PREFIX-1, PREFIX-2 and so on [default: the original's name]
    #[arg(long, value_name = "PREFIX")]
    name: Option<Name>,
    /// What a network card is on, once for each card; an n in braces stands for the clone's number
    /// [default: a tap of the clone's name, or user with no forwards]
    #[arg(long, value_name = "TEMPLATE")]
    net: Vec<String>,
    #[command(flatten)]
    origin: Origin,
}

#[derive(clap::Args)]
pub(super) struct Suspend {
    /// Their names
    #[arg(value_name = "NAME", required = true)]
    names: Vec<Name>,
    /// Let autostart resume them with the next daemon, as after a shutdown of the host
    #[arg(long)]
    temporary: bool,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

pub(super) fn text(name: Option<&Name>) -> Option<String> {
    name.map(|name| name.as_str().to_owned())
}

/// How long a transfer took, and how long its guest stood still.
pub(super) fn timing(seconds: f64, pause_seconds: f64) -> String {
    format!(
        "in {seconds:.2} s, with a pause of {:.0} ms",
        pause_seconds * 1e3
    )
}

pub(super) fn take(Take { vm, file, stop }: &Take) -> Result<()> {
    let request = NewSnapshot {
        file: absolute(file)?.into(),
        stop: *stop,
    };
    let post = || vm.client.post(Route::Snapshot(&vm.name), &request);
    let reply = follow(&vm.client, Subject::Vm(&vm.name), post)?;
    vm.output.print(&reply, |saved: Saved| {
        Ok(vec![format!(
            "{}: wrote {} to {} {}{}",
            vm.name.as_str(),
            size(saved.file_bytes),
            file.display(),
            timing(saved.seconds, saved.pause_seconds),
            if *stop { ", and stopped" } else { "" }
        )])
    })
}

pub(super) fn restore(args: &Restore) -> Result<()> {
    let Origin { client, output, .. } = &args.origin;
    let request = bellows_api::Restore {
        file: absolute(&args.origin.file)?.into(),
        name: text(args.name.as_ref()),
        dram: args.dram,
        block: text(args.block.as_ref()),
        nets: args.net.clone(),
        force: args.origin.force,
    };
    let subject = (args.name.as_ref()).map_or(Subject::Kinds(&["restore"]), Subject::Vm);
    let reply = follow(client, subject, || client.post(Route::Restore, &request))?;
    print_state(output, &reply)
}

pub(super) fn clone(args: &Clones) -> Result<()> {
    let Origin { client, output, .. } = &args.origin;
    let request = NewClones {
        file: absolute(&args.origin.file)?.into(),
        count: args.count,
        block: args.block.as_str().to_owned(),
        name: text(args.name.as_ref()),
        nets: args.net.clone(),
        force: args.origin.force,
    };
    let post = || client.post(Route::Clones, &request);
    let reply = follow(client, Subject::Kinds(&["clone"]), post)?;
    output.print(&reply, |vms: Vec<Vm>| {
        Ok(vms.iter().map(Vm::headline).collect())
    })
}

/// Takes them one after another, and carries on past a refusal.
pub(super) fn suspend(args: &Suspend) -> Result<()> {
    let (client, temporary) = (&args.client, args.temporary);
    let mut failures = Vec::new();
    for name in &args.names {
        let route = Route::Suspend(name, bellows_api::Suspend { temporary });
        match follow(client, Subject::Vm(name), || client.trigger(route)) {
            Ok(reply) => print_state(&args.output, &reply)?,
            Err(error) => {
                failures.push(format!("{error:#}"));
                if !error.is::<Refused>() {
                    break;
                }
            }
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}
