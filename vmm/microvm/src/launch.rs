//! Opening all that a VM is made of, and passing it to the VMM's process.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use serde::{Deserialize, Serialize};

use crate::devices::MAX_DISKS;
use crate::x86::MAX_CMDLINE_BYTES;
use crate::{Control, PROCESS_NAME, locks, protocol};

/// What a VM is made of.
pub struct Config {
    /// Guest RAM, as large as this file is.
    pub ram: OwnedFd,
    /// The number of vCPUs.
    pub cpus: u32,
    /// A bzImage, or an ELF kernel with or without a PVH entry point.
    pub kernel: PathBuf,
    /// The initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub cmdline: String,
    /// Disks, in the order in which the guest finds them.
    pub disks: Vec<Disk>,
    /// The network card.
    pub net: Option<Net>,
    /// A pipe or socket that the serial port reads.
    pub serial_input: OwnedFd,
    /// A pipe or socket that it writes to.
    pub serial_output: OwnedFd,
    /// A stream socket for the guest agent's console port.
    pub agent: OwnedFd,
}

/// A raw image or block device.
pub struct Disk {
    /// Where it is.
    pub path: PathBuf,
    /// Whether the guest is denied writes.
    pub read_only: bool,
}

/// A network card.
pub struct Net {
    /// The name of the host's tap interface.
    pub tap: String,
    /// The guest's address.
    pub mac: [u8; 6],
}

/// A guest to go on with.
pub struct Saved {
    /// A file with exactly what [`Control::save`] wrote. Its offset is neither used nor moved.
    pub state: OwnedFd,
    /// Whether the same state may also run elsewhere. The guest then gets a new generation id.
    pub is_copy: bool,
}

/// A VMM that is ready to be started.
pub struct Launch {
    /// What to run.
    pub command: Command,
    /// Descriptors that it inherits. Close them once it has started.
    pub inherited: Vec<OwnedFd>,
    /// How to steer it.
    pub control: Control,
}

/// The VMM's only argument: a [`Config`] whose files are open.
#[derive(Serialize, Deserialize)]
pub(crate) struct Parts {
    pub control: Inherited,
    pub ram: Inherited,
    pub cpus: u32,
    pub kernel: Named,
    pub initrd: Option<Named>,
    pub cmdline: String,
    /// Each with whether it is read-only.
    pub disks: Vec<(Inherited, bool)>,
    pub net: Option<(Inherited, [u8; 6])>,
    pub serial_input: Inherited,
    pub serial_output: Inherited,
    pub agent: Inherited,
    /// A state, and whether the guest is a copy.
    #[serde(default)]
    pub saved: Option<(Inherited, bool)>,
}

/// A file, and its quoted path for messages.
#[derive(Serialize, Deserialize)]
pub(crate) struct Named<F = Inherited> {
    pub file: F,
    pub name: String,
}

impl Named {
    pub fn claim(self) -> Named<File> {
        Named {
            file: self.file.claim(),
            name: self.name,
        }
    }
}

/// The number of a descriptor that the VMM inherits.
#[derive(Serialize, Deserialize)]
pub(crate) struct Inherited(RawFd);

impl Inherited {
    /// For the VMM's process only.
    pub fn claim<T: From<OwnedFd>>(self) -> T {
        // SAFETY: `Launch::prepare` names each inherited descriptor once, and this consumes the name.
        unsafe { OwnedFd::from_raw_fd(self.0) }.into()
    }
}

impl Launch {
    /// Opens the VM's files and its tap, and locks its disks. `command` runs this program.
    pub fn prepare(command: Command, config: Config) -> Result<Self> {
        Self::prepare_direct(command, config, &[])
    }

    /// Like [`Self::prepare`], with `O_DIRECT` for the disks at the indices in `direct`. Those must
    /// take requests for single sectors of 512 bytes.
    pub fn prepare_direct(command: Command, config: Config, direct: &[usize]) -> Result<Self> {
        Self::assemble(command, config, direct, None)
    }

