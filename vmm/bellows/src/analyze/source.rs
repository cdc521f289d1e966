//! Finds the memory in a raw image, an ELF core or a running process.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellows_api::{Size, check_file};
use bellows_compressor::{PAGE_SIZE, Page};
use bellows_policy::PAGE_BYTES;
use elf::ElfStream;
use elf::abi::{ELFMAGIC, ET_CORE, PT_LOAD};
use elf::endian::AnyEndian;
use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps, VmFlags};

/// Neighbours are read together, since the cold tier gains from what they have in common.
pub const RUN_PAGES: usize = 64;
pub const RUN_BYTES: u64 = RUN_PAGES as u64 * PAGE_BYTES;

/// Files that hold memory, or might be mistaken for it, in a form that we do not read.
const FOREIGN: [(&[u8], &str); 10] = [
    (b"\x1f\x8b\x08", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"QFI\xfb", "a qcow2 disk"),
    (b"QEVM", "a QEMU migration stream"),
    (b"LibvirtQemudSave", "a saved libvirt domain"),
    (b"KDUMP   ", "a compressed kernel dump"),
    (b"makedumpfile", "a compressed kernel dump"),
    (b"PAGEDU", "a Windows crash dump"),
    (b"EMiL", "a LiME dump"),
];

/// Cuts an extent into runs.
pub fn runs(extent: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let starts = extent.clone().step_by(RUN_PAGES * PAGE_SIZE);
    starts.map(|start| start..extent.end.min(start + RUN_BYTES))
}

pub struct Source {
    pub kind: &'static str,
    file: File,
    /// Where the memory is in the file. Each starts a page, and a last part of one counts as whole.
    pub extents: Vec<Range<u64>>,
    /// Of a process, only pages that this shows in RAM are read.
    pagemap: Option<File>,
}

impl Source {
    /// With `raw`, the file is memory whatever it looks like.
    pub fn file(path: &Path, raw: bool) -> Result<Self> {
        check_file(path, File::options().read(true))?;
        let mut file = File::open(path)?;
        let bytes = file.seek(SeekFrom::End(0))?;
        let mut start = [0; 16];
        let _ = file.read_at(&mut start, 0)?;
        let (kind, extents) = if !raw && start.starts_with(&ELFMAGIC) {
            ("core", core_extents(&file, bytes)?)
        } else {
            if let Some((_, what)) = FOREIGN.iter().find(|(magic, _)| start.starts_with(magic)) {
                ensure!(
                    raw,
                    "it is {what}; give a raw image or an ELF core, or --raw to take it as it is"
                );
            }
            ensure!(
                bytes >= PAGE_BYTES,
                "it has {bytes} bytes, which is less than one page"
            );
            ensure!(
                raw || bytes.is_multiple_of(PAGE_BYTES),
                "it is no ELF core, and its {bytes} bytes are not whole pages, so it is truncated \
                 or not a memory image; --raw takes it as it is"
            );
            ("raw", std::iter::once(0..bytes).collect())
        };
        Ok(Self {
            kind,
            file,
            extents,
            pagemap: None,
        })
    }

    /// The writable memory of a process, in the runs that have a page in RAM.
    pub fn process(pid: u32) -> Result<Self> {
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => anyhow!("there is no such process"),
            io::ErrorKind::PermissionDenied => anyhow!("it takes root to read its memory"),
            _ => error.into(),
        };
        let open = |name| File::open(format!("/proc/{pid}/{name}")).map_err(explain);
        let (file, pagemap) = (open("mem")?, open("pagemap")?);
        let smaps = fs::read(format!("/proc/{pid}/smaps")).map_err(explain)?;
        let mut extents: Vec<Range<u64>> = Vec::new();
        let mappings = MemoryMaps::from_read(String::from_utf8_lossy(&smaps).as_bytes())?;
        for (start, end) in mappings.into_iter().filter(holds_data).map(|it| it.address) {
            for run in runs(&(start..end)) {
                if present(&pagemap, &run)? == 0 {
                    continue;
                }
                match extents.last_mut() {
                    Some(last) if last.end == run.start => last.end = run.end,
                    _ => extents.push(run),
                }
            }
        }
        ensure!(!extents.is_empty(), "it has no memory of its own");
        Ok(Self {
            kind: "process",
            file,
            extents,
            pagemap: Some(pagemap),
        })
    }

    /// Reads a run of an extent. What is not there reads as zeros.
    pub fn read<'a>(&self, run: &Range<u64>, out: &'a mut [Page]) -> Result<&'a [Page]> {
        let len = usize::try_from(run.end - run.start)?;
        let pages = &mut out[..len.div_ceil(PAGE_SIZE)];
        let bytes = pages.as_flattened_mut();
        bytes.fill(0);
        let Some(pagemap) = &self.pagemap else {
            let read = (self.file).read_exact_at(&mut bytes[..len], run.start);
            read.context("it was cut short while it was being read")?;
            return Ok(pages);
        };
        let present = present(pagemap, run)?;
        for (page, at) in pages.iter_mut().zip(0..) {
            if present >> at & 1 == 1 {
                // It may have been unmapped since.
                let _ = self.file.read_at(page, run.start + at * PAGE_BYTES);
            }
        }
        Ok(pages)
    }
}

fn core_extents(file: &File, bytes: u64) -> Result<Vec<Range<u64>>> {
    let elf = ElfStream::<AnyEndian, _>::open_stream(file).map_err(|error| {
        anyhow!("it is an ELF file whose headers are truncated or damaged ({error})")
    })?;
    ensure!(
        elf.ehdr.e_type == ET_CORE,
        "it is an ELF program or library, and not a core"
    );
    let mut segments: Vec<_> = (elf.segments().iter())
        .filter(|segment| segment.p_type == PT_LOAD && segment.p_filesz > 0)
        .map(|segment| segment.p_offset..segment.p_offset.saturating_add(segment.p_filesz))
        .collect();
    match segments.iter().map(|segment| segment.end).max() {
        None => bail!("it is a core with no memory in it"),
        Some(end) => ensure!(
            end <= bytes,
            "it is a truncated core: it has {bytes} bytes, and its headers describe {end} ({})",
            Size(end)
        ),
    }
    // A dump by virtual address names the same bytes many times.
    segments.sort_by_key(|segment| segment.start);
    segments.dedup_by(|next, kept| {
        let overlaps = next.start < kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    Ok(segments)
}

/// Whether a mapping can be written and has pages in RAM, and is no device's.
fn holds_data(mapping: &MemoryMap) -> bool {
    let (sizes, flags) = (&mapping.extension.map, mapping.extension.vm_flags);
    let in_ram = |key| sizes.get(key).is_some_and(|&bytes| bytes > 0);
    (mapping.perms).contains(MMPermissions::READ | MMPermissions::WRITE)
        && ["Rss", "Shared_Hugetlb", "Private_Hugetlb"]
            .into_iter()
            .any(in_ram)
        && !flags.intersects(VmFlags::IO | VmFlags::PF)
}

/// One bit for each page of a run that is in RAM.
fn present(pagemap: &File, run: &Range<u64>) -> Result<u64> {
    let mut entries = [[0; 8]; RUN_PAGES];
    let entries = &mut entries[..usize::try_from(run.end - run.start)? / PAGE_SIZE];
    let read = pagemap.read_exact_at(entries.as_flattened_mut(), run.start / PAGE_BYTES * 8);
    read.context("the process has ended")?;
    let bits = entries.iter().map(|entry| u64::from_ne_bytes(*entry) >> 63);
    Ok(bits.zip(0..).map(|(bit, at)| bit << at).sum())
}
