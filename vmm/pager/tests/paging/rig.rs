//! A stand-in VMM: this process maps guest RAM, and a real pager process serves it.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bellows_pager::{AddressSpace, BlockStatus, GuestMemory, Pager, VmOptions, VmUsage};
use bellows_policy::Objectives;
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::resource::{Resource, setrlimit};
use rustix::mm::{MapFlags, ProtFlags, mmap};

pub const MIB: u64 = 1 << 20;
pub const PAGES_PER_MIB: u32 = 256;
const WORDS: usize = 512;

pub fn userfaultfd() -> std::io::Result<OwnedFd> {
    // SAFETY: the call takes only flags.
    let fd = nix::errno::Errno::result(unsafe {
        libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC)
    })?;
    // SAFETY: it succeeded, so nothing else owns the descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd.try_into().unwrap()) })
}

/// What a page holds: a function of its number and this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Zero,
    Text(u32),
    Noise(u32),
}

impl Data {
    pub fn word(self, page: u32, index: usize) -> u64 {
        let hash = |version: u32, index: usize| {
            fastrand::Rng::with_seed(
                u64::from(version) << 40 ^ u64::from(page) << 10 ^ index as u64,
            )
            .u64(..)
        };
        match self {
            Self::Zero => 0,
            Self::Text(version) => hash(version, index % 96),
            Self::Noise(version) => hash(version, index),
        }
    }
}

pub fn words(map: &MmapRaw, page: u32) -> &[AtomicU64] {
    assert!((page as usize) < map.len() / 4096);
    // SAFETY: the page lies in the mapping, which is borrowed for as long.
    unsafe { std::slice::from_raw_parts(map.as_ptr().add(page as usize * 4096).cast(), WORDS) }
}

/// A kernel that has huge pages for anonymous memory puts that where they fit.
fn map_aligned(file: &File) -> MmapRaw {
    let len = file.metadata().unwrap().len().try_into().unwrap();
    let map = MmapRaw::from(
        MmapOptions::new()
            .len(len)
            .no_reserve_swap()
            .map_anon()
            .unwrap(),
    );
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: it replaces a mapping that nothing has borrowed yet.
    unsafe { mmap(map.as_mut_ptr().cast(), len, access, flags, file, 0) }.unwrap();
    map
}

pub struct Vm {
    pub name: &'static str,
    pub memory: GuestMemory,
    space: AddressSpace,
    pub map: MmapRaw,
    pub options: VmOptions,
}

