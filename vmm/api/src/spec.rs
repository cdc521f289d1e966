//! What a VM is made of, whichever VMM runs it, and the checks made before anything starts.

use std::fs::OpenOptions;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::boot::{Firmware, Mistaken};
use crate::choice::Format;
use crate::disk::Disk;
use crate::label::Labels;
use crate::model::NewVm;
use crate::name::Name;
use crate::net::{Mac, Net};
use crate::refusal::{Refusal, invalid};
use crate::size::{MIB, Size};

/// `panic=-1` makes a guest reset when it panics, which is how the supervisor learns of it.
pub const DEFAULT_CMDLINE: &str = "console=ttyS0 quiet panic=-1";

const MIN_MEMORY: u64 = 64 * MIB;
const MAX_MEMORY: u64 = 1 << 40;
const MAX_CPUS: u32 = 255;
const MAX_CARDS: usize = 8;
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
    /// The kernel image. A VM with neither this nor firmware is given the default image.
    pub kernel: Option<PathBuf>,
    /// The initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub cmdline: String,
    /// What boots its first disk.
    pub firmware: Firmware,
    /// Disks, in the order in which the guest finds them.
    pub disks: Vec<Disk>,
    /// Network cards, in the same way.
    pub nets: Vec<Net>,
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
        let first = request.net.iter().map(|text| ("net", text));
        let nets = first.chain(request.nets.iter().map(|text| ("nets", text)));
        let net = |(field, text): (_, &String)| text.parse().map_err(|e| invalid(field, e));
        let firmware = request.firmware.as_ref().map(Firmware::from);
        let mut spec = Self {
            name,
            memory_bytes: guest_memory(request.memory)?,
            cpus: request.cpus.unwrap_or(1),
            kernel: request.kernel.clone(),
            initrd: request.initrd.clone(),
            cmdline: request.cmdline.as_deref().unwrap_or(DEFAULT_CMDLINE).into(),
            disks: request.disks.iter().map(disk).collect::<Result<_, _>>()?,
            firmware: firmware.clone().unwrap_or(Firmware::None),
            nets: nets.map(net).collect::<Result<_, _>>()?,
            format: request.format.unwrap_or(Format::Auto),
            spill_quota: request.spill_quota,
            labels: request.labels.clone(),
        };
        (spec.files()).try_for_each(|(field, path, _)| check_absolute(field, path))?;
        spec.check()?;
        if firmware.is_none() {
            spec.choose_firmware(request.cloud_init.is_some());
        }
        Ok(spec)
    }

    /// For a VM that has passed its check and was told no firmware. It boots its first disk if nothing
    /// is said of a kernel, and the disk has a boot loader or comes with a seed for cloud-init.
    pub fn choose_firmware(&mut self, is_seeded: bool) {
        if let Some(disk) = self.disks.first().filter(|_| self.kernel_field().is_none()) {
            self.firmware = match Firmware::for_disk(disk) {
                Firmware::None if is_seeded => Firmware::Any,
                firmware => firmware,
            };
        }
    }

    /// The first field that is about a kernel.
    fn kernel_field(&self) -> Option<&'static str> {
        let given = [
            ("kernel", self.kernel.is_some()),
            ("initrd", self.initrd.is_some()),
            ("cmdline", self.cmdline != DEFAULT_CMDLINE),
        ];
        given.into_iter().find(|it| it.1).map(|it| it.0)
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
        self.check_cards().map_err(|error| invalid("net", error))?;
        self.files().try_for_each(|(field, path, written)| {
            check_file(path, OpenOptions::new().read(true).write(written))
                .with_context(|| format!("cannot use {} {path:?}", field.trim_end_matches('s')))
                .map_err(|error| invalid(field, error))
        })?;
        for disk in &self.disks {
            (disk
                .check_format()
                .with_context(|| format!("cannot use disk {:?}", disk.path)))
            .map_err(|error| invalid("disks", error))?;
        }
        self.check_boot()
    }

    fn check_boot(&self) -> Result<(), Refusal> {
        if self.firmware != Firmware::None {
            if let Some(field) = self.kernel_field() {
                let detail =
                    format!("firmware boots the disk's own kernel, so it takes no {field}");
                return Err(invalid(field, detail));
            } else if self.disks.is_empty() {
                return Err(invalid("firmware", "firmware needs a disk to boot"));
            }
        }
        match &self.kernel {
            Some(path) if Mistaken::of(path) == Some(Mistaken::Rom) => Err(invalid(
                "kernel",
                format!("kernel {path:?} is firmware; give it as --firmware, with a disk to boot"),
            )),
            _ => Ok(()),
        }
    }

    fn check_cards(&self) -> Result<()> {
        let count = self.nets.len();
        ensure!(
            count <= MAX_CARDS,
            "a VM has up to {MAX_CARDS} network cards, not {count}"
        );
        let cards: Vec<_> = self.cards().collect();
        for (index, (net, mac)) in cards.iter().enumerate() {
            for (other, other_mac) in &cards[..index] {
                if let Some(tap) = net.tap().filter(|_| net.tap() == other.tap()) {
                    bail!("two network cards are on tap {tap}");
                }
                ensure!(mac != other_mac, "two network cards have the address {mac}");
            }
        }
        Ok(())
    }

    /// Each file's field in a request, its path, and whether the VMM writes to it.
    fn files(&self) -> impl Iterator<Item = (&'static str, &PathBuf, bool)> {
        let kernel = self.kernel.iter().map(|path| ("kernel", path, false));
        let initrd = self.initrd.iter().map(|path| ("initrd", path, false));
        let disks = (self.disks.iter()).map(|disk| ("disks", &disk.path, !disk.read_only));
        let firmware = match &self.firmware {
            Firmware::File(path) => Some(("firmware", path, false)),
            _ => None,
        };
        kernel.chain(initrd).chain(firmware).chain(disks)
    }

    /// Each network card with its address.
    pub fn cards(&self) -> impl Iterator<Item = (&Net, Mac)> {
        self.nets.iter().enumerate().map(|(index, net)| {
            let card = net
                .tap()
                .map_or_else(|| format!("user {index}"), str::to_owned);
            (
                net,
                net.mac.unwrap_or_else(|| Mac::derived(&self.name, &card)),
            )
        })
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
