//! The built-in VMM without Bellows' pager: what benchmarks compare against.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellows_microvm::{Config, Control, Disk, Launch, Wanted};
use bellows_workload::Event;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl, openat};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};

use crate::lines::Lines;
use crate::link::Link;
use crate::vm::Guest;
use crate::{Host, PAGE, PAGE_LEN, Status, Vm, for_each_page, programs};

// The kernel's structures are all 64-bit words.
nix::ioctl_readwrite!(uffdio_api, 0xaa, 0x3f, [u64; 3]);
nix::ioctl_readwrite!(uffdio_register, 0xaa, 0x00, [u64; 4]);
nix::ioctl_readwrite!(uffdio_copy, 0xaa, 0x03, [u64; 5]);

const POLL: Duration = Duration::from_millis(10);

/// A bare guest that has yet to boot on the built-in VMM alone.
#[derive(Default)]
pub struct Baseline {
    /// What the guest sees. The bare handler serves under 3 GiB.
    pub memory: u64,
    /// What it loads pages from, directly.
    pub disk: PathBuf,
    /// Whether its RAM is in 2 MiB pages from its first touch.
    pub huge_pages: bool,
    /// The folder of the cgroup to run in.
    pub cgroup: Option<PathBuf>,
}

/// A running [`Baseline`]. Dropping it kills its VMM.
pub struct Unpaged {
    vmm: Child,
    control: Control,
    ram: File,
    /// Until the bare handler takes it.
    userfaultfd: Option<OwnedFd>,
    /// Guest RAM as it was last paged out.
    copy: Arc<RwLock<Vec<u8>>>,
    faults: Arc<AtomicU64>,
    keyboard: UnixStream,
    console: Lines,
    _agent: UnixStream,
    deadline: Instant,
}

impl Baseline {
    /// Boots the guest, and returns at the first `wait` of its `steps`.
    pub fn boot(self, host: &Host, steps: &str) -> Result<Vm<Unpaged>> {
        host.require_vmm()?;
        let ram = File::from(match self.huge_pages {
            true => file_on_huge_pages().context("cannot make a tmpfs with huge pages")?,
            false => memfd_create("baseline", MFdFlags::MFD_CLOEXEC)?,
        });
        ram.set_len(self.memory)?;
        let ((keyboard, serial), (agent, agent_port)) = (UnixStream::pair()?, UnixStream::pair()?);
        let config = Config {
            ram: ram.try_clone()?.into(),
            cpus: 1,
            kernel: bellows_images::bare_image()?,
            initrd: None,
            cmdline: steps.to_owned(),
            disks: vec![Disk {
                path: self.disk,
                read_only: true,
            }],
            net: None,
            serial_input: serial.try_clone()?.into(),
            serial_output: serial.into(),
            agent: agent_port.into(),
        };
        let mut launch = Launch::prepare_direct(Command::new(host.binary()), config, &[0])?;
        if let Some(cgroup) = &self.cgroup {
            join(&mut launch.command, cgroup)?;
        }
        let vmm = programs::spawn_tied(&mut launch.command)?;
        drop(launch.inherited);
        let mut run = Unpaged {
            vmm,
            userfaultfd: Some(launch.control.wait_until_ready()?),
            control: launch.control,
            ram,
            copy: Arc::default(),
            faults: Arc::default(),
            console: Lines::follow(keyboard.try_clone()?),
            keyboard,
            _agent: agent,
            deadline: Instant::now() + host.timeout(),
        };
        run.set_running(true)?;
        let mut vm = Vm::booted(run, Guest::Bare)?;
        vm.await_event(Event::Waiting)?;
        Ok(vm)
    }
}

/// A file on a tmpfs that is mounted nowhere, so that the host stays as it is.
fn file_on_huge_pages() -> Result<OwnedFd> {
    let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&tmpfs, "huge", "always")?;
    fsconfig_set_string(&tmpfs, "size", "0")?;
    fsconfig_create(&tmpfs)?;
    let root = fsmount(
        &tmpfs,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::empty(),
    )?;
    let flags = OFlag::O_TMPFILE | OFlag::O_RDWR | OFlag::O_CLOEXEC;
    Ok(openat(root, ".", flags, Mode::S_IRWXU)?)
}

/// Has a command join `cgroup`.
fn join(command: &mut Command, cgroup: &Path) -> Result<()> {
    let mut members = File::options()
        .write(true)
        .open(cgroup.join("cgroup.procs"))?;
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || members.write_all(b"0")) };
    Ok(())
}

