//! The ways to hold a guest in less memory than it uses, each at its best settings.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bellows_integration_tests::{Cgroup, Host, MIB, Piped, Vm};
use serde::{Deserialize, Serialize};

use super::guest::{Application, Image, MEMORY};
use super::managed::Managed;
use crate::swap::{self, ZramCharge};

/// Every system's total is its share of the footprint plus this, for QEMU and the kernel's tables.
const VMM_BYTES: u64 = 32 * MIB;
/// What Bellows' own processes take, which comes off its DRAM.
const PROCESS_BYTES: u64 = 8 * MIB;
const SETTLING: Duration = Duration::from_secs(90);
/// Everything that a trial starts is below this cgroup.
const CGROUP: &str = "/sys/fs/cgroup/trial";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum System {
    NoLimit,
    /// A guest of that size, with swap of its own.
    Smaller,
    Zswap,
    Zram,
    Bellows,
}

/// What holds a running guest to its share.
pub enum Limit {
    Fixed,
    Zswap,
    Zram(ZramCharge),
    Bellows(Managed),
}

pub fn cgroup() -> Cgroup {
    Cgroup::new(CGROUP.as_ref())
}

impl System {
    /// Boots the guest in `share` bytes, in the lab. `spare` is a disk that is ready for `swapon`.
    pub fn boot(
        self,
        host: &Host,
        image: &Image,
        application: Application,
        share: u64,
        spare: &Path,
    ) -> Result<(Limit, Vm<Piped>)> {
        enter_cgroup()?;
        swap::read_ahead(application.swap_read_ahead())?;
        let huge_pages = match self {
            // Reclaim would only have to split them.
            Self::Zswap | Self::Zram => "never",
            _ => "madvise",
        };
        swap::set("/sys/kernel/mm/transparent_hugepage/enabled", huge_pages)?;
        let limit = match self {
            Self::Bellows => {
                let (managed, vm) = Managed::boot(host, image, share - PROCESS_BYTES, "auto")?;
                return Ok((Limit::Bellows(managed), vm));
            }
            Self::Smaller => {
                let vm = image.boot_with_swap(host, application, share, spare)?;
                return Ok((Limit::Fixed, vm));
            }
            Self::NoLimit => Limit::Fixed,
            Self::Zswap => {
                swap::zswap(spare)?;
                Limit::Zswap
            }
            Self::Zram => {
                // Pages that do not compress would fill the pool, so they overflow to the disk.
                let noise = application == Application::Files;
                swap::zram(if noise { share / 8 } else { MEMORY })?;
                swap::on_disk(spare)?;
                Limit::Zram(ZramCharge::start(cgroup(), share + VMM_BYTES))
            }
        };
        let mut vm = image.boot(host, MEMORY, None)?;
        limit.lower(&mut vm, share)?;
        Ok((limit, vm))
    }
}

impl Limit {
    /// Returns once the guest is inside `share`.
    pub fn lower(&self, vm: &mut Vm<Piped>, share: u64) -> Result<()> {
        match self {
            Self::Fixed => Ok(()),
            Self::Zswap => {
                // A pool that may fill the cgroup gets the VMM killed before anything is written back.
                cgroup().write("memory.zswap.max", share - share / 8)?;
                cgroup().write("memory.max", share + VMM_BYTES)
            }
            Self::Zram(charge) => charge.lower(share + VMM_BYTES),
            Self::Bellows(managed) => managed.shrink(vm, share - PROCESS_BYTES, SETTLING),
        }
    }
}

/// What this process has taken so far stays off the bill.
fn enter_cgroup() -> Result<()> {
    fs::create_dir_all(format!("{CGROUP}/vm"))?;
    for parent in ["/sys/fs/cgroup", CGROUP] {
        swap::set(&format!("{parent}/cgroup.subtree_control"), "+memory")?;
    }
    swap::set(&format!("{CGROUP}/vm/cgroup.procs"), 0)
}
