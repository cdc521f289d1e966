//! What a VM is made of, whichever VMM runs it, and the checks made before anything starts.

use std::fs::OpenOptions;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::choice::Format;
use crate::disk::Disk;
use crate::label::Labels;
use crate::model::NewVm;
use crate::name::{Name, Tap};
use crate::refusal::{Refusal, invalid};
use crate::size::{MIB, Size};

/// `panic=-1` makes a guest reset when it panics, which is how the supervisor learns of it.
pub const DEFAULT_CMDLINE: &str = "console=ttyS0 quiet panic=-1";

const MIN_MEMORY: u64 = 64 * MIB;
const MAX_MEMORY: u64 = 1 << 40;
const MAX_CPUS: u32 = 255;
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
    /// The kernel image. A VM with none is given the default image before its launch.
    pub kernel: Option<PathBuf>,
    /// The initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub cmdline: String,
    /// Disks, in the order in which the guest finds them.
    pub disks: Vec<Disk>,
    /// The host's end of the guest's network card.
    pub tap: Option<Tap>,
    /// How its pages are compressed.
    pub format: Format,
    /// The most that its spill file may hold, if that is less than its memory.
    pub spill_quota: Option<Size>,
    /// What its operator has written on it.
    pub labels: Labels,
}

impl VmSpec {
    /// The VM of a request, with its memory rounded down, if it passes [`Self::check`].
    pub fn of(request: &NewVm) -> Result<Self, Refusal> {
        let name = (request.name.parse()).map_err(|error| invalid("name", error))?;
        let disk = |text: &String| Disk::parse(text.as_ref()).map_err(|e| invalid("disks", e));
        let tap = request.net.as_deref().map(str::parse).transpose();
        let spec = Self {
            name,
            memory_bytes: guest_memory(request.memory)?,
            cpus: request.cpus.unwrap_or(1),
            kernel: request.kernel.clone(),
            initrd: request.initrd.clone(),
            cmdline: request.cmdline.as_deref().unwrap_or(DEFAULT_CMDLINE).into(),
            disks: request.disks.iter().map(disk).collect::<Result<_, _>>()?,
            tap: tap.map_err(|error| invalid("net", error))?,
            format: request.format.unwrap_or(Format::Auto),
            spill_quota: request.spill_quota,
            labels: request.labels.clone(),
        };
        (spec.files()).try_for_each(|(field, path, _)| check_absolute(field, path))?;
        spec.check().map(|()| spec)
    }

    /// Checks the numbers, and that every file can be opened as the VMM will open it.
    pub fn check(&self) -> Result<(), Refusal> {
        let (cpus, length) = (self.cpus, self.cmdline.len());
        if !(1..=MAX_CPUS).contains(&cpus) {
            let detail = format!("a VM has 1 to {MAX_CPUS} vCPUs, not {cpus}");
            return Err(invalid("cpus", detail));
        }
        if length > MAX_CMDLINE_LENGTH {
            let detail = format!(
                "the kernel command line has {length} bytes, and Linux reads only {MAX_CMDLINE_LENGTH}"
            );
            return Err(invalid("cmdline", detail));
        }
        if self.cmdline.contains('\0') {
            return Err(invalid("cmdline", "the kernel command line has a NUL byte"));
        }
        self.files().try_for_each(|(field, path, written)| {
            check_file(path, OpenOptions::new().read(true).write(written))
                .with_context(|| format!("cannot use {} {path:?}", field.trim_end_matches('s')))
                .map_err(|error| invalid(field, error))
        })
    }

    /// Each file's field in a request, its path, and whether the VMM writes to it.
    fn files(&self) -> impl Iterator<Item = (&'static str, &PathBuf, bool)> {
        let kernel = self.kernel.iter().map(|path| ("kernel", path, false));
        let initrd = self.initrd.iter().map(|path| ("initrd", path, false));
        let disks = (self.disks.iter()).map(|disk| ("disks", &disk.path, !disk.read_only));
        kernel.chain(initrd).chain(disks)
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
}

/// The daemon's working directory means nothing to its clients.
pub fn check_absolute(field: &'static str, path: &Path) -> Result<(), Refusal> {
    match path.is_absolute() {
        true => Ok(()),
        false => Err(invalid(field, format!("{path:?} is not an absolute path"))),
    }
}

/// The memory that a guest gets when this much is asked for: a whole number of MiB.
pub fn guest_memory(size: Size) -> Result<u64, Refusal> {
    let fault = match size.0 {
        ..MIN_MEMORY => format!("below the minimum of {}", Size(MIN_MEMORY)),
        MIN_MEMORY..=MAX_MEMORY => return Ok(size.0 / MIB * MIB),
        _ => format!("above the maximum of {}", Size(MAX_MEMORY)),
    };
    Err(invalid("memory", format!("memory of {size} is {fault}")))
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
