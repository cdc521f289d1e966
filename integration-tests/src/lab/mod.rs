//! The lab: an emulated host with hardware KVM, whose swap, cgroups and sysfs are free to change.

mod libvirt;
mod root;

use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bellows_images::{Initramfs, Kernel};

use crate::lines::Lines;
use crate::{MIB, Skip, programs, scratch};
use root::Root;

/// The kernel series that the lab runs.
pub const LAB_KERNELS: [&str; 2] = ["6.1", "6.12"];
/// Set inside the lab, to the block device that is ready for `swapon`.
const SWAP_VARIABLE: &str = "BELLOWS_LAB_SWAP";

const READY: &str = "bellows-lab: ready";
const EXIT: &str = "bellows-lab: exit ";
const SWAP_BYTES: u64 = 1024 * MIB;

/// The spare disk for `swapon`, if this process is inside the lab. Only there may a test change the
/// host's settings.
pub fn swap_device() -> Option<PathBuf> {
    std::env::var_os(SWAP_VARIABLE).map(PathBuf::from)
}

/// How often to poll. In the lab, the `usual` rate would take much of the only CPU.
pub(crate) fn poll_interval(usual: Duration) -> Duration {
    swap_device().map_or(usual, |_| (10 * usual).max(Duration::from_millis(200)))
}

/// The lab went down, or fell silent, before its command had ended.
#[derive(Debug)]
pub(crate) struct Breakdown(String);

impl fmt::Display for Breakdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Breakdown {}

/// A lab that has yet to boot.
pub struct Lab {
    initramfs: Initramfs,
    programs: Vec<(&'static str, PathBuf)>,
    /// Files and folders of the host, each with its path in the lab.
    trees: Vec<(PathBuf, PathBuf)>,
    patience: Duration,
    /// More options for its QEMU.
    options: Vec<OsString>,
}

impl Lab {
    /// A lab on Debian's kernel of `series`. Fails with [`Skip`] if this Debian has none.
    pub fn new(series: &str, bellows: &Path) -> Result<Self> {
        Self::on(&kernel(series, "cloud-amd64")?, bellows)
    }

    /// Like [`Self::new`], on the general-purpose kernel, which alone has zswap.
    pub fn with_zswap(series: &str, bellows: &Path) -> Result<Self> {
        let mut lab = Self::on(&kernel(series, "amd64")?, bellows)?;
        lab.initramfs = lab
            .initramfs
            .modules(["crc32c_generic", "ext4", "zram", "zstd", "lz4"]);
        Ok(lab)
    }

    fn on(kernel: &Kernel, bellows: &Path) -> Result<Self> {
        let mut programs = vec![("bellows", bellows.to_owned())];
        for name in ["cloud-hypervisor", "firecracker"] {
            programs.extend(programs::rust_vmm(name).map(|path| (name, path)));
        }
        for name in ["ip", "ping"] {
            programs.push((name, programs::require(name)?));
        }
        Ok(Self {
            initramfs: Initramfs::new(kernel).modules(["kvm_amd", "tun", "fuse", "vhost_vsock"]),
            programs,
            trees: Vec::new(),
            patience: Duration::MAX,
            options: Vec::new(),
        })
    }

    /// Copies a file of the host to the same absolute path in the lab.
    pub fn file(mut self, path: PathBuf) -> Self {
        self.trees.push((path.clone(), path));
        self
    }

    /// Puts one more of the host's programs on the lab's `PATH`.
    pub fn program(mut self, name: &'static str, path: PathBuf) -> Self {
        self.programs.push((name, path));
        self
    }

    /// Adds the host's QEMU, with the firmware to boot a kernel on KVM.
    pub fn with_qemu(self) -> Result<Self> {
        let firmware = [
            "seabios/bios-256k",
            "qemu/kvmvapic",
            "qemu/linuxboot_dma",
            "qemu/pvh",
        ];
        let lab = (firmware.iter()).fold(self, |lab, name| {
            lab.file(format!("/usr/share/{name}.bin").into())
        });
        Ok(lab.program("qemu-system-x86_64", programs::qemu()?))
    }

    /// Adds the host's libvirt, and Debian's AppArmor with libvirt's profiles.
    pub fn with_libvirt(mut self) -> Result<Self> {
        self.trees.extend(libvirt::files()?);
        Ok(self.program("virsh", programs::installed("virsh")?))
    }

    /// Adds the host's virtiofsd.
    pub fn with_virtiofsd(self) -> Result<Self> {
        Ok(self.program("virtiofsd", programs::installed("virtiofsd")?))
    }

    /// Adds a raw image as `/dev/vdc`. What the lab writes there is thrown away.
    pub fn disk(mut self, path: &Path) -> Self {
        let path = path.to_string_lossy().replace(',', ",,");
        let drive = format!("file={path},format=raw,if=virtio,snapshot=on");
        self.options.extend(["-drive".into(), drive.into()]);
        self
    }

