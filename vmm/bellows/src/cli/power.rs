//! `bellows start`, `stop` and `reboot`.

use std::thread;

use anyhow::{Result, ensure};
use bellows_api::{Name, Shutdown};
use serde::Deserialize;

use super::client::{Client, Route};
use super::output::Output;
use super::transfer::{Subject, follow};
use super::vms::{One, print_state};

#[derive(clap::Args)]
struct Patience {
    /// How long a guest gets to shut down, before its plug is pulled
    #[arg(long, value_name = "SECONDS", default_value_t = Shutdown::default().timeout_seconds)]
    timeout: u32,
}

#[derive(clap::Args)]
pub(super) struct Start {
    #[command(flatten)]
    vm: One,
    /// Resume a suspended VM although one of its disks has changed
    #[arg(long)]
    force: bool,
    /// Discard a suspended VM's memory, and boot it
    #[arg(long, conflicts_with = "force")]
    fresh: bool,
}

#[derive(clap::Args)]
pub(super) struct Stop {
    /// Their names
    #[arg(value_name = "NAME", required_unless_present = "all")]
    names: Vec<Name>,
    /// Stop every VM that runs and is not wrapped
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// Let autostart start them with the next daemon, as after a shutdown of the host
    #[arg(long)]
    temporary: bool,
    #[command(flatten)]
    patience: Patience,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(super) struct Reboot {
    #[command(flatten)]
    vm: One,
    #[command(flatten)]
    patience: Patience,
}

pub(super) fn start(Start { vm, force, fresh }: &Start) -> Result<()> {
    let (force, fresh) = (*force, *fresh);
    let route = Route::Start(&vm.name, bellows_api::Start { force, fresh });
    let reply = follow(&vm.client, Subject::Vm(&vm.name), || {
        vm.client.trigger(route)
    })?;
    print_state(&vm.output, &reply)
}

pub(super) fn reboot(Reboot { vm, patience }: &Reboot) -> Result<()> {
    let how = Shutdown {
        timeout_seconds: patience.timeout,
        ..Shutdown::default()
    };
    print_state(
        &vm.output,
        &vm.client.trigger(Route::Reboot(&vm.name, how))?,
    )
}

/// Asks all the guests at once, so that the timeout bounds the whole.
pub(super) fn stop(args: &Stop) -> Result<()> {
    let how = Shutdown {
        timeout_seconds: args.patience.timeout,
        temporary: args.temporary,
    };
    let names = match args.all {
        true => running(&args.client)?,
        false => args.names.clone(),
    };
    let replies: Vec<_> = thread::scope(|scope| {
        let ask = |name| scope.spawn(move || args.client.trigger(Route::Stop(name, how)));
        let requests: Vec<_> = names.iter().map(ask).collect();
        requests
            .into_iter()
            .map(|it| it.join().expect("a request does not panic"))
            .collect()
    });
    let mut failures = Vec::new();
    for reply in replies {
        match reply {
            Ok(reply) => print_state(&args.output, &reply)?,
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    failures.dedup();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

fn running(client: &Client) -> Result<Vec<Name>> {
    #[derive(Deserialize)]
    struct Vm {
        name: String,
        state: String,
        wrapped: bool,
    }
    let vms = client.get(Route::Vms)?.parse::<Vec<Vm>>()?.into_iter();
    let running = vms.filter(|vm| !vm.wrapped && !matches!(&*vm.state, "stopped" | "failed"));
    running.map(|vm| vm.name.parse()).collect()
}
