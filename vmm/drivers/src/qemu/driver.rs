//! Starts QEMU, or takes on one that runs.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail};
use bellows_api::{Aio, Firmware, MIB, VmSpec, VmStatus};

use super::cpu::Accelerator;
use super::header::Header;
use super::monitor::{Owner, QemuMonitor};
use super::state_file::StateFile;
use crate::direct::cache_of;
use crate::driver::{Driver, Monitor, Saved, Vmm, Wiring, exactly};
use crate::process::Process;
use crate::{firmware, host};

/// TCG's cache of translated code is outside the guest's DRAM, and defaults to 1 GiB.
const TRANSLATION_CACHE_MIB: u32 = 64;

pub const NAME: &str = "qemu";

pub fn find_program() -> Result<PathBuf> {
    host::find_program("qemu-system-x86_64", "BELLOWS_QEMU")
}

pub struct Qemu {
    program: PathBuf,
    /// Why KVM cannot be used, if it cannot.
    emulated_because: Option<String>,
}

impl Qemu {
    pub fn find() -> Result<Self> {
        let program = find_program()
            .map_err(|error| anyhow!("{error:#}; install QEMU (Debian: qemu-system-x86)"))?;
        let emulated_because = host::hardware_kvm().err().map(|error| format!("{error:#}"));
        Ok(Self {
            program,
            emulated_because,
        })
    }

    /// A guest goes on as it began, since KVM and emulation differ in its clock and its CPU.
    fn accelerator(&self, saved: Option<&Header>) -> Result<Accelerator> {
        Ok(
            match (saved.map(|it| it.accelerator), &self.emulated_because) {
                (Some(Accelerator::Kvm), Some(reason)) => {
                    bail!("the VM was saved on KVM, and this host has no hardware KVM ({reason})")
                }
                (Some(accelerator), _) => accelerator,
                (None, Some(_)) => Accelerator::Emulation,
                (None, None) => Accelerator::Kvm,
            },
        )
    }

    fn launch(
        &self,
        spec: &VmSpec,
        wiring: Wiring<'_>,
        saved: Option<&Header>,
        state: StateFile,
    ) -> Result<Vmm> {
        let (ours, theirs) = UnixStream::pair()?;
        let command = self.command(spec, &wiring, theirs.as_raw_fd(), saved)?;
        let inherited = [wiring.ram, wiring.agent.as_fd(), theirs.as_fd()];
        let (process, userfaultfd) = Process::spawn_traced(command, &inherited)?;
        let handles = vec![ours.try_clone()?.into(), state.handle()?];
        let memory_bytes = spec.memory_bytes;
        let monitor = Box::new(QemuMonitor::new(
            ours,
            Owner::Bellows {
                memory_bytes,
                state,
            },
        )?);
        Ok(Vmm {
            process,
            userfaultfd,
            monitor,
            handles,
        })
    }

    /// With `saved`, it is the machine that was saved, and waits for its state.
    fn command(
        &self,
        spec: &VmSpec,
        wiring: &Wiring<'_>,
        monitor: RawFd,
        saved: Option<&Header>,
    ) -> Result<Command> {
        let (ram, agent) = (wiring.ram.as_raw_fd(), wiring.agent.as_raw_fd());
        let size = format!("{}M", spec.memory_bytes / MIB);
        let accelerator = self.accelerator(saved)?;
        let cpu = accelerator.cpu_option();
        let accelerator = match accelerator {
            Accelerator::Kvm => "kvm".to_owned(),
            Accelerator::Emulation => format!("tcg,tb-size={TRANSLATION_CACHE_MIB}"),
        };
        let machine = saved.map_or("q35", |saved| &saved.machine);
        let align = super::alignment::for_huge_pages(spec.memory_bytes);
        let mut command = wiring.command(&self.program);
        command
            .stdin(wiring.serial_input.try_clone()?)
            .stdout(wiring.serial_output.try_clone()?)
            // With -no-shutdown the guest's memory is still there to be measured at power-off.
            .args(["-S", "-no-shutdown", "-nodefaults", "-no-user-config"])
            .args(["-display", "none"])
            .args(["-name", &format!("guest={}", spec.name.as_str())])
            .args(["-accel", &accelerator, "-cpu", cpu])
            .args(["-smp", &spec.cpus.to_string()])
            .args(["-m", &size, "-machine"])
            .arg(format!(
                "{machine},memory-backend=ram,sata=off,smbus=off,vmport=off,dump-guest-core=off"
            ))
            .arg("-object")
            .arg(format!(
                "memory-backend-file,id=ram,size={size},mem-path=/proc/self/fd/{ram},share=on{}",
                align.map_or(String::new(), |align| format!(",align={align}"))
            ))
            .args(["-chardev", "stdio,id=console,signal=off"])
            .args(["-serial", "chardev:console"])
            .args(["-chardev", &format!("socket,id=agent,fd={agent}")])
            .args(["-device", "virtio-serial-pci,max_ports=1"])
            .args(["-device", "virtconsole,chardev=agent"])
            .args(["-chardev", &format!("socket,id=monitor,fd={monitor}")])
            .args(["-mon", "chardev=monitor,mode=control"])
            .args(["-device", "pvpanic", "-device", "virtio-rng-pci", "-device"])
            .arg(
                "virtio-balloon-pci,id=balloon,deflate-on-oom=on,free-page-reporting=on,\
                 guest-stats-polling-interval=1",
            );
        if let Some(id) = saved.map_or(Some("auto"), |saved| saved.generation_id.as_deref()) {
            command.args(["-device", &format!("vmgenid,guid={id}")]);
        }
        if saved.is_some() {
            command.args(["-incoming", "defer"]);
        }
        match &spec.firmware {
            Firmware::None => {
                let kernel = spec.kernel.as_ref().context("the VM has no kernel")?;
                command
                    .args(["-append", &spec.cmdline, "-kernel"])
                    .arg(absolute(kernel)?)
            }
            // The BIOS then writes to the serial port, and so does a boot loader that writes through it.
            Firmware::Any | Firmware::Bios => command.args(["-machine", "graphics=off"]),
            Firmware::Uefi => command
                .arg("-bios")
                .arg(firmware::find(firmware::FOR_QEMU)?),
            Firmware::File(path) => command.arg("-bios").arg(absolute(path)?),
        };
        if spec.firmware != Firmware::None {
            // Some images' boot loaders set a video mode, and reset if there is no card to set it on.
            command.args(["-device", "VGA,vgamem_mb=4"]);
        }
        if let Some(initrd) = &spec.initrd {
            command.arg("-initrd").arg(absolute(initrd)?);
        }
        for (index, disk) in spec.disks.iter().enumerate() {
            let read_only = if disk.read_only { "on" } else { "off" };
            let cache = cache_of(disk, wiring.direct_io).name();
            let aio = disk.aio.unwrap_or(Aio::Threads).name();
            let format = disk.format.unwrap_or_default().name();
            let mut drive = OsString::from(format!(
                "id=disk{index},if=none,format={format},cache={cache},aio={aio},werror=report,\
                 readonly={read_only},file="
            ));
            drive.push(option_value(&disk.path)?);
            command.arg("-drive").arg(drive);
            let boots = index == 0 && spec.firmware != Firmware::None;
            let order = if boots { ",bootindex=0" } else { "" };
            command.args([
                "-device",
                &format!("virtio-blk-pci,drive=disk{index}{order}"),
            ]);
        }
        for (index, (net, mac)) in spec.cards().enumerate() {
            let mut host = match net.tap() {
                Some(tap) => {
                    format!("tap,id=net{index},ifname={tap},script=no,downscript=no,vhost=off")
                }
                None => format!("user,id=net{index}"),
            };
            host.extend(net.forwards().iter().map(|it| format!(",hostfwd={it}")));
            let card = format!("virtio-net-pci,netdev=net{index},mac={mac},romfile=");
            command.args(["-netdev", &host, "-device", &card]);
        }
        Ok(command)
    }
}

