//! `bellows create`, `ls`, `show`, `pause`, `resume` and `rm`.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bellows_api::{Disk, Firmware, Label, Labels, Name, NewVm, Size};

use super::client::{Client, Refused, Reply, Route};
use super::machine::Machine;
use super::output::Column::{Left, Right};
use super::output::{self, Output, size};
use super::view::{Host, Vm};

#[derive(clap::Args)]
pub(super) struct Create {
    /// The VM's name
    #[arg(required_unless_present = "name_flag")]
    name: Option<Name>,
    /// The VM's name, as `run` takes it
    #[arg(long = "name", value_name = "NAME", conflicts_with = "name")]
    name_flag: Option<Name>,
    /// DRAM to buy for this VM, such as 1G [default: share what is unsold]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    dram: Option<Size>,
    /// Share this block's DRAM instead
    #[arg(long, value_name = "NAME", conflicts_with = "dram")]
    block: Option<Name>,
    /// A label, which `usage` and the metrics repeat; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Label>,
    /// Start it whenever the daemon starts, unless it was stopped on purpose
    #[arg(long)]
    autostart: bool,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(super) struct All {
    #[command(flatten)]
    pub client: Client,
    #[command(flatten)]
    pub output: Output,
}

#[derive(clap::Args)]
pub(super) struct One {
    /// Its name
    pub name: Name,
    #[command(flatten)]
    pub client: Client,
    #[command(flatten)]
    pub output: Output,
}

#[derive(clap::Args)]
pub(super) struct Resume {
    #[command(flatten)]
    vm: One,
    /// Take back a VM whose migration was never confirmed; it must not be running on the other host
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub(super) struct Several {
    /// Their names
    #[arg(value_name = "NAME", required = true)]
    names: Vec<Name>,
    #[command(flatten)]
    client: Client,
}

impl Several {
    /// Carries on past a refusal, as rm(1) does.
    pub(super) fn delete(&self, route: impl Fn(&Name) -> Route) -> Result<()> {
        let mut failures = Vec::new();
        for name in &self.names {
            let Err(error) = self.client.delete(route(name)) else {
                continue;
            };
            failures.push(format!("{error:#}"));
            if !error.is::<Refused>() {
                break;
            }
        }
        ensure!(failures.is_empty(), "{}", failures.join("; "));
        Ok(())
    }
}

pub(super) fn create(args: &Create) -> Result<()> {
    let machine = &args.machine;
    let name = args.name.as_ref().or(args.name_flag.as_ref());
    let file = |path: &Option<PathBuf>| {
        let path = path.as_deref();
        path.map(|path| absolute(path).map(PathBuf::from))
            .transpose()
    };
    let disk = |disk: Disk| Ok(absolute(&disk.path)? + &disk.options());
    let disks = machine.disks()?.into_iter();
    let firmware = match machine.firmware.as_ref().map(Firmware::from) {
        Some(Firmware::File(_)) => file(&machine.firmware)?,
        _ => machine.firmware.clone(),
    };
    let mut nets = machine.net.iter().map(ToString::to_string);
    let request = NewVm {
        name: name.context("the VM needs a name")?.as_str().to_owned(),
        memory: machine.memory,
        dram: args.dram,
        block: args.block.as_ref().map(|name| name.as_str().to_owned()),
        min_uncompressed: machine.min_uncompressed,
        cpus: Some(machine.cpus),
        vmm: Some(machine.vmm),
        kernel: file(&machine.kernel)?,
        initrd: file(&machine.initrd)?,
        cmdline: Some(machine.cmdline.clone()),
        disks: disks.map(disk).collect::<Result<_>>()?,
        firmware,
        cloud_init: file(&machine.cloud_init)?,
        net: nets.next(),
        nets: nets.collect(),
        autostart: args.autostart,
        format: Some(machine.format),
        spill_quota: machine.spill_quota,
        labels: Labels::of(args.label.clone())?,
    };
    print_state(&args.output, &args.client.post(Route::Vms, &request)?)
}

/// The daemon has its own working directory, and JSON holds only Unicode.
pub(super) fn absolute(path: &Path) -> Result<String> {
    let path = path::absolute(path).with_context(|| format!("cannot use the path {path:?}"))?;
    let text = path.to_str().map(str::to_owned);
    text.with_context(|| format!("the API takes only UTF-8 paths, not {path:?}"))
}

pub(super) fn print_state(output: &Output, reply: &Reply) -> Result<()> {
    output.print(reply, |vm: Vm| Ok(vec![vm.headline()]))
}

pub(super) fn list(All { client, output }: &All) -> Result<()> {
    let columns = [
        Left("NAME"),
        Left("STATE"),
        Left("BLOCK"),
        Right("MEMORY"),
        Right("DRAM"),
        Right("USED"),
        Right("RATIO"),
        Right("BALLOON"),
        Right("SPILLED"),
    ];
    let row = |vm: &Vm| {
        [
            vm.name.clone(),
            vm.state.clone(),
            vm.block.as_deref().unwrap_or("-").to_owned(),
            size(vm.memory_bytes),
            size(vm.dram_bytes),
            size(vm.used_bytes),
            vm.ratio(),
            size(vm.balloon_bytes),
            size(vm.spilled_bytes),
        ]
    };
    output.print(&client.get(Route::Vms)?, |vms: Vec<Vm>| {
        let mut lines = output::table(columns, vms.iter().map(row));
        if let Some(host) = Host::fetch(client)? {
            lines.extend([String::new(), host.to_string()]);
        }
        Ok(lines)
    })
}

pub(super) fn show(args: &One) -> Result<()> {
    for route in [Route::Vm(&args.name), Route::Block(&args.name)] {
        if let Some(reply) = args.client.find(route)? {
            return args.output.print(&reply, output::fields);
        }
    }
    bail!("there is no VM or block named {:?}", args.name.as_str())
}

pub(super) fn pause(args: &One) -> Result<()> {
    let reply = args.client.trigger(Route::Pause(&args.name))?;
    print_state(&args.output, &reply)
}

pub(super) fn resume(&Resume { ref vm, force }: &Resume) -> Result<()> {
    let route = Route::Resume(&vm.name, bellows_api::Resume { force });
    print_state(&vm.output, &vm.client.trigger(route)?)
}

pub(super) fn remove(args: &Several) -> Result<()> {
    args.delete(|name| Route::Vm(name))
}
