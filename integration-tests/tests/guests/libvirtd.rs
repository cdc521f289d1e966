//! Debian's libvirtd and virsh, with Bellows as a domain's emulator and QEMU not running as root.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{chown, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, RESERVED_PER_VM, Server, Tenant, Vm, installed, isolate,
    linux_cmdline, output, scratch,
};
use serde_json::json;
use tempfile::TempDir;

const SAMPLE: &str = include_str!("../../../deploy/libvirt/domain.xml");
/// The user and the group that guests run as.
pub const QEMU_ID: u32 = 64055;
const WRAP_SOCKET: &str = "/run/bellows/bellows.sock.wrap";

/// A daemon with room for one VM, so each start needs the last to have given its DRAM back.
pub fn daemon_for_one(host: &Host, dram: u64) -> Result<Daemon<'_>> {
    let config = format!("wrap_group = \"{QEMU_ID}\"");
    Daemon::start_durable(host, dram + RESERVED_PER_VM, &config)
}

/// A running libvirtd, whose domains find a daemon at the default path.
pub struct Libvirtd {
    server: Server,
    dir: TempDir,
}

impl Libvirtd {
    /// Moves this thread into new namespaces and starts one there, as if on a host of its own. It
    /// gets the files and the user that its system package would have made.
    pub fn isolated(host: &Host, daemon: &Daemon) -> Result<Self> {
        let dir = scratch()?;
        isolate(&["/run", "/var/lib", "/var/log", "/var/cache", "/etc/libvirt"])?;
        for (real, entry) in accounts() {
            let copy = dir.path().join(real.trim_start_matches("/etc/"));
            fs::write(&copy, entry + &fs::read_to_string(real)?)?;
            bind(&copy, real)?;
        }
        // With a KVM that only root may open, libvirt would probe QEMU again at every step.
        fs::create_dir("/run/dev")?;
        let devices = ["null", "zero", "full", "random", "urandom"];
        output(
            Command::new("cp")
                .arg("-a")
                .args(devices)
                .arg("/run/dev")
                .current_dir("/dev"),
        )?;
        let mounts = fs::read_to_string("/proc/thread-self/mounts")?;
        let paths = mounts
            .lines()
            .rev()
            .filter_map(|line| line.split(' ').nth(1));
        for path in paths.filter(|path| path.starts_with("/dev/")) {
            output(Command::new("umount").args(["--no-mtab", "--lazy", path]))?;
        }
        bind("/run/dev".as_ref(), "/dev")?;
        let settings = "security_driver = \"none\"\ncgroup_controllers = []";
        Self::start(host, daemon, dir, settings)
    }

    /// Starts one that has the whole lab, and starts no domain that AppArmor does not confine.
    pub fn confining(host: &Host, daemon: &Daemon) -> Result<Self> {
        for (path, entry) in accounts() {
            fs::write(path, entry + &fs::read_to_string(path)?)?;
        }
        let settings = "security_driver = \"apparmor\"\nsecurity_require_confined = 1";
        Self::start(host, daemon, scratch()?, settings)
    }

    fn start(host: &Host, daemon: &Daemon, dir: TempDir, settings: &str) -> Result<Self> {
        for folder in ["/etc/libvirt", "/run/bellows"] {
            fs::create_dir_all(folder)?;
        }
        File::create(WRAP_SOCKET)?;
        bind(&daemon.socket().with_extension("sock.wrap"), WRAP_SOCKET)?;
        let settings = format!("{settings}\nstdio_handler = \"file\"\n");
        fs::write("/etc/libvirt/qemu.conf", settings)?;
        // A domain cannot migrate between hosts of one UUID.
        let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
        let (uuid, folder) = (uuid.trim(), dir.path().display());
        let settings = format!(
            "host_uuid = \"{uuid}\"\nunix_sock_dir = \"{folder}\"\nauth_unix_rw = \"none\"\n"
        );
        fs::write("/etc/libvirt/libvirtd.conf", settings)?;
        let mut command = Command::new(installed("libvirtd")?);
        let server = Server::start(&mut command, &dir.path().join("libvirtd.log"))?;
        host.wait_for("libvirtd", || Ok(dir.path().join("libvirt-sock").exists()))?;
        Ok(Self { server, dir })
    }

    pub fn uri(&self) -> String {
        let folder = self.dir.path().display();
        format!("qemu+unix:///system?socket={folder}/libvirt-sock")
    }

