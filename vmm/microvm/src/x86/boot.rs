//! Putting a kernel into guest RAM with all that it expects to find there.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::elf::{self, Elf, PvhBootCapability};
use linux_loader::loader::{self, BzImage, KernelLoader, bzimage};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::{
    BOOT_INFO, CMDLINE, FIRMWARE_START, KERNEL_START, LOW_RAM_END, PVH_MEMORY_MAP, PVH_MODULES,
    RESET_VECTOR, RSDP, acpi, generation, ports,
};
use crate::launch::Named;

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const LINUX_MAGIC: [u8; 4] = *b"HdrS";
const LINUX_MAGIC_OFFSET: usize = 0x202;
/// The first version of the boot protocol that announces a 64-bit entry point.
const LINUX_PROTOCOL: u16 = 0x20c;
const LINUX_ENTRY_64_OFFSET: u64 = 0x200;
const PVH_MAGIC: u32 = 0x336e_c578;
const ELF_MACHINE_OFFSET: usize = 18;

/// What the guest boots. The files stay open, and are read again at each reboot.
pub(crate) struct Payload {
    pub kernel: Named<File>,
    pub initrd: Option<Named<File>>,
    pub cmdline: String,
}

/// Where and how the first vCPU starts.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Entry {
    /// In 32-bit protected mode.
    Pvh(u64),
    /// In long mode, by Linux's boot protocol.
    Linux(u64),
}

struct Kernel {
    entry: Entry,
    /// The end of the memory that it needs to start.
    end: u64,
    header: setup_header,
}

pub(crate) fn load(
    memory: &GuestMemoryMmap,
    payload: &mut Payload,
    cpus: u8,
    virtio_devices: usize,
) -> Result<Entry> {
    let low_end = (memory.last_addr().0 + 1).min(LOW_RAM_END);
    let Named { file, name } = &mut payload.kernel;
    let kernel =
        load_kernel(memory, file, low_end).with_context(|| format!("cannot boot {name}"))?;
    let (length, limit) = (payload.cmdline.len(), kernel.header.cmdline_size);
    ensure!(
        length <= limit as usize,
        "the kernel command line has {length} bytes, and {name} reads only {limit}"
    );
    let room = kernel.end..low_end.min(u64::from(kernel.header.initrd_addr_max) + 1);
    let initrd = match &mut payload.initrd {
        Some(Named { file, name }) => {
            load_initrd(memory, file, room).with_context(|| format!("cannot load {name}"))?
        }
        None => 0..0,
    };
    let cmdline = [payload.cmdline.as_bytes(), &[0]].concat();
    memory.write_slice(&cmdline, GuestAddress(CMDLINE))?;
    memory.write_slice(&acpi::tables(cpus, virtio_devices), GuestAddress(RSDP))?;
    memory.write_slice(&ports::RESET_CODE, GuestAddress(RESET_VECTOR))?;
    generation::write_new(memory)?;
    match kernel.entry {
        Entry::Pvh(_) => write_start_info(memory, initrd)?,
        Entry::Linux(_) => write_boot_params(memory, kernel.header, initrd)?,
    }
    Ok(kernel.entry)
}

fn load_kernel(memory: &GuestMemoryMmap, file: &mut File, low_end: u64) -> Result<Kernel> {
    let mut start = [0; 1024];
    file.read_at(&mut start, 0)?;
    let loaded = if start.starts_with(b"\x7fELF") {
        let is_x86_64 = start[ELF_MACHINE_OFFSET..].starts_with(&libc::EM_X86_64.to_le_bytes());
        ensure!(is_x86_64, "it is an ELF file, but not for x86-64");
        Elf::load(memory, None, file, None)
    } else if start[LINUX_MAGIC_OFFSET..].starts_with(&LINUX_MAGIC) {
        BzImage::load(memory, Some(GuestAddress(KERNEL_START)), file, None)
    } else {
        bail!("it is neither a bzImage nor an ELF file");
    };
    let loaded = loaded.map_err(|error| match error {
        loader::Error::Elf(elf::Error::ReadKernelImage)
        | loader::Error::Bzimage(bzimage::Error::ReadBzImageCompressedKernel) => anyhow!(
            "it is cut short, or does not fit in {} MiB of memory",
            low_end >> 20
        ),
        other => anyhow!("it is damaged ({other:?})"),
    })?;
    let kernel = if let Some(header) = loaded.setup_header {
        ensure!(
            header.version >= LINUX_PROTOCOL && header.xloadflags & 1 != 0,
            "it has no 64-bit entry point"
        );
        ensure!(
            loaded.kernel_end - KERNEL_START + 16 > u64::from(header.syssize) * 16,
            "it is cut short"
        );
        let unpacked_at = { header.pref_address }.max(KERNEL_START);
        let end = unpacked_at.saturating_add(header.init_size.into());
        Kernel {
            entry: Entry::Linux(KERNEL_START + LINUX_ENTRY_64_OFFSET),
            end: end.max(loaded.kernel_end),
            header,
        }
    } else {
        let entry = match loaded.pvh_boot_cap {
            PvhBootCapability::PvhEntryPresent(address) => Entry::Pvh(address.0),
            _ => Entry::Linux(loaded.kernel_load.0),
        };
        let (Entry::Pvh(address) | Entry::Linux(address)) = entry;
        ensure!(
            (KERNEL_START..loaded.kernel_end).contains(&address),
            "its entry point {address:#x} is below 1 MiB or outside its code, so it is no kernel"
        );
        let header = setup_header {
            boot_flag: 0xaa55,
            header: u32::from_le_bytes(LINUX_MAGIC),
            version: LINUX_PROTOCOL,
            kernel_alignment: 16 << 20,
            cmdline_size: super::MAX_CMDLINE_BYTES.try_into()?,
            initrd_addr_max: u32::MAX,
            ..Default::default()
        };
        let end = loaded.kernel_end;
        Kernel { entry, end, header }
    };
    ensure!(
        kernel.end <= low_end,
        "it needs {} MiB of memory to start, and the guest has {} MiB",
        kernel.end.div_ceil(1 << 20),
        low_end >> 20
    );
    Ok(kernel)
}

