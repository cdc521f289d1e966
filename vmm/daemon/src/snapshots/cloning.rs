//! Makes many VMs from one snapshot, each with its own name, addresses and writable disks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_api::{Disk, NewClones, NewVm, Refusal, VmSpec, VmStatus, conflict, failed, invalid};
use bellows_runtime::Kinship;

use super::cards;
use super::files::copy_disk;
use super::source::{FORCE, Opened, unusable};
use crate::booking::Booking;
use crate::daemon::Daemon;
use crate::state::OwnDisk;
use crate::terms::Source;
use crate::transfers::Claim;

/// One clone. Both parts still name the original's disks.
struct Plan {
    request: NewVm,
    spec: VmSpec,
}

/// Where a clone's copy of a disk goes. A qcow2 image finds its backing file from there too.
fn copy_of(disk: &Path, clone: &str) -> PathBuf {
    let file = disk.file_name().unwrap_or_default().to_string_lossy();
    disk.with_file_name(format!("{clone}-{file}"))
}

fn writable(spec: &VmSpec) -> impl Iterator<Item = &Path> {
    let disks = spec.disks.iter().filter(|disk| !disk.read_only);
    disks.map(|disk| disk.path.as_path())
}

impl Daemon {
    /// Makes all of them or none. No guest runs until all are launched.
    pub fn clone_vms(&self, request: &NewClones) -> Result<Vec<VmStatus>, Refusal> {
        if !(1..=NewClones::MAX_COUNT).contains(&request.count) {
            let (most, count) = (NewClones::MAX_COUNT, request.count);
            return Err(invalid(
                "count",
                format!("count is 1 to {most}, not {count}"),
            ));
        }
        let opened = Opened::requested(&request.file)?;
        let original = VmSpec::of(&opened.request())?;
        if let Some(path) = writable(&original).find(|path| !path.is_file()) {
            let detail =
                format!("disk {path:?} is a block device, which a clone cannot have a copy of");
            return Err(conflict(None, detail));
        }
        let plans = self.plan_clones(request, &opened, &original)?;
        cards::check_apart(plans.iter().map(|plan| &plan.spec))?;

        let (mut booked, mut claims, mut launched) = (Vec::new(), Vec::new(), 0);
        let mut make = || {
            let source = Source::Block(request.block.clone());
            for plan in &plans {
                let (booking, claim) = self.expect_vm(&plan.spec, &source, "clone")?;
                booked.push(booking);
                claims.push(claim);
            }
            let check_disks = || match request.force {
                true => Ok(()),
                false => opened.manifest.check_disks(FORCE),
            };
            check_disks()?;
            (opened.verify(&claims[0])).map_err(|error| unusable(&request.file, error))?;
            for (plan, claim) in plans.iter().zip(&claims) {
                self.copy_disks(plan, claim).map_err(failed)?;
            }
            check_disks()?;
            for ((plan, booking), claim) in plans.iter().zip(booked.drain(..)).zip(&claims) {
                launched += 1;
                self.launch_clone(plan, booking, claim, (&opened, &original))?;
            }
            Ok(())
        };
        let outcome: Result<(), Refusal> = make();
        let names = plans.iter().map(|plan| plan.request.name.as_str());
        if let Err(refusal) = outcome {
            // The claims keep these names from going to other VMs meanwhile.
            for (index, name) in names.take(claims.len()).enumerate() {
                match index + 1 < launched {
                    true => drop(self.remove_vm(name)),
                    false => drop(self.release(name)),
                }
            }
            return Err(refusal);
        }
        names.map(|name| self.let_go(name)).collect()
    }

    fn plan_clones(
        &self,
        request: &NewClones,
        opened: &Opened,
        original: &VmSpec,
    ) -> Result<Vec<Plan>, Refusal> {
        let prefix = request.name.as_deref().unwrap_or(original.name.as_str());
        // A clone that has moved to another host still has its disks here.
        let is_free = |(name, _): &(String, u32)| {
            let is_known = self.books.lock().vms.contains_key(name);
            !is_known && !writable(original).any(|it| copy_of(it, name).symlink_metadata().is_ok())
        };
        let plan = |(name, number): (String, u32)| {
            let mut clone = opened.request();
            let nets = cards::of_clone(original, &request.nets, (&name, number))?;
            cards::connect(&mut clone, &nets);
            clone.name = name;
            Ok(Plan {
                spec: VmSpec::of(&clone)?,
                request: clone,
            })
        };
        let names = (1..).map(|number| (format!("{prefix}-{number}"), number));
        (names.filter(is_free).take(request.count as usize).map(plan)).collect()
    }

    /// Each copy is on record before it has a name, so that it goes with the clone whatever happens.
    fn copy_disks(&self, plan: &Plan, claim: &Claim) -> Result<()> {
        let (name, mut own) = (&plan.request.name, Vec::new());
        for disk in writable(&plan.spec) {
            claim.step("copying");
            let path = copy_of(disk, name);
            let mut copy = || {
                let file = copy_disk(disk, &path, claim)?;
                let (path, inode) = (path.clone(), file.inode()?);
                own.push(OwnDisk {
                    path: path.clone(),
                    inode,
                });
                self.state.lock().save_own_disks(name, own.clone())?;
                file.place(&path)
            };
            copy().with_context(|| format!("cannot copy disk {disk:?} to {path:?}"))?;
        }
        Ok(())
    }

    fn launch_clone(
        &self,
        plan: &Plan,
        booking: Booking,
        claim: &Claim,
        (opened, original): (&Opened, &VmSpec),
    ) -> Result<(), Refusal> {
        let own = |disk: &Disk| {
            let path = match disk.read_only {
                true => disk.path.clone(),
                false => copy_of(&disk.path, &plan.request.name),
            };
            format!("{}{}", path.display(), disk.options())
        };
        let request = NewVm {
            disks: plan.spec.disks.iter().map(own).collect(),
            ..plan.request.clone()
        };
        let cards = original.cards().zip(plan.spec.cards());
        let kinship = Kinship::Clone(cards.map(|((_, old), (_, new))| (old, new)).collect());
        self.revive(booking, &request, opened, opened.resumption(kinship, claim))
    }
}