impl Vm {
    pub fn new(name: &'static str, mib: u64) -> Self {
        let memory =
            GuestMemory::create(name, mib * MIB, env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();
        let map = map_aligned(memory.ram());
        let space = AddressSpace::new(std::process::id(), userfaultfd().unwrap()).unwrap();
        Self {
            name,
            memory,
            space,
            map,
            options: VmOptions::default(),
        }
    }

    pub fn attach(&self, pager: &mut Pager) {
        self.try_attach(pager).unwrap();
    }

    pub fn try_attach(&self, pager: &mut Pager) -> Result<(), bellows_pager::Error> {
        pager.attach(self.name, &self.memory, &self.space, self.options)
    }

    pub fn words(&self, page: u32) -> &[AtomicU64] {
        words(&self.map, page)
    }

    pub fn write(&self, page: u32, data: Data) {
        self.words(page)
            .iter()
            .enumerate()
            .for_each(|(index, word)| word.store(data.word(page, index), Relaxed));
    }

    pub fn holds(&self, page: u32, data: Data) -> bool {
        self.words(page)
            .iter()
            .enumerate()
            .all(|(index, word)| word.load(Relaxed) == data.word(page, index))
    }

    pub fn fill(&self, pages: Range<u32>, data: Data) {
        pages.for_each(|page| self.write(page, data));
    }

    #[track_caller]
    pub fn verify(&self, pages: Range<u32>, data: Data) {
        for page in pages {
            assert!(self.holds(page, data), "page {page} does not hold {data:?}");
        }
    }

    /// What the built-in VMM's balloon does. A stock VMM leaves out the second punch.
    pub fn discard(&self, pages: Range<u32>) {
        self.punch(pages.clone());
        self.announce_discard(pages.clone());
        self.punch(pages);
    }

    pub fn punch(&self, pages: Range<u32>) {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(
            self.memory.ram(),
            flags,
            i64::from(pages.start) * 4096,
            i64::from(pages.end - pages.start) * 4096,
        )
        .unwrap();
    }

    /// The remove event alone.
    pub fn announce_discard(&self, pages: Range<u32>) {
        // SAFETY: the mapping is only ever reached through atomics.
        unsafe {
            self.map.unchecked_advise_range(
                UncheckedAdvice::DontNeed,
                pages.start as usize * 4096,
                pages.len() * 4096,
            )
        }
        .unwrap();
    }

    /// How many of `pages`, which hold no zeros, are in the RAM file.
    pub fn resident(&self, pages: Range<u32>) -> usize {
        let present = |page: &u32| {
            let mut word = [0; 8];
            self.memory
                .ram()
                .read_exact_at(&mut word, u64::from(*page) * 4096)
                .unwrap();
            word != [0; 8]
        };
        pages.filter(present).count()
    }

    /// The lowest page that is not in the RAM file. Which pages leave depends on timing.
    pub fn first_away(&self) -> u32 {
        (0..)
            .find(|&page| self.resident(page..page + 1) == 0)
            .unwrap()
    }
}

pub fn spawn_pager(dram_mib: u64) -> Pager {
    Pager::spawn(
        Command::new("/proc/self/exe"),
        Objectives::new(dram_mib * MIB),
    )
    .unwrap()
}

/// A pager whose calls go wrong as `failures` says, in the syntax of the `fail` crate.
pub fn troubled_pager(dram_mib: u64, failures: &str) -> Pager {
    let mut command = Command::new("/proc/self/exe");
    command.env("FAILPOINTS", failures);
    Pager::spawn(command, Objectives::new(dram_mib * MIB)).unwrap()
}

/// Has a pager use its couriers as it does on a host with many cores.
pub fn use_couriers(pager: &mut Pager) -> Result<(), bellows_pager::Error> {
    pager.offload_to(&nix::sched::sched_getaffinity(nix::unistd::Pid::this()).unwrap())
}

/// Makes the pager's writes fail beyond `limit` bytes of any file on disk.
pub fn limit_spill(pager: &Pager, limit: u64) {
    let limits = libc::rlimit {
        rlim_cur: limit,
        rlim_max: libc::RLIM_INFINITY,
    };
    let pid = pager.pid().cast_signed();
    // SAFETY: the kernel only reads `limits`.
    let result = unsafe { libc::prlimit(pid, libc::RLIMIT_FSIZE, &limits, std::ptr::null_mut()) };
    assert_eq!(result, 0);
}

/// A pager that may not unmap pages, so that it falls back to write tracking.
pub fn spawn_unprivileged_pager(dram_mib: u64) -> Pager {
    const CAP_SYS_NICE: libc::c_ulong = 23;
    let mut command = Command::new("/proc/self/exe");
    // SAFETY: both are plain system calls, safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_NICE);
            Ok(setrlimit(Resource::RLIMIT_CORE, 0, 0)?)
        })
    };
    Pager::spawn(command, Objectives::new(dram_mib * MIB)).unwrap()
}

/// The pager's open files whose names contain `part`.
pub fn pager_files(pager: &Pager, part: &str) -> Vec<File> {
    let entries = std::fs::read_dir(format!("/proc/{}/fd", pager.pid()))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let named = entries.filter(|path| {
        path.read_link()
            .is_ok_and(|target| target.to_string_lossy().contains(part))
    });
    named
        .map(|path| File::options().read(true).write(true).open(path).unwrap())
        .collect()
}

/// What the kernel says that all of the pager's memfds hold.
pub fn kernel_bytes(pager: &Pager) -> u64 {
    pager_files(pager, "memfd:bellows-")
        .iter()
        .map(|file| file.metadata().unwrap().blocks() * 512)
        .sum()
}

#[track_caller]
pub fn wait_for(pager: &mut Pager, what: &str, done: impl Fn(&BlockStatus) -> bool) -> BlockStatus {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let status = pager.status().unwrap();
        if done(&status) {
            return status;
        }
        assert!(
            Instant::now() < deadline,
            "timed out waiting until {what}: {status:#?}"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Whether the block is still, but for pages that have gone to the cold tier.
fn is_still(before: &BlockStatus, now: &BlockStatus) -> bool {
    let change = |figure: fn(&VmUsage) -> u64| {
        let total = |status: &BlockStatus| status.vms.iter().map(figure).sum::<u64>();
        total(before).abs_diff(total(now))
    };
    change(|vm| vm.resident_bytes) == 0
        && change(|vm| vm.used_bytes) <= change(|vm| vm.cold_original_bytes)
}

/// Waits until the pager is still, and checks its books against the kernel's. It does not wait for
/// the cold tier, which can take minutes and on a fast CPU moves between any two samples.
#[track_caller]
pub fn settle(pager: &mut Pager) -> BlockStatus {
    let mut before = None;
    for _ in 0..600 {
        let status = pager.status().unwrap();
        if (before.replace(status.clone())).is_some_and(|before| is_still(&before, &status)) {
            let staging: u64 = status.vms.iter().map(|vm| vm.staging_bytes).sum();
            if status.used_bytes - staging == kernel_bytes(pager) {
                return status;
            }
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    panic!(
        "the kernel counts {} bytes: {:#?}",
        kernel_bytes(pager),
        pager.status()
    );
}
