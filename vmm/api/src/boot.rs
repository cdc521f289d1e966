//! Whether a VM starts from a kernel, or from its first disk through firmware.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::disk::{Disk, DiskFormat};
use crate::header::start_of;

const SECTOR: usize = 512;
/// A master boot record, a GPT header and 128 partitions.
const TABLE_BYTES: usize = 34 * SECTOR;
const EFI_SYSTEM_PARTITION: [u8; 16] =
    *b"\x28\x73\x2a\xc1\x1f\xf8\xd2\x11\xba\x4b\x00\xa0\xc9\x3e\xc9\x3b";
/// No firmware is larger, and hardly a Linux is smaller.
const MAX_FIRMWARE_BYTES: usize = 8 << 20;

/// What boots a VM's first disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Firmware {
    /// Nothing does: the VM starts from a kernel.
    None,
    /// Whichever the VMM usually has.
    Any,
    /// A PC BIOS.
    Bios,
    /// The host's UEFI firmware for the VMM.
    Uefi,
    /// This file.
    File(PathBuf),
}

const WORDS: [(&str, Firmware); 4] = [
    ("none", Firmware::None),
    ("any", Firmware::Any),
    ("bios", Firmware::Bios),
    ("uefi", Firmware::Uefi),
];

impl<T: AsRef<OsStr>> From<&T> for Firmware {
    fn from(text: &T) -> Self {
        let text = text.as_ref();
        let word = WORDS.into_iter().find(|it| text.eq_ignore_ascii_case(it.0));
        word.map_or_else(|| Self::File(text.into()), |(_, firmware)| firmware)
    }
}

impl Firmware {
    /// As a request spells it.
    pub fn spelled(&self) -> PathBuf {
        match self {
            Self::File(path) => path.clone(),
            _ => (WORDS.iter().filter(|it| it.1 == *self).map(|it| it.0)).collect(),
        }
    }

    /// What a disk asks for by having a boot loader. A qcow2 image is taken to have one.
    pub(crate) fn for_disk(disk: &Disk) -> Self {
        match disk.format {
            Some(DiskFormat::Qcow2) => Self::Any,
            _ => Self::for_table(&start_of(&disk.path, TABLE_BYTES)),
        }
    }

    fn for_table(bytes: &[u8]) -> Self {
        if bytes.len() < TABLE_BYTES || bytes[510..SECTOR] != [0x55, 0xaa] {
            return Self::None;
        }
        let has_code = bytes[..440].iter().any(|byte| *byte != 0);
        let is_active = bytes[446..510].chunks(16).any(|entry| entry[0] == 0x80);
        let has = |kind: &[u8]| bytes[2 * SECTOR..].chunks(128).any(|it| it[..16] == *kind);
        match () {
            // That is the type of GRUB's own partition.
            () if has_code && (is_active || has(b"Hah!IdontNeedEFI")) => Self::Any,
            () if has(&EFI_SYSTEM_PARTITION) => Self::Uefi,
            () => Self::None,
        }
    }
}

/// A file that was given as a kernel, and is firmware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mistaken {
    /// An image of a chip, which no VMM can start as a kernel.
    Rom,
    /// One that starts as a kernel does, and then looks for its disk on PCI.
    Elf,
}

impl Mistaken {
    /// What the file is, if it is firmware.
    pub fn of(kernel: &Path) -> Option<Self> {
        let is_small = (kernel.metadata()).is_ok_and(|it| it.len() <= MAX_FIRMWARE_BYTES as u64);
        is_small.then(|| Self::of_bytes(&start_of(kernel, MAX_FIRMWARE_BYTES)))?
    }

    fn of_bytes(bytes: &[u8]) -> Option<Self> {
        let has = |text: &[u8]| memchr::memmem::find(bytes, text).is_some();
        let reset_vector = bytes.len().checked_sub(16).map(|at| bytes[at]);
        if bytes.starts_with(b"\x7fELF") {
            return (has(b"_FVH") || has(b"BOOTX64")).then_some(Self::Elf);
        }
        let is_linux = bytes.get(0x202..0x206) == Some(b"HdrS");
        // A chip is a whole number of 64 KiB, and the CPU starts with a jump near its end.
        let jumps =
            bytes.len().is_multiple_of(1 << 16) && matches!(reset_vector, Some(0xe9 | 0xea));
        (!is_linux && (jumps || has(b"_FVH"))).then_some(Self::Rom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(length: usize, parts: &[(usize, &[u8])]) -> Vec<u8> {
        let mut bytes = vec![0; length];
        for (at, part) in parts {
            bytes[*at..][..part.len()].copy_from_slice(part);
        }
        bytes
    }

    #[test]
    fn only_a_disk_with_a_boot_loader_asks_for_firmware() {
        let (signed, code) = ((510, &[0x55, 0xaa][..]), (0, &[0xeb, 0x63][..]));
        let (esp, grub) = (
            (1152, &EFI_SYSTEM_PARTITION[..]),
            (1024, &b"Hah!IdontNeedEFI"[..]),
        );
        for (parts, firmware) in [
            (&[][..], Firmware::None),
            (&[signed, (446, &[0x80])], Firmware::None),
            (&[signed, code], Firmware::None),
            (&[signed, code, (462, &[0x80])], Firmware::Any),
            (&[signed, code, grub, esp], Firmware::Any),
            (&[signed, esp], Firmware::Uefi),
        ] {
            assert_eq!(Firmware::for_table(&bytes(TABLE_BYTES, parts)), firmware);
        }
    }

    #[test]
    fn firmware_is_told_from_kernels() {
        let (elf, volume) = ((0, &b"\x7fELF"[..]), (40, &b"_FVH"[..]));
        for (parts, kind) in [
            (&[][..], None),
            (&[elf], None),
            (&[(0x202, &b"HdrS"[..]), volume], None),
            (&[volume], Some(Mistaken::Rom)),
            (&[(0xfff0, &[0xea])], Some(Mistaken::Rom)),
            (&[elf, volume], Some(Mistaken::Elf)),
        ] {
            assert_eq!(Mistaken::of_bytes(&bytes(1 << 16, parts)), kind);
        }
    }

    #[test]
    fn a_word_is_no_file_and_each_survives_spelling() {
        assert_eq!(Firmware::from(&"UEFI"), Firmware::Uefi);
        for text in ["none", "any", "bios", "uefi", "./bios"] {
            assert_eq!(Firmware::from(&text).spelled(), Path::new(text));
        }
    }
}