    pub fn virsh(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("timeout");
        command.args(["300", "virsh", "--quiet", "--connect", &self.uri()]);
        Ok(output(command.args(arguments))?.trim().to_owned())
    }

    /// Runs a command whose last argument is a file of `xml`.
    pub fn virsh_with(&self, arguments: &[&str], xml: &str) -> Result<String> {
        let file = self.dir.path().join("argument.xml");
        fs::write(&file, xml)?;
        self.virsh(&[arguments, &[&file.to_string_lossy()]].concat())
    }

    /// Gives the domain a DIMM in its second cell.
    pub fn attach_dimm(&self, bytes: u64) -> Result<()> {
        let target = format!("<target><size unit='b'>{bytes}</size><node>1</node></target>");
        let xml = format!("<memory model='dimm'>{target}</memory>");
        (self.virsh_with(&["attach-device", "--live", "web"], &xml)).map(drop)
    }

    pub fn finish(self) {
        self.server.finish();
    }
}

/// The lines that make QEMU's user and group, each with its file.
fn accounts() -> [(&'static str, String); 2] {
    let entry = |rest: &str| format!("libvirt-qemu:x:{QEMU_ID}:{rest}\n");
    let user = entry(&format!("{QEMU_ID}::/nonexistent:/bin/false"));
    [("/etc/passwd", user), ("/etc/group", entry(""))]
}

fn bind(ours: &Path, real: &str) -> Result<()> {
    let mut command = Command::new("mount");
    output(command.args(["-n", "-o", "bind"]).arg(ours).arg(real)).map(drop)
}

/// The sample domain `web`, on files of its own.
pub struct Domain {
    pub xml: String,
    memory: u64,
    guest: Guest,
    serial: UnixListener,
    dir: TempDir,
}

impl Domain {
    /// An emulated Linux guest, whose emulator is the `bellows` under test.
    pub fn linux(host: &Host, memory: u64, dram: u64) -> Result<Self> {
        let mut domain = Self::new(Guest::Linux, memory, dram)?;
        let image = bellows_images::default_image()?;
        fs::copy(image.kernel, domain.file("vmlinuz"))?;
        fs::copy(image.initrd, domain.file("initrd.img"))?;
        fs::copy(host.binary(), domain.file("bellows"))?;
        symlink("bellows", domain.file("bellows-qemu"))?;
        domain.change("/usr/bin/bellows-qemu", &domain.file("bellows-qemu"))?;
        domain.change("type='kvm'", "type='qemu'")?;
        let cmdline = format!("memhp_default_state=online {}", linux_cmdline());
        domain.change("console=ttyS0", &cmdline)?;
        Ok(domain)
    }

    /// A bare guest on KVM, whose emulator is the installed one.
    pub fn bare(steps: &str, memory: u64, dram: u64) -> Result<Self> {
        let mut domain = Self::new(Guest::Bare, memory, dram)?;
        fs::copy(bellows_images::bare_image()?, domain.file("vmlinuz"))?;
        let initrd = format!("<initrd>{}</initrd>", domain.file("initrd.img"));
        domain.change(&initrd, "")?;
        domain.change("console=ttyS0", steps)?;
        Ok(domain)
    }

    fn new(guest: Guest, memory: u64, dram: u64) -> Result<Self> {
        let dir = scratch()?;
        let path = dir.path().join("serial");
        let serial = UnixListener::bind(&path)?;
        chown(&path, Some(QEMU_ID), None)?;
        serial.set_nonblocking(true)?;
        let source = format!("<source mode='connect' path='{}'/>", path.display());
        let changes = [
            (">1024<", format!(">{}<", memory / MIB)),
            ("'256M'", format!("'{}M'", dram / MIB)),
            ("/var/lib/libvirt/boot", dir.path().display().to_string()),
            (
                "<serial type='pty'/>",
                format!("<serial type='unix'>{source}</serial>"),
            ),
        ];
        let mut domain = Self {
            xml: SAMPLE.to_owned(),
            memory,
            guest,
            serial,
            dir,
        };
        for (from, to) in changes {
            domain.change(from, &to)?;
        }
        Ok(domain)
    }

    pub fn change(&mut self, from: &str, to: &str) -> Result<()> {
        ensure!(self.xml.contains(from), "the domain has no {from}");
        self.xml = self.xml.replace(from, to);
        Ok(())
    }

    /// Gives it the balloon that libvirt would, which Bellows never inflates.
    pub fn use_default_balloon(&mut self) -> Result<()> {
        self.change(" autodeflate='on' freePageReporting='on'", "")
    }

    /// Splits its memory between two NUMA cells, and leaves room for DIMMs.
    pub fn make_numa(&mut self) -> Result<()> {
        let half = self.memory / 2;
        let cells = [0, 1].map(|n| format!("<cell id='{n}' cpus='{n}' memory='{half}' unit='b'/>"));
        let numa = format!(
            "<vcpu>2</vcpu><maxMemory slots='4' unit='GiB'>4</maxMemory>\
             <cpu><numa>{}</numa></cpu>",
            cells.concat()
        );
        self.change("<vcpu>1</vcpu>", &numa)
    }

    /// Adds an empty disk that bypasses the host's cache. libvirt leaves its owner alone, as it
    /// would on storage that hosts share.
    pub fn add_direct_disk(&mut self, bytes: u64) -> Result<PathBuf> {
        let path = self.file("disk.raw");
        File::create(&path)?.set_len(bytes)?;
        chown(&path, Some(QEMU_ID), Some(QEMU_ID))?;
        let disk = format!(
            "<disk type='file'><driver name='qemu' type='raw' cache='none'/>\
             <source file='{path}'><seclabel model='dac' relabel='no'/></source>\
             <target dev='vda' bus='virtio'/></disk></devices>"
        );
        self.change("</devices>", &disk)?;
        Ok(path.into())
    }

    /// Has libvirt's virtiofsd serve a new folder, under the tag `shared`.
    pub fn share_folder(&mut self) -> Result<PathBuf> {
        let (folder, program) = (self.file("shared"), installed("virtiofsd")?);
        fs::create_dir(&folder)?;
        let device = format!(
            "<filesystem type='mount'><driver type='virtiofs'/><binary path='{}'/>\
             <source dir='{folder}'/><target dir='shared'/></filesystem></devices>\
             <memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>",
            program.display()
        );
        self.change("</devices>", &device)?;
        Ok(folder.into())
    }

    /// A path in its folder.
    pub fn file(&self, name: &str) -> String {
        self.dir.path().join(name).to_string_lossy().into_owned()
    }

    /// The URI of a socket that QEMU may make.
    pub fn socket_for_qemu(&self, name: &str) -> Result<String> {
        let folder = self.file(name);
        fs::create_dir(&folder)?;
        chown(&folder, Some(QEMU_ID), Some(QEMU_ID))?;
        Ok(format!("unix://{folder}/socket"))
    }

    /// Follows the QEMU that `start` brings to `daemon`. It is metered before the guest's memory
    /// is there.
    pub fn follow<'a>(
        &self,
        daemon: &'a Daemon<'a>,
        start: impl FnOnce() -> Result<String> + Send,
    ) -> Result<Vm<Tenant<'a>>> {
        thread::scope(|scope| {
            let start = scope.spawn(start);
            let mut console = None;
            let awaited = daemon.wait_for("QEMU to open its serial port", || {
                let is_last_chance = start.is_finished();
                console = self.serial.accept().ok();
                Ok(is_last_chance || console.is_some())
            });
            // A QEMU that fails to start never comes to the daemon, or does not stay.
            let awaited = awaited.and_then(|()| {
                daemon.wait_for("the wrapped VM", || {
                    let vm = daemon.api().get("/v1/vms/web");
                    Ok(start.is_finished() || vm.is_ok_and(|vm| vm["pager_pid"].is_u64()))
                })
            });
            let vm = awaited.and_then(|()| {
                let (console, _) = console.context("QEMU did not open its serial port")?;
                daemon.api().get("/v1/vms/web")?;
                daemon.follow("web", File::from(OwnedFd::from(console)), self.guest)
            });
            start.join().expect("it does not panic").and(vm)
        })
    }
}

/// Destroys the domain, and waits for its DRAM to be for sale again.
pub fn destroy(libvirtd: &Libvirtd, daemon: &Daemon) -> Result<()> {
    libvirtd.virsh(&["destroy", "web"])?;
    await_departure(daemon)
}

pub fn await_departure(daemon: &Daemon) -> Result<()> {
    daemon.wait_for("the VM to leave", || {
        Ok(daemon.api().get("/v1/vms")? == json!([]))
    })
}