impl Unpaged {
    fn set_running(&mut self, running: bool) -> Result<()> {
        let wanted = Wanted {
            running,
            balloon_bytes: 0,
        };
        while self.control.poll(wanted)?.running != running {
            self.keep_waiting("the vCPU to stop or start")?;
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Where the VMM has mapped guest RAM.
    fn ram_address(&self) -> Result<u64> {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.vmm.id()))?;
        let line = maps.lines().find(|line| line.contains("/memfd:baseline"));
        let (start, _) = line
            .and_then(|line| line.split_once('-'))
            .context("the VMM has no RAM")?;
        Ok(u64::from_str_radix(start, 16)?)
    }

    /// Starts the least that a pager can be: one read and one copy of one page for each fault.
    fn start_handler(&self, userfaultfd: OwnedFd, bytes: u64) -> Result<()> {
        let (start, fd) = (self.ram_address()?, userfaultfd.as_raw_fd());
        fcntl(&userfaultfd, FcntlArg::F_SETFL(OFlag::empty()))?;
        // SAFETY: the arrays have the layouts of `uffdio_api` and `uffdio_register`, and the
        // addresses are the VMM's.
        unsafe {
            uffdio_api(fd, &mut [0xaa, 0, 0])?;
            uffdio_register(fd, &mut [start, bytes, 1, 0])?;
        }
        let (mut faults, copy) = (File::from(userfaultfd), Arc::downgrade(&self.copy));
        let count = Arc::clone(&self.faults);
        // Nothing ends the last read, so the thread must not keep the copy alive.
        thread::spawn(move || {
            let mut message = [0; 32];
            while let (Ok(()), Some(copy)) = (faults.read_exact(&mut message), copy.upgrade()) {
                let address = u64::from_ne_bytes(message.as_chunks().0[2]) / PAGE * PAGE;
                count.fetch_add(1, Ordering::Relaxed);
                let copy = copy.read().expect("paging out does not panic");
                let offset = usize::try_from(address - start).expect("guest RAM is mapped");
                let page = &copy[offset..][..PAGE_LEN];
                // SAFETY: the array has the layout of `uffdio_copy`, and `page` is a page long.
                let _ =
                    unsafe { uffdio_copy(fd, &mut [address, page.as_ptr() as u64, PAGE, 0, 0]) };
            }
        });
        Ok(())
    }
}

impl Vm<Unpaged> {
    /// How many faults the bare handler has served.
    pub fn faults(&self) -> u64 {
        self.run.faults.load(Ordering::Relaxed)
    }

    /// Moves all of guest RAM to a plain copy, from which a bare handler serves it.
    pub fn page_out(&mut self) -> Result<()> {
        let run = &mut self.run;
        run.set_running(false)?;
        let bytes = run.ram.metadata()?.size();
        let mut copy = run.copy.write().expect("the handler does not panic");
        copy.resize(bytes.try_into()?, 0);
        for_each_page(&run.ram, |offset, _: &mut [u8; 0]| {
            Ok(run
                .ram
                .read_exact_at(&mut copy[usize::try_from(offset)?..][..PAGE_LEN], offset)?)
        })?;
        drop(copy);
        if let Some(userfaultfd) = run.userfaultfd.take() {
            run.start_handler(userfaultfd, bytes)?;
        }
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(&run.ram, punch, 0, bytes.cast_signed())?;
        run.set_running(true)
    }
}

impl Link for Unpaged {
    fn keep_waiting(&mut self, awaited: &str) -> Result<()> {
        if let Some(exit) = self.vmm.try_wait()? {
            bail!("the VMM ended ({exit}) before {awaited}");
        }
        ensure!(
            Instant::now() < self.deadline,
            "timed out waiting for {awaited}"
        );
        Ok(())
    }

    fn next_line(&mut self, awaited: &str) -> Result<String> {
        loop {
            if let Some(line) = self.console.next(20 * POLL) {
                return Ok(line);
            }
            self.keep_waiting(awaited)?;
        }
    }

    fn send(&mut self, line: &str) -> Result<()> {
        writeln!(self.keyboard, "{line}").context("cannot write to the console")
    }

    fn status(&mut self) -> Result<Status> {
        bail!("a VM without a pager has no status")
    }
}

impl Drop for Unpaged {
    fn drop(&mut self) {
        let _ = self.vmm.kill();
        let _ = self.vmm.wait();
    }
}
