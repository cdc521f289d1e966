//! `bellows block`, and `bellows set`, which also finds a block by its VM.

use anyhow::{Context, Result, bail, ensure};
use bellows_api::{
    BlockPatch, IMPLICIT_BLOCK, Label, LabelChanges, Labels, Name, NewBlock, Size, VmPatch,
};
use clap::ArgGroup;
use clap::builder::BoolishValueParser;

use super::client::{Client, Reply, Route};
use super::output::Column::{Left, Right};
use super::output::{self, Output, size};
use super::view::{Block, Vm};
use super::vms::{All, One, Several};
use crate::cost;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Buy DRAM that VMs can then share
    #[command(mut_arg("dram", |dram| dram.required(true)))]
    #[command(mut_arg("remove_label", |flag| flag.hide(true)))]
    Create(Objectives),
    /// List the blocks
    Ls(All),
    /// Show a block's status
    Show(One),
    /// Change a block's objectives or labels, for all of its VMs
    #[command(group = any_objective())]
    Set(Objectives),
    /// Delete blocks that have no VMs
    Rm(Several),
}

#[derive(clap::Args)]
pub(super) struct Objectives {
    /// Its name
    name: Name,
    /// DRAM to buy, such as 1G
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    dram: Option<Size>,
    /// DRAM to keep free by compressing, as far as that goes
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    keep_unused: Option<Size>,
    /// Recently used memory that stays uncompressed, by ballooning if need be
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    min_uncompressed: Option<Size>,
    /// Pages compressed in one visit of the ring
    #[arg(long, value_name = "N")]
    pages_per_visit: Option<u32>,
    /// Let the host take back cold DRAM while no more than this share of it is promoted in a
    /// minute; 0 turns that off
    #[arg(long, value_name = "PERCENT", value_parser = cost::amount)]
    promotion_target: Option<f64>,
    /// A label, which `usage` and the metrics repeat; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Label>,
    /// A label to remove; may be repeated
    #[arg(long, value_name = "KEY")]
    remove_label: Vec<String>,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(super) struct Set {
    #[command(flatten)]
    objectives: Objectives,
    /// Whether to start the VM whenever the daemon starts, unless it was stopped on purpose
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "on", hide_possible_values = true)]
    autostart: Option<bool>,
}

/// Refuses a `set` that sets nothing.
pub(super) fn any_objective() -> ArgGroup {
    ArgGroup::new("objective")
        .args([
            "dram",
            "keep_unused",
            "min_uncompressed",
            "pages_per_visit",
            "promotion_target",
            "label",
            "remove_label",
        ])
        .required(true)
        .multiple(true)
}

impl Objectives {
    fn create(&self) -> Result<()> {
        let request = NewBlock {
            name: self.name.as_str().to_owned(),
            dram: self.dram.context("a block needs --dram")?,
            keep_unused: self.keep_unused,
            min_uncompressed: self.min_uncompressed,
            pages_per_visit: self.pages_per_visit,
            promotion_target_percent: self.promotion_target,
            labels: Labels::default().with(&self.label_changes())?,
        };
        self.print(&self.client.post(Route::Blocks, &request)?)
    }

    fn label_changes(&self) -> LabelChanges {
        let removed = (self.remove_label.iter()).map(|key| (key.trim().to_owned(), None));
        let set = (self.label.iter().cloned()).map(|label| (label.key, Some(label.value)));
        removed.chain(set).collect()
    }

    fn patch(&self, labels: LabelChanges) -> BlockPatch {
        BlockPatch {
            dram: self.dram,
            keep_unused: self.keep_unused,
            min_uncompressed: self.min_uncompressed,
            pages_per_visit: self.pages_per_visit,
            promotion_target_percent: self.promotion_target,
            labels,
        }
    }

    fn apply_to(&self, block: &Name) -> Result<()> {
        let patch = self.patch(self.label_changes());
        self.print(&self.client.patch(Route::Block(block), &patch)?)
    }

    fn print(&self, reply: &Reply) -> Result<()> {
        self.output
            .print(reply, |block: Block| Ok(vec![block.to_string()]))
    }
}