impl Driver for Qemu {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> PathBuf {
        self.program.clone()
    }

    fn notice(&self) -> Option<String> {
        let reason = self.emulated_because.as_ref()?;
        Some(format!(
            "no hardware KVM ({reason}); using QEMU's emulation (TCG), which is slower"
        ))
    }

    fn start(&self, spec: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm> {
        self.launch(spec, wiring, None, StateFile::new()?)
    }

    fn restore(&self, spec: &VmSpec, wiring: Wiring<'_>, saved: Saved) -> Result<Vmm> {
        let (mut header, offset) = Header::read(&saved.state)?;
        if saved.is_copy {
            header.renew_generation_id()?;
        }
        let state = StateFile::holding(&header, &saved.state, offset)?;
        self.launch(spec, wiring, Some(&header), state)
    }
}

pub fn adopt(vm: &VmStatus, mut handles: Vec<OwnedFd>) -> Result<Box<dyn Monitor>> {
    // A wrapped QEMU has no state file, and nor has one that an older Bellows started.
    let state = (handles.len() == 2).then(|| handles.remove(1));
    let [socket] = exactly(handles)?;
    let owner = match vm.wrapped {
        true => Owner::Operator,
        false => Owner::Bellows {
            memory_bytes: vm.memory_bytes,
            state: state.map_or_else(StateFile::new, |handle| Ok(handle.into()))?,
        },
    };
    Ok(Box::new(QemuMonitor::adopt(
        socket.into(),
        owner,
        vm.reboots,
    )?))
}

/// A monitor for a QEMU that `bellows wrap` holds where it has just mapped its RAM.
pub fn join([socket]: [OwnedFd; 1]) -> Result<Box<dyn Monitor>> {
    let monitor = QemuMonitor::new(socket.into(), Owner::Operator)?;
    Ok(Box::new(monitor.mapped()))
}

/// Writes a path as the value of a QEMU option: absolute, so that `nbd:x` is no protocol, and
/// with its commas doubled.
fn option_value(path: &Path) -> Result<OsString> {
    let path = absolute(path)?;
    let bytes = path.as_os_str().as_bytes();
    let parts: Vec<_> = bytes.split(|&byte| byte == b',').collect();
    Ok(OsString::from_vec(parts.join(&b",,"[..])))
}

#[cfg(test)]
mod tests {
    use super::super::header::tests::header;
    use super::*;

    #[test]
    fn a_guest_is_restored_on_what_it_ran_on_or_not_at_all() {
        use Accelerator::{Emulation, Kvm};
        let on = |accelerator, emulated_because: Option<&str>| {
            let qemu = Qemu {
                program: PathBuf::new(),
                emulated_because: emulated_because.map(str::to_owned),
            };
            qemu.accelerator(Some(&Header {
                accelerator,
                ..header()
            }))
        };
        assert_eq!(on(Emulation, None).unwrap(), Emulation);
        assert_eq!(on(Kvm, None).unwrap(), Kvm);
        let error = on(Kvm, Some("no svm")).unwrap_err().to_string();
        assert!(error.contains("saved on KVM") && error.contains("no svm"));
    }

    #[test]
    fn a_path_cannot_become_an_option_or_a_protocol() {
        let value = option_value(Path::new("/a b,cache=none,,c")).unwrap();
        assert_eq!(value, "/a b,,cache=none,,,,c");
        assert!(
            option_value(Path::new("nbd:disk"))
                .unwrap()
                .as_bytes()
                .starts_with(b"/")
        );
    }
}
