//! What a VM is made of, whichever VMM runs it, and the checks made before anything starts.

use std::ffi::OsStr;
use std::fs::OpenOptions;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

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
        self.disks.iter().try_for_each(|Disk { path, read_only }| {
            field("disks", &|| {
                check_file(path, OpenOptions::new().read(true).write(!read_only))
                    .with_context(|| format!("cannot use disk {path:?}"))
            })
        })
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

/// A raw disk image or block device, always reached through the host's page cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// Where it is.
    pub path: PathBuf,
    /// Whether the guest is denied writes.
    pub read_only: bool,
}

impl Disk {
    /// Parses `PATH[,KEY=VALUE]...`. The longest prefix that names an existing file is the path.
    pub fn parse(text: &OsStr) -> Result<Self> {
        let mut path = Path::new(text);
        let mut options = Vec::new();
        while path.symlink_metadata().is_err()
            && let Some((rest, option)) = split_last_option(path)
        {
            options.push(option);
            path = rest;
        }
        let mut disk = Self {
            path: path.to_owned(),
            read_only: false,
        };
        for (key, value) in options.into_iter().rev() {
            disk.apply(key, value)
                .with_context(|| format!("cannot use disk {path:?} with {key}={value}"))?;
        }
        Ok(disk)
    }

    fn apply(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("readonly", "on" | "true") => self.read_only = true,
            ("readonly", "off" | "false") => self.read_only = false,
            ("cache", "writeback") | ("format", "raw") => {}
            ("direct" | "cache.direct", "off" | "false") => {}
            ("cache", "none" | "directsync")
            | ("direct" | "cache.direct", "on" | "true")
            | ("aio", "native") => bail!(
                "it means O_DIRECT, which writes guest memory past write protection \
                 and would lose data during eviction"
            ),
            ("vhost_user", "on" | "true") => bail!(
                "a vhost-user back end writes guest memory past write protection \
                 and would lose data during eviction"
            ),
            ("format", _) => bail!("only raw images are supported; convert it with qemu-img"),
            _ => bail!("unknown option; a disk takes readonly=on"),
        }
        Ok(())
    }
}

fn split_last_option(text: &Path) -> Option<(&Path, (&str, &str))> {
    let bytes = text.as_os_str().as_bytes();
    let comma = bytes.iter().rposition(|&byte| byte == b',')?;
    let option = str::from_utf8(&bytes[comma + 1..])
        .ok()
        .filter(|text| !text.contains('/'))?;
    Some((
        Path::new(OsStr::from_bytes(&bytes[..comma])),
        option.split_once('=')?,
    ))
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

    fn disk(text: impl AsRef<OsStr>) -> Result<Disk, String> {
        Disk::parse(text.as_ref()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_that_exists_is_never_read_as_options() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("my disk,cache=none");
        std::fs::write(&path, "data").unwrap();
        assert_eq!(
            disk(&path),
            Ok(Disk {
                path: path.clone(),
                read_only: false
            })
        );
        let with_option = dir.path().join("my disk,cache=none,readonly=on");
        assert_eq!(
            disk(with_option),
            Ok(Disk {
                path,
                read_only: true
            })
        );
    }

    #[test]
    fn a_missing_file_keeps_its_commas() {
        for text in ["/missing/a,b.img", "/missing/a,b=c/d.img"] {
            assert_eq!(disk(text).unwrap().path, Path::new(text));
        }
    }

    #[test]
    fn direct_io_is_refused_in_every_spelling() {
        for option in [
            "cache=none",
            "cache=directsync",
            "direct=on",
            "aio=native,readonly=on",
        ] {
            let error = disk(format!("/missing/a.img,{option}")).unwrap_err();
            assert!(error.contains("O_DIRECT"), "{error}");
        }
        assert!(
            disk("/missing/a.img,colour=red")
                .unwrap_err()
                .contains("colour=red")
        );
    }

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