    /// Gives up on a command that prints nothing for this long.
    pub(crate) fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Runs a shell command as root, passes each line of its output to `print`, and returns its
    /// exit status. It is an error if the lab crashes or takes longer than `timeout`.
    pub fn run(&self, command: &str, timeout: Duration, mut print: impl FnMut(&str)) -> Result<u8> {
        let dir = scratch()?;
        self.make_disks(dir.path(), command)?;
        let mut qemu = Qemu(self.start_qemu(dir.path())?);
        let mut console = Lines::follow(qemu.0.stdout.take().expect("it is piped"));
        keep_awake(qemu.0.stdin.take().expect("it is piped"));
        let deadline = Instant::now() + timeout;
        let mut ready = false;
        while let Some(line) = deadline
            .checked_duration_since(Instant::now())
            .and_then(|left| console.next(left.min(self.patience)))
        {
            if let Some((rest, status)) = line.split_once(EXIT) {
                if !rest.is_empty() {
                    print(rest);
                }
                return status.parse().with_context(|| format!("bad line {line:?}"));
            } else if ready {
                print(&line);
            }
            ready |= line.ends_with(READY);
        }
        if !ready {
            console.seen.iter().for_each(|line| print(line));
        }
        if Instant::now() >= deadline {
            bail!("the lab timed out after {timeout:?}");
        }
        // QEMU's own status says nothing: it is 0 after a panic or a triple fault.
        bail!(Breakdown(match qemu.0.try_wait()? {
            None => "the lab fell silent".to_owned(),
            Some(_) => "the lab went down before its command ended".to_owned(),
        }))
    }

    fn make_disks(&self, dir: &Path, command: &str) -> Result<()> {
        let root = Root::create(dir.join("root"))?;
        for (name, path) in &self.programs {
            root.install(name, path)?;
        }
        for (from, to) in &self.trees {
            root.copy_tree(from, to)?;
        }
        let cache = root.cache_default_image()?;
        let cache = cache.to_str().context("the cache's path is not UTF-8")?;
        let environment = format!(
            "export BELLOWS_BIN=/usr/bin/bellows {SWAP_VARIABLE}=/dev/vdb BELLOWS_CACHE_DIR='{}'\n",
            cache.replace('\'', r"'\''")
        );
        root.write("/etc/passwd", "root:x:0:0::/:/bin/sh\n")?;
        root.write("/etc/group", "root:x:0:\n")?;
        root.write("/lab/environment", &environment)?;
        root.write("/lab/start", include_str!("start.sh"))?;
        root.write("/lab/command", command)?;
        root.into_disk(&dir.join("root.img"))?;
        Ok(File::create(dir.join("swap.img"))?.set_len(SWAP_BYTES)?)
    }

    fn start_qemu(&self, dir: &Path) -> Result<Child> {
        let image = self.initramfs.build()?;
        let mut command = Command::new(programs::qemu()?);
        command
            // With two CPUs, or with -icount, QEMU's emulation of KVM's guests crashes now and then.
            .args(["-M", "q35", "-accel", "tcg", "-smp", "1"])
            // Five-level paging and bytewise copies are slow to emulate.
            .args(["-cpu", "max,la57=off,erms=off,fsrm=off"])
            .args(["-m", "2G", "-nodefaults", "-no-reboot"])
            .args(["-display", "none", "-serial", "stdio"])
            .arg("-kernel")
            .arg(&image.kernel)
            .arg("-initrd")
            .arg(&image.initrd)
            .arg("-append")
            .arg(
                "console=ttyS0 quiet panic=-1 mitigations=off bellows.root=/dev/vda \
                 bellows.run=\"sh /lab/start\"",
            )
            .current_dir(dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        for disk in ["root.img", "swap.img"] {
            command.arg("-drive");
            command.arg(format!("file={disk},format=raw,if=virtio,cache=unsafe"));
        }
        programs::spawn_tied(command.args(&self.options))
    }
}

/// Interrupts the lab once a second, until its QEMU ends.
///
/// QEMU can overlook a timer's interrupt that comes as it leaves one of the lab's guests. The timer
/// fires only once, so the lab would sleep for good. Any other interrupt delivers the pending one.
fn keep_awake(mut console: ChildStdin) {
    /// A terminal neither echoes this byte nor passes it on.
    const XON: u8 = 0x11;
    thread::spawn(move || {
        while console.write_all(&[XON]).is_ok() {
            thread::sleep(Duration::from_secs(1));
        }
    });
}

/// Ends QEMU when dropped. Its disks are thrown away, so it needs no orderly shutdown.
struct Qemu(Child);

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn kernel(series: &str, flavour: &str) -> Result<Kernel> {
    let default = bellows_images::default_image()?.kernel;
    let name = default.file_name().unwrap_or_default().to_string_lossy();
    let default_is = |series| name.starts_with(&format!("vmlinuz-{series}."));
    if default_is(series) {
        Kernel::from_package(&format!("linux-image-{flavour}"))
    } else if series == "6.12" && default_is("6.1") {
        Kernel::from_package(&format!("linux-image-6.12-{flavour}"))
    } else {
        let reason = format!("this Debian release has no Linux {series}; its kernel is {name}");
        Err(Skip(reason).into())
    }
}
