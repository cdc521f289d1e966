//! The guest that holds the applications.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_integration_tests::{Host, Link, MIB, PAGE_LEN, Piped, Vm, linux_cmdline};
use serde::{Deserialize, Serialize};

use crate::stock;

/// What the guest sees, unless it is the smaller VM.
pub const MEMORY: u64 = 1024 * MIB;

const PACKAGES: [&str; 7] = [
    "nginx-light",
    "gcc",
    "libc6-dev",
    "make",
    "xz-utils",
    "binutils-source",
    "gdb-source",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Application {
    Redis,
    Postgres,
    Build,
    Files,
}

impl Application {
    pub const ALL: [Self; 4] = [Self::Redis, Self::Postgres, Self::Build, Self::Files];

    /// What its guest holds with no limit, kernel and page cache included.
    pub fn footprint(self) -> u64 {
        MIB * match self {
            Self::Redis => 620,
            Self::Postgres => 700,
            Self::Build => 690,
            Self::Files => 630,
        }
    }

    /// The best `vm.page-cluster`. Only the file server reads neighbouring pages together.
    pub fn swap_read_ahead(self) -> u8 {
        if self == Self::Files { 5 } else { 0 }
    }

    /// How long it takes in the lab until its popular items are back in RAM.
    pub fn warm_up_seconds(self) -> u32 {
        match self {
            Self::Redis => 50,
            Self::Files => 30,
            Self::Postgres | Self::Build => 20,
        }
    }

    fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Fills the guest's memory.
    pub fn start(self, vm: &mut Vm<impl Link>) -> Result<()> {
        let command = format!("set +f; . /dev/vdb; start {}", self.word());
        vm.shell(&command).map(drop)
    }

    /// Has it work without a break, through a warm-up and `seconds` more.
    pub fn begin(
        self,
        vm: &mut Vm<impl Link>,
        warm_up: u32,
        seconds: u32,
        seed: u64,
    ) -> Result<()> {
        vm.send(&format!("work {} {warm_up} {seconds} {seed}", self.word()))
    }
}

/// Waits for the work to end, and gives the guest's major faults in a second of it.
pub fn finish(vm: &mut Vm<impl Link>, seconds: u32) -> Result<f64> {
    let text = vm.await_success()?;
    let faults = text
        .lines()
        .last()
        .and_then(|line| line.parse::<f64>().ok());
    Ok(faults.context(text)? / f64::from(seconds))
}

/// What the guest says of a part of its last work.
pub struct Summary {
    pub per_second: f64,
    pub p99_millis: f64,
}

impl Summary {
    /// The part begins `start` seconds after the warm-up.
    pub fn of(vm: &mut Vm<impl Link>, start: u32, seconds: u32) -> Result<Self> {
        let text = vm.shell(&format!("summary {start} {seconds}"))?;
        let (operations, p99) = text.split_once(' ').with_context(|| text.clone())?;
        Ok(Self {
            per_second: operations.parse::<f64>()? / f64::from(seconds),
            p99_millis: p99.parse::<f64>()? / 1e3,
        })
    }
}

/// The files that boot it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    pub kernel: PathBuf,
    pub initrd: PathBuf,
    pub root: PathBuf,
    /// The second disk, which holds a shell's functions.
    pub functions: PathBuf,
}

impl Image {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let image = bellows_images::database_image_with(&PACKAGES, include_str!("guest/disk.sh"))?;
        let (root, functions) = (folder.join("root.img"), folder.join("functions.img"));
        image.copy_disk_to(&root)?;
        let mut text = include_bytes!("guest/applications.sh").to_vec();
        text.resize(text.len().next_multiple_of(PAGE_LEN), b'\n');
        fs::write(&functions, text)?;
        Ok(Self {
            kernel: image.kernel,
            initrd: image.initrd,
            root,
            functions,
        })
    }

    /// Boots it on QEMU alone, with a third disk if one is given.
    pub fn boot(&self, host: &Host, memory: u64, third: Option<&Path>) -> Result<Vm<Piped>> {
        let disks: Vec<_> = [&*self.root, &self.functions]
            .into_iter()
            .chain(third)
            .collect();
        let mut qemu = stock::qemu(memory, &self.kernel, &self.initrd, &Self::cmdline(), &disks)?;
        Piped::boot(host, &mut qemu, None)
    }

    /// The same with swap in the guest, on a disk that is ready for `swapon`.
    pub fn boot_with_swap(
        &self,
        host: &Host,
        application: Application,
        memory: u64,
        swap: &Path,
    ) -> Result<Vm<Piped>> {
        let (mut vm, order) = (
            self.boot(host, memory, Some(swap))?,
            application.swap_read_ahead(),
        );
        vm.shell(&format!(
            "swapon /dev/vdc && echo {order} >/proc/sys/vm/page-cluster"
        ))?;
        Ok(vm)
    }

    pub fn cmdline() -> String {
        format!("{} mitigations=off bellows.root=/dev/vda", linux_cmdline())
    }
}
