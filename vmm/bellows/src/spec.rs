//! What a VM is made of, whichever VMM runs it, and the checks made before anything starts.

use std::fs::OpenOptions;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use crate::disk::Disk;
use crate::size::{MIB, Size};

/// `panic=-1` makes a guest reset when it panics, which is how the supervisor learns of it.
pub const DEFAULT_CMDLINE: &str = "console=ttyS0 quiet panic=-1";

const MIN_MEMORY: u64 = 64 * MIB;
/// The most memory that a guest can have.
pub const MAX_MEMORY: u64 = 1 << 40;
const MAX_CPUS: u32 = 255;
const MAX_NAME_LENGTH: usize = 63;
/// x86 Linux cuts off a longer command line.
const MAX_CMDLINE_LENGTH: usize = 2047;

/// A virtual machine.
#[derive(Clone, Debug)]
pub struct VmSpec {
    /// Its name in status and routes.
    pub name: Name,
    /// The memory that the guest sees, a whole number of MiB.
    pub memory_bytes: u64,
    /// The number of vCPUs.
    pub cpus: u32,
    /// The kernel image, until [`Self::fill_in_default_image`] supplies a missing one.
    pub kernel: Option<PathBuf>,
    /// The initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub cmdline: String,
    /// Disks, in the order in which the guest finds them.
    pub disks: Vec<Disk>,
    /// The host's end of the guest's network card.
    pub tap: Option<Tap>,
}

/// What is wrong with a VM, and the API's name for the part at fault.
#[derive(Debug, thiserror::Error)]
#[error("{cause:#}")]
pub struct SpecError {
    pub field: &'static str,
    pub cause: anyhow::Error,
}

impl VmSpec {
    /// One vCPU, the default image and no devices.
    pub fn new(name: Name, memory_bytes: u64) -> Self {
        Self {
            name,
            memory_bytes,
            cpus: 1,
            kernel: None,
            initrd: None,
            cmdline: DEFAULT_CMDLINE.to_owned(),
            disks: Vec::new(),
            tap: None,
        }
    }

    /// Checks the numbers, and that every file can be opened as the VMM will open it.
    pub fn check(&self) -> Result<(), SpecError> {
        let field = |field, check: &dyn Fn() -> Result<()>| {
            check().map_err(|cause| SpecError { field, cause })
        };
        let (bytes, cpus, length) = (self.memory_bytes, self.cpus, self.cmdline.len());
        field("memory", &|| {
            ensure!(
                bytes.is_multiple_of(MIB),
                "memory of {bytes} bytes is not a whole number of MiB"
            );
            check_memory_range(bytes)
        })?;
        field("cpus", &|| {
            ensure!(
                (1..=MAX_CPUS).contains(&cpus),
                "a VM has 1 to {MAX_CPUS} vCPUs, not {cpus}"
            );
            Ok(())
        })?;
        field("cmdline", &|| {
            ensure!(
                length <= MAX_CMDLINE_LENGTH,
                "the kernel command line has {length} bytes, and Linux reads only {MAX_CMDLINE_LENGTH}"
            );
            ensure!(
                !self.cmdline.contains('\0'),
                "the kernel command line has a NUL byte"
            );
            Ok(())
        })?;
        for (name, path) in [("kernel", &self.kernel), ("initrd", &self.initrd)] {
            let Some(path) = path else { continue };
            field(name, &|| {
                check_file(path, OpenOptions::new().read(true))
                    .with_context(|| format!("cannot use {name} {path:?}"))
            })?;
        }
        self.disks.iter().try_for_each(
            |Disk {
                 path, read_only, ..
             }| {
                field("disks", &|| {
                    check_file(path, OpenOptions::new().read(true).write(!read_only))
                        .with_context(|| format!("cannot use disk {path:?}"))
                })
            },
        )
    }

    /// The network card's address: locally administered, and different for each VM on a bridge.
    pub fn mac(&self) -> [u8; 6] {
        let tap = self.tap.as_ref().map(Tap::interface).unwrap_or_default();
        // FNV-1a, because a guest must keep its address whichever compiler built Bellows.
        let text = self.name.as_str().bytes().chain([0]).chain(tap.bytes());
        let hash = text.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        let [a, b, c, d, e, ..] = hash.to_le_bytes();
        [0x02, a, b, c, d, e]
    }

    /// [`Self::mac`] as it is usually written.
    pub fn mac_text(&self) -> String {
        self.mac().map(|byte| format!("{byte:02x}")).join(":")
    }

    /// Gives a VM with no kernel the default image, which is built on first use.
    pub fn fill_in_default_image(&mut self) -> Result<()> {
        if self.kernel.is_none() {
            let image =
                bellows_images::default_image().context("cannot build the default image")?;
            self.kernel = Some(image.kernel);
            self.initrd.get_or_insert(image.initrd);
        }
        Ok(())
    }
}

/// Checks that a guest can be given this much memory.
pub fn check_memory_range(bytes: u64) -> Result<()> {
    let (size, min, max) = (Size(bytes), Size(MIN_MEMORY), Size(MAX_MEMORY));
    ensure!(
        bytes >= MIN_MEMORY,
        "memory of {size} is below the minimum of {min}"
    );
    ensure!(
        bytes <= MAX_MEMORY,
        "memory of {size} is above the maximum of {max}"
    );
    Ok(())
}

/// Checks that a path is a file with contents, or a block device, that can be opened so.
pub fn check_file(path: &Path, access: &OpenOptions) -> Result<()> {
    // The type comes first because opening a FIFO would hang.
    let metadata = path.metadata()?;
    let is_device = metadata.file_type().is_block_device();
    ensure!(
        metadata.is_file() || is_device,
        "it is not a file or a block device"
    );
    ensure!(metadata.len() > 0 || is_device, "it is empty");
    access.open(path)?;
    Ok(())
}

/// A name that needs no escaping in a path, a URL or a metric.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(String);

impl Name {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= MAX_NAME_LENGTH
                && text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
            "a name has up to {MAX_NAME_LENGTH} ASCII letters, digits, '-', '_' and '.', \
             and starts with a letter or digit"
        );
        Ok(Self(text.to_owned()))
    }
}

/// A tap device, written `tap=NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tap(String);

impl Tap {
    /// The host's name for the interface.
    pub fn interface(&self) -> &str {
        &self.0
    }
}

impl FromStr for Tap {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.strip_prefix("tap=").context(
            "write tap=NAME; VFIO, vDPA and vhost-user are refused because they write \
             guest memory past write protection",
        )?;
        ensure!(
            name.len() < libc::IFNAMSIZ && name.parse::<Name>().is_ok(),
            "a tap device's name has up to 15 ASCII letters, digits, '-', '_' and '.'"
        );
        Ok(Self(name.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_need_no_escaping() {
        assert!("db-1.eu_west".parse::<Name>().is_ok());
        for text in ["", "..", "-x", "a/b", "a b", "a\"", "é", &"a".repeat(64)] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_plain_tap_is_a_network() {
        assert_eq!("tap=tap0".parse::<Tap>().unwrap().interface(), "tap0");
        for text in [
            "tap0",
            "tap=",
            "tap=a,script=x",
            "tap=0123456789abcdef",
            "vdpa=x",
        ] {
            assert!(text.parse::<Tap>().is_err(), "{text}");
        }
    }
}