pub(super) fn run(command: &Command) -> Result<()> {
    match command {
        Command::Create(args) => args.create(),
        Command::Ls(args) => list(args),
        Command::Show(args) => {
            let reply = args.client.get(Route::Block(&args.name))?;
            args.output.print(&reply, output::fields)
        }
        Command::Set(args) => args.apply_to(&args.name),
        Command::Rm(args) => args.delete(|name| Route::Block(name)),
    }
}

/// A VM's labels and autostart are its own, and its objectives are its block's.
pub(super) fn set(
    &Set {
        objectives: ref args,
        autostart,
    }: &Set,
) -> Result<()> {
    let (client, name, labels) = (&args.client, &args.name, args.label_changes());
    let vm = match autostart {
        Some(_) => Some(client.get(Route::Vm(name))?),
        None if labels.is_empty() => None,
        None => client.find(Route::Vm(name))?,
    };
    let Some(vm) = vm else {
        return args.apply_to(&block_meant_by(client, name)?);
    };
    // The labels are checked first and sent last, so that a refusal leaves all as it was.
    Labels::try_from(vm.parse::<Vm>()?.labels)?.with(&labels)?;
    let objectives = args.patch(LabelChanges::new());
    if objectives != BlockPatch::default() {
        let reply = client.patch(Route::Block(&block_meant_by(client, name)?), &objectives)?;
        if !args.output.json {
            args.print(&reply)?;
        }
    }
    let sets_labels = !labels.is_empty();
    let reply = client.patch(Route::Vm(name), &VmPatch { labels, autostart })?;
    args.output.print(&reply, |vm: Vm| {
        let labels = sets_labels.then(|| match vm.labels.is_empty() {
            true => "no labels".to_owned(),
            false => format!("labels {}", output::labels(&vm.labels)),
        });
        let autostart = autostart.map(|on| format!("autostart {}", if on { "on" } else { "off" }));
        let news = labels.into_iter().chain(autostart);
        Ok(news.map(|text| format!("{}: {text}", vm.name)).collect())
    })
}

/// A VM's name stands for its block only if that is no other VM's.
fn block_meant_by(client: &Client, name: &Name) -> Result<Name> {
    let text = name.as_str();
    let namesake = client.find(Route::Block(name))?;
    let Some(vm) = client.find(Route::Vm(name))? else {
        ensure!(namesake.is_some(), "there is no VM or block named {text:?}");
        return Ok(name.clone());
    };
    let block = vm.parse::<Vm>()?.block;
    let block = block.context("this socket is read-only")?;
    ensure!(
        namesake.is_none() || block == text,
        "{text:?} is both a block and a VM in block {block:?}; \
         use `bellows block set` with the block that you mean"
    );
    ensure!(
        block != IMPLICIT_BLOCK,
        "VM {text:?} bought no DRAM and shares the implicit block; \
         `bellows block set {IMPLICIT_BLOCK}` changes that for every such VM"
    );
    let own: Name = block.parse()?;
    let sharers = client.get(Route::Block(&own))?.parse::<Block>()?.vms;
    if let Some(other) = sharers.iter().find(|vm| *vm != text) {
        bail!(
            "VM {text:?} shares block {block:?} with other VMs, such as {other:?}; \
             `bellows block set {block}` changes it for all of them"
        );
    }
    Ok(own)
}

fn list(All { client, output }: &All) -> Result<()> {
    let columns = [
        Left("NAME"),
        Right("DRAM"),
        Right("USED"),
        Right("KEEP-UNUSED"),
        Right("MIN-UNCOMPRESSED"),
        Left("RUNG"),
        Right("VMS"),
    ];
    let row = |block: Block| {
        [
            block.name,
            size(block.dram_bytes),
            size(block.used_bytes),
            size(block.keep_unused_bytes),
            size(block.min_uncompressed_bytes),
            block.rung,
            block.vms.len().to_string(),
        ]
    };
    output.print(&client.get(Route::Blocks)?, |blocks: Vec<Block>| {
        Ok(output::table(columns, blocks.into_iter().map(row)))
    })
}