/// Loads the initrd at the top of `room`.
fn load_initrd(memory: &GuestMemoryMmap, file: &mut File, room: Range<u64>) -> Result<Range<u64>> {
    let bytes = file.seek(SeekFrom::End(0))?;
    let start = room.end.saturating_sub(bytes) & !0xfff;
    ensure!(
        start >= room.start,
        "it takes {} MiB, and only {} MiB of the guest's memory can hold it beside the kernel",
        bytes.div_ceil(1 << 20),
        room.end.saturating_sub(room.start) >> 20
    );
    file.rewind()?;
    // One read returns less than 2 GiB.
    for address in (start..start + bytes).step_by(1 << 30) {
        let length = (start + bytes - address).min(1 << 30) as usize;
        memory.read_exact_volatile_from(GuestAddress(address), file, length)?;
    }
    Ok(start..start + bytes)
}

/// Each range's address, size and E820 type.
fn memory_map(memory: &GuestMemoryMmap) -> Vec<(u64, u64, u32)> {
    let mut map = vec![
        (0, FIRMWARE_START, E820_RAM),
        (FIRMWARE_START, KERNEL_START - FIRMWARE_START, E820_RESERVED),
    ];
    map.extend(memory.iter().map(|region| {
        let start = region.start_addr().0.max(KERNEL_START);
        (start, region.last_addr().0 + 1 - start, E820_RAM)
    }));
    map
}

fn write_boot_params(
    memory: &GuestMemoryMmap,
    header: setup_header,
    initrd: Range<u64>,
) -> Result<()> {
    let map = memory_map(memory);
    let mut params = boot_params {
        hdr: setup_header {
            type_of_loader: 0xff,
            cmd_line_ptr: CMDLINE.try_into()?,
            ramdisk_image: initrd.start.try_into()?,
            ramdisk_size: (initrd.end - initrd.start).try_into()?,
            ..header
        },
        acpi_rsdp_addr: RSDP,
        e820_entries: map.len().try_into()?,
        ..Default::default()
    };
    for (index, (addr, size, kind)) in map.into_iter().enumerate() {
        params.e820_table[index] = boot_e820_entry {
            addr,
            size,
            r#type: kind,
        };
    }
    Ok(memory.write_obj(params, GuestAddress(BOOT_INFO))?)
}

fn write_start_info(memory: &GuestMemoryMmap, initrd: Range<u64>) -> Result<()> {
    let map = memory_map(memory);
    let info = hvm_start_info {
        magic: PVH_MAGIC,
        version: 1,
        nr_modules: (!initrd.is_empty()).into(),
        modlist_paddr: PVH_MODULES,
        cmdline_paddr: CMDLINE,
        rsdp_paddr: RSDP,
        memmap_paddr: PVH_MEMORY_MAP,
        memmap_entries: map.len().try_into()?,
        ..Default::default()
    };
    memory.write_obj(info, GuestAddress(BOOT_INFO))?;
    let module = hvm_modlist_entry {
        paddr: initrd.start,
        size: initrd.end - initrd.start,
        ..Default::default()
    };
    memory.write_obj(module, GuestAddress(PVH_MODULES))?;
    let addresses = (PVH_MEMORY_MAP..).step_by(size_of::<hvm_memmap_table_entry>());
    for (address, (addr, size, type_)) in addresses.zip(map) {
        let entry = hvm_memmap_table_entry {
            addr,
            size,
            type_,
            reserved: 0,
        };
        memory.write_obj(entry, GuestAddress(address))?;
    }
    Ok(())
}
