//! The flags that describe a VM, which `run` and `create` share.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use bellows_pager::Format;

use crate::disk::Disk;
use crate::driver::VmmChoice;
use crate::size::Size;
use crate::spec::{DEFAULT_CMDLINE, Tap};

#[derive(clap::Args)]
pub(super) struct Machine {
    /// Memory that the guest sees, such as 4G
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub memory: Size,
    /// Number of vCPUs
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus: u32,
    /// The VMM that runs the guest
    #[arg(long, value_enum, default_value_t = VmmChoice::Auto)]
    pub vmm: VmmChoice,
    /// Kernel to boot [default: the default image's, with its initrd]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// Initial RAM disk
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line
    #[arg(long, value_name = "TEXT", default_value = DEFAULT_CMDLINE, allow_hyphen_values = true)]
    pub cmdline: String,
    /// A raw disk image or block device, with any of readonly=on, cache=none|directsync and
    /// aio=native|io_uring; may be repeated
    #[arg(long, value_name = "PATH[,OPTION]...")]
    disk: Vec<OsString>,
    /// A network card on this tap device
    #[arg(long, value_name = "tap=NAME")]
    pub net: Option<Tap>,
    /// DRAM to keep for uncompressed pages, by ballooning if need be
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub min_uncompressed: Option<Size>,
    /// How pages are compressed
    #[arg(long, value_enum, default_value_t = FormatChoice::Auto)]
    pub format: FormatChoice,
    /// The most that the spill file may hold, beyond which the VM pauses [default: its memory]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub spill_quota: Option<Size>,
}

impl Machine {
    pub(super) fn disks(&self) -> Result<Vec<Disk>> {
        self.disk.iter().map(|text| Disk::parse(text)).collect()
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum FormatChoice {
    /// Fast at first, and the densest for what stays cold
    Auto,
    /// The fastest
    Lz4,
    /// Denser, page by page
    Zstd,
    /// As IBM's MXT would store them
    Mxt,
    /// As Compresso would store them
    Compresso,
}

impl From<FormatChoice> for Format {
    fn from(choice: FormatChoice) -> Self {
        match choice {
            FormatChoice::Auto => Self::Auto,
            FormatChoice::Lz4 => Self::Lz4,
            FormatChoice::Zstd => Self::Zstd,
            FormatChoice::Mxt => Self::Mxt,
            FormatChoice::Compresso => Self::Compresso,
        }
    }
}
