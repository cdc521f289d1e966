//! Whether this host can keep guest RAM on huge pages, and which pages are parts of one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use bellows_policy::{FRAME_PAGES, PAGE_BYTES};
use bellows_process::huge;
use memmap2::MmapRaw;
use procfs_core::process::Status;
use procfs_core::{FromRead, PhysicalPageFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::ram::sealed_memfd;
use super::uffd::{HostRange, Uffd};
use crate::error::{During, Error, Result};
use crate::units::narrow;

pub(crate) const FRAME_BYTES: u64 = FRAME_PAGES as u64 * PAGE_BYTES;

/// Succeeds if this host lets a pager make huge pages of guest RAM, and else says why not. A VMM that
/// is to have them must be [allowed](huge::allow) to, and its pager needs the pin test.
pub fn huge_pages() -> Result<()> {
    static KERNEL: OnceLock<Result<(), String>> = OnceLock::new();
    let refuse = |why: String| Err(Error::Refused(why));
    if huge::setting("enabled").during("read the host's settings for huge pages")? == "never" {
        return refuse("the host has turned transparent huge pages off".to_owned());
    }
    if let Some((file, value)) = huge::shared_memory_override() {
        return refuse(format!("{file} is {value}, and they need it to be never"));
    }
    if !are_allowed_for(std::process::id()) {
        return refuse("whatever started Bellows has turned them off for it".to_owned());
    }
    let tried = KERNEL.get_or_init(|| try_kernel().map_err(|why| why.to_string()));
    tried.clone().or_else(refuse)
}

/// Whether a process may have huge pages at all.
pub(crate) fn are_allowed_for(pid: u32) -> bool {
    Status::from_file(format!("/proc/{pid}/status")).is_ok_and(|it| it.thp_enabled == Some(true))
}

/// A host whose settings change later may make huge pages unasked. It must then leave a frame with an
/// evicted page alone.
fn try_kernel() -> Result<()> {
    let file = sealed_memfd("huge-test", FRAME_BYTES).during("create a frame to test")?;
    file.write_all_at(&[1], 0).during("fill a page to test")?;
    let room = memmap2::MmapMut::map_anon(narrow(2 * FRAME_BYTES));
    let room = MmapRaw::from(room.during("map a frame to test")?);
    let start = (room.as_ptr() as u64).next_multiple_of(FRAME_BYTES);
    let (access, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::SHARED | MapFlags::FIXED,
    );
    // SAFETY: it replaces a part of `room`, which nothing borrows, and is unmapped with that.
    unsafe {
        mmap(
            start as *mut _,
            narrow(FRAME_BYTES),
            access,
            flags,
            &file,
            0,
        )
    }
    .during("map a frame to test")?;
    let (uffd, len) = (Uffd::for_own_mappings(), FRAME_BYTES);
    let (uffd, frame) = (
        uffd.during("create a userfaultfd")?,
        HostRange { start, len },
    );
    // SAFETY: the frame is mapped, and keeps its contents.
    let collapse = || unsafe { libc::madvise(start as *mut _, narrow(len), libc::MADV_COLLAPSE) };
    uffd.register(frame).during("register a frame to test")?;
    collapse();
    if rustix::fs::fstat(&file)
        .during("measure a frame")?
        .st_blocks
        > 8
    {
        let why = "this kernel would fill evicted pages with zeros; Linux 6.4 or later does not";
        return Err(Error::Refused(why.to_owned()));
    }
    uffd.unregister(frame)
        .during("unregister a frame to test")?;
    match nix::Error::result(collapse()) {
        // The host has none to give just now.
        Ok(_) | Err(nix::Error::ENOMEM | nix::Error::EAGAIN | nix::Error::EBUSY) => Ok(()),
        Err(cause) => Err(cause).during("make a huge page with MADV_COLLAPSE"),
    }
}

/// The kernel's flags for each page of the host's memory. Only root may open them.
pub(crate) struct PageFlags(File);

impl PageFlags {
    pub fn open() -> io::Result<Self> {
        File::open("/proc/kpageflags").map(Self)
    }

    /// Whether the page of this number is part of a larger one, of any size.
    pub fn is_compound(&self, number: u64) -> io::Result<bool> {
        let mut flags = [0; 8];
        self.0.read_exact_at(&mut flags, number * 8)?;
        let compound = PhysicalPageFlags::COMPOUND_HEAD | PhysicalPageFlags::COMPOUND_TAIL;
        Ok(u64::from_ne_bytes(flags) & compound.bits() != 0)
    }
}