    /// Like [`Self::prepare_direct`], but the first boot goes on from `saved`. Guest RAM must hold
    /// what it held at the save by the time that the guest is first wanted running.
    ///
    /// The VMM exits before it is ready if the state does not suit `config` or this host's CPU.
    pub fn prepare_restored(
        command: Command,
        config: Config,
        direct: &[usize],
        saved: Saved,
    ) -> Result<Self> {
        Self::assemble(command, config, direct, Some(saved))
    }

    fn assemble(
        mut command: Command,
        config: Config,
        direct: &[usize],
        saved: Option<Saved>,
    ) -> Result<Self> {
        let (disks, length) = (config.disks.len(), config.cmdline.len());
        ensure!(
            disks <= MAX_DISKS,
            "the built-in VMM takes up to {MAX_DISKS} disks, not {disks}"
        );
        ensure!(
            length <= MAX_CMDLINE_BYTES,
            "the kernel command line has {length} bytes, and the limit is {MAX_CMDLINE_BYTES}"
        );
        ensure!(
            !config.cmdline.contains('\0'),
            "the kernel command line contains a NUL byte"
        );
        let (ours, theirs) = socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        let mut files = Bequest::default();
        let parts = Parts {
            control: files.add(theirs),
            ram: files.add(config.ram),
            cpus: config.cpus,
            kernel: files.open("kernel", &config.kernel)?,
            initrd: (config.initrd.map(|path| files.open("initrd", &path))).transpose()?,
            cmdline: config.cmdline,
            disks: (config.disks.iter().enumerate())
                .map(|(index, disk)| files.open_disk(disk, direct.contains(&index)))
                .collect::<Result<_>>()?,
            net: config.net.map(|net| files.open_tap(&net)).transpose()?,
            serial_input: files.add(config.serial_input),
            serial_output: files.add(config.serial_output),
            agent: files.add(config.agent),
            saved: saved.map(|saved| (files.add(saved.state), saved.is_copy)),
        };
        command.arg0(PROCESS_NAME).arg(protocol::encode(&parts)?);
        bellows_process::rights::bequeath(&mut command, &files.0);
        Ok(Self {
            command,
            inherited: files.0,
            control: Control::new(ours),
        })
    }
}

#[derive(Default)]
struct Bequest(Vec<OwnedFd>);

impl Bequest {
    fn add(&mut self, file: impl Into<OwnedFd>) -> Inherited {
        let file = file.into();
        let number = file.as_raw_fd();
        self.0.push(file);
        Inherited(number)
    }

    fn open(&mut self, role: &str, path: &Path) -> Result<Named> {
        let name = format!("{role} {path:?}");
        let file = File::open(path).with_context(|| format!("cannot use {name}"))?;
        let file = self.add(file);
        Ok(Named { file, name })
    }

    fn open_disk(&mut self, disk: &Disk, direct: bool) -> Result<(Inherited, bool)> {
        let file = open_locked(disk, direct)
            .with_context(|| format!("cannot use disk {:?}", disk.path))?;
        Ok((self.add(file), disk.read_only))
    }

    fn open_tap(&mut self, Net { tap, mac }: &Net) -> Result<(Inherited, [u8; 6])> {
        // Opening one that is missing would create it, connected to nothing.
        ensure!(
            if_nametoindex(tap.as_str()).is_ok(),
            "cannot use tap {tap:?}: there is no such interface; create it with `ip tuntap add`"
        );
        let file =
            bellows_virtio::open_tap(tap).with_context(|| format!("cannot use tap {tap:?}"))?;
        Ok((self.add(file), *mac))
    }
}

/// Opens a disk, with a lock that QEMU and Cloud Hypervisor see too.
pub fn open_locked(disk: &Disk, direct: bool) -> Result<File> {
    let writes = !disk.read_only;
    let mut options = File::options();
    options.custom_flags(if direct { libc::O_DIRECT } else { 0 });
    let file = options.read(true).write(writes).open(&disk.path)?;
    locks::lock(&file, disk.read_only)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_has_one_writer_or_many_readers() {
        let image = tempfile::NamedTempFile::new().unwrap();
        let open = |read_only| {
            let path = image.path().to_owned();
            open_locked(&Disk { path, read_only }, false)
        };
        let _readers = (open(true).unwrap(), open(true).unwrap());
        assert!(open(false).unwrap_err().to_string().contains("locked"));
    }
}
