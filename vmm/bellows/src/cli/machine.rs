//! The flags that describe a VM, which `run` and `create` share.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use bellows_api::{DEFAULT_CMDLINE, Disk, Format, Net, Size, VmmChoice};

/// On a disk on most hosts, unlike `/tmp`.
pub(super) const DEFAULT_SPILL_DIR: &str = "/var/tmp";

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
    /// Kernel to boot, where no disk boots through firmware [default: the default image's, with its initrd]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// Initial RAM disk
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line
    #[arg(long, value_name = "TEXT", default_value = DEFAULT_CMDLINE, allow_hyphen_values = true)]
    pub cmdline: String,
    /// Boot the first disk through this: bios, uefi, any, none or a file [default: what the disk needs]
    #[arg(long, value_name = "KIND|FILE")]
    pub firmware: Option<PathBuf>,
    /// For cloud-init: user data, a folder with a user-data file, or a seed image
    #[arg(long, value_name = "PATH")]
    pub cloud_init: Option<PathBuf>,
    /// A disk image or block device, with any of format=raw|qcow2, readonly=on,
    /// cache=writeback|none|directsync and aio=native|io_uring; may be repeated
    #[arg(long, value_name = "PATH[,OPTION]...")]
    disk: Vec<OsString>,
    /// A network card on tap=NAME or on QEMU's user networking, with any of mac=ADDRESS and, for
    /// user, forward=HOST_PORT:GUEST_PORT; may be repeated
    #[arg(long, value_name = "tap=NAME|user[,OPTION]...")]
    pub net: Vec<Net>,
    /// DRAM to keep for uncompressed pages, by ballooning if need be
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub min_uncompressed: Option<Size>,
    /// How pages are compressed
    #[arg(long, value_enum, default_value_t = Format::Auto)]
    pub format: Format,
    /// The most that the spill file may hold, beyond which the VM pauses [default: its memory]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub spill_quota: Option<Size>,
}

impl Machine {
    pub(super) fn disks(&self) -> Result<Vec<Disk>> {
        self.disk.iter().map(|text| Disk::parse(text)).collect()
    }
}
