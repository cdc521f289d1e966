//! All that a VM's keeper has, and its copy for the next daemon. `docs/internals/state.md` has the
//! format.
//!
//! The VMM can reach that copy. So no path is in it, and no process that it names is taken on trust.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use bellows_pager::{AddressSpace, BackEnd, GuestMemory, VmOptions};
use bellows_process::gate::Listener;
use serde::{Deserialize, Serialize};

use super::back_ends;
use super::bank::{Bank, Contents};
use super::shelf::Shelf;
use crate::block::shared::Member;

/// Of two labels for the same thing, the later counts.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Label {
    /// With the listener.
    Vmm,
    /// With the userfaultfd and the RAM file.
    EmptyBank { number: u32, wanted: bool },
    /// With the userfaultfd and the memory's descriptors.
    PagedBank { number: u32 },
    /// With the listener.
    BackEndGate { pid: u32 },
    /// With the userfaultfd.
    BackEnd { bank: u32, pid: u32 },
}

/// A VM's banks and gates.
pub struct Ledger {
    pub(super) vm: String,
    pub(super) options: VmOptions,
    pub(super) spill_dir: PathBuf,
    pub(super) gate: Arc<Listener>,
    /// By number. The first is 0, and is in the descriptor store itself.
    pub(super) banks: BTreeMap<u32, Bank>,
    /// By the id of the process that each was installed in.
    pub(super) back_end_gates: BTreeMap<u32, Arc<Listener>>,
    pub(super) shelf: Shelf,
}

impl Ledger {
    /// For a VMM that has only its `first` bank so far.
    pub fn new(first: &Member, gate: OwnedFd, spill_dir: &Path) -> Result<Self> {
        let mut ledger = Self::on(Shelf::new()?, first, gate, spill_dir)?;
        ledger.save()?;
        Ok(ledger)
    }

    fn on(shelf: Shelf, first: &Member, gate: OwnedFd, spill_dir: &Path) -> Result<Self> {
        Ok(Self {
            vm: first.name.clone(),
            options: first.options,
            spill_dir: spill_dir.to_owned(),
            gate: Arc::new(gate.into()),
            banks: [(0, Bank::first(first)?)].into(),
            back_end_gates: BTreeMap::new(),
            shelf,
        })
    }

    /// Where its copy is.
    pub fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    /// Reads the copy that an earlier daemon left on the shelf with these `ends`.
    pub fn open(first: &Member, ends: [OwnedFd; 2], spill_dir: &Path) -> Result<Self> {
        let (shelf, mut items) = Shelf::open(ends).context("cannot read the list of its banks")?;
        let gate = (items.iter_mut()).find_map(|(label, fds)| match label {
            Label::Vmm => fds.pop(),
            _ => None,
        });
        let gate = gate.context("the list of its banks has no gate")?;
        let mut ledger = Self::on(shelf, first, gate, spill_dir)?;
        // A bank comes before its back ends, of which a later copy may have only the start.
        items.sort_by_key(|(label, _)| matches!(label, Label::BackEnd { .. }));
        for (label, fds) in items {
            ledger.take(&label, fds)?;
        }
        Ok(ledger)
    }

    fn take(&mut self, label: &Label, mut fds: Vec<OwnedFd>) -> Result<()> {
        let space = |uffd| AddressSpace::adopt(self.pid(), uffd);
        match *label {
            Label::Vmm => {}
            Label::BackEndGate { pid } | Label::BackEnd { pid, .. }
                if !back_ends::serves(pid, self.pid()) => {}
            Label::EmptyBank { number, wanted } => {
                let [uffd, ram] = exactly(fds)?;
                let contents = if wanted {
                    Contents::Wanted
                } else {
                    Contents::Empty
                };
                let bank = Bank::new(ram.into(), space(uffd)?, contents)?;
                self.banks.insert(number, bank);
            }
            Label::PagedBank { number } => {
                let memory = GuestMemory::adopt(exactly(fds.split_off(fds.len().min(1)))?)?;
                let [uffd] = exactly(fds)?;
                let bank = Bank::paged(Arc::new(memory), space(uffd)?)?;
                self.banks.insert(number, bank);
            }
            Label::BackEndGate { pid } => {
                let [gate] = exactly(fds)?;
                self.back_end_gates.insert(pid, Arc::new(gate.into()));
            }
            Label::BackEnd { bank, pid } => {
                let [uffd] = exactly(fds)?;
                if let Some(bank) = self.banks.get_mut(&bank)
                    && bank.back_ends.iter().all(|known| known.pid() != pid)
                {
                    bank.back_ends.push(Arc::new(BackEnd::adopt(pid, uffd)?));
                }
            }
        }
        Ok(())
    }

    /// The VMM's process id.
    pub(super) fn pid(&self) -> u32 {
        self.banks[&0].space.pid()
    }

    /// What the block needs of each bank that is paged.
    pub fn members(&self) -> Result<Vec<Member>> {
        let members = (self.banks.iter()).map(|(&n, bank)| bank.member(&self.vm, n, self.options));
        members.filter_map(Result::transpose).collect()
    }

    /// Brings the copy up to date. Nothing may touch what it lacks.
    pub(super) fn save(&mut self) -> Result<()> {
        let mut items = vec![(Label::Vmm, vec![self.gate.as_fd()])];
        for (&pid, gate) in &self.back_end_gates {
            items.push((Label::BackEndGate { pid }, vec![gate.as_fd()]));
        }
        for (&number, bank) in &self.banks {
            let uffd = bank.space.userfaultfd();
            match &bank.contents {
                _ if number == 0 => {}
                Contents::Paged(memory) => {
                    let fds = [&[uffd][..], &memory.descriptors()].concat();
                    items.push((Label::PagedBank { number }, fds));
                }
                contents => {
                    let wanted = matches!(contents, Contents::Wanted);
                    let fds = vec![uffd, bank.ram.as_fd()];
                    items.push((Label::EmptyBank { number, wanted }, fds));
                }
            }
            items.extend(bank.back_ends.iter().map(|it| {
                let (bank, pid) = (number, it.pid());
                (Label::BackEnd { bank, pid }, vec![it.userfaultfd()])
            }));
        }
        (self.shelf.replace(&items)).context("cannot leave the VM's files with its VMM")
    }
}

fn exactly<const N: usize>(fds: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
    (fds.try_into()).map_err(|_| anyhow!("the list of its banks lacks files"))
}
