//! Firecracker boots only an ELF kernel, and distributions ship theirs compressed in a bzImage.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bellows_api::{MIB, Size};
use memmap2::MmapMut;

const MAX_KERNEL_BYTES: u64 = 512 * MIB;

/// The kernel in a bzImage, as a nameless file in `dir`. Any other file is left to Firecracker.
pub fn unpack(path: &Path, dir: &Path) -> Result<Option<File>> {
    let Some(payload) = payload(&File::open(path)?)? else {
        return Ok(None);
    };
    // Its last four bytes are the kernel's length, which only gzip's format has too.
    let (packed, length) = payload
        .split_last_chunk()
        .context("it has no kernel inside")?;
    let length = u32::from_le_bytes(*length).into();
    ensure!(
        length <= MAX_KERNEL_BYTES,
        "it unpacks to more than {}",
        Size(MAX_KERNEL_BYTES)
    );
    let kernel = tempfile::tempfile_in(dir)?;
    rustix::fs::fallocate(&kernel, rustix::fs::FallocateFlags::empty(), 0, length)?;
    // SAFETY: the file has no name, so nothing else can change or shrink it.
    let bytes = &mut unsafe { MmapMut::map_mut(&kernel) }?[..];
    match packed {
        [0x1f, 0x8b, ..] => flate2::read::GzDecoder::new(&payload[..]).read_exact(bytes)?,
        [0xfd, b'7', ..] => lzma_rust2::XzReader::new(packed, false).read_exact(bytes)?,
        [0x02, 0x21, ..] => lz4_flex::frame::FrameDecoder::new(packed).read_exact(bytes)?,
        [0x28, 0xb5, ..] => {
            let unpacked = zstd_safe::decompress(bytes, packed);
            unpacked.map_err(|code| io::Error::other(zstd_safe::get_error_name(code)))?;
        }
        _ => bail!("it is not packed with gzip, lz4, xz or zstd; give its vmlinux instead"),
    }
    Ok(Some(kernel))
}

fn payload(image: &File) -> Result<Option<Vec<u8>>> {
    let mut header = [0; 0x250];
    if image.read_exact_at(&mut header, 0).is_err() || header[0x202..0x206] != *b"HdrS" {
        return Ok(None);
    }
    let word = |at: usize| u32::from_le_bytes(header.as_chunks().0[at / 4]);
    let start = (u64::from(header[0x1f1]) + 1) * 512 + u64::from(word(0x248));
    let length = word(0x24c);
    ensure!(
        start + u64::from(length) <= image.metadata()?.len(),
        "it is cut short"
    );
    let mut payload = vec![0; length as usize];
    image.read_exact_at(&mut payload, start)?;
    Ok(Some(payload))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const KERNEL: &[u8] = b"\x7fELF kernel";

    fn unpacked(payload: &[u8], missing: usize) -> Result<String> {
        let mut image = vec![0; 1024 + 16];
        image[0x1f1] = 1;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        (image[0x248], image[0x24c]) = (16, payload.len().try_into()?);
        image.extend(&payload[..payload.len() - missing]);
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(&image)?;
        let kernel = unpack(file.path(), &std::env::temp_dir())?;
        Ok(io::read_to_string(kernel.context("it is no bzImage")?)?)
    }

    #[test]
    fn each_packing_gives_the_kernel_and_a_damaged_image_its_cause() {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(KERNEL).unwrap();
        let mut zstd = Vec::with_capacity(100);
        zstd_safe::compress(&mut zstd, KERNEL, 1).unwrap();
        let lz4 = [b"\x02\x21\x4c\x18\x0c\0\0\0\xb0", KERNEL].concat();
        let xz =
            b"\xfd\x37\x7a\x58\x5a\x00\x00\x01\x69\x22\xde\x36\x02\x01\x04\x00\x21\x01\x08\x00\
            \xd2\xb9\x74\xcb\x01\x00\x0a\x7f\x45\x4c\x46\x20\x6b\x65\x72\x6e\x65\x6c\x00\x00\
            \xd0\xe2\x37\x8a\x00\x01\x1f\x0b\x3d\x62\x0e\x7a\x90\x42\x99\x0d\x01\x00\x00\x00\
            \x00\x01\x59\x5a";
        let sized = |packed: &[u8]| [packed, &[11, 0, 0, 0]].concat();
        for payload in [gzip.finish().unwrap(), sized(&zstd), sized(&lz4), sized(xz)] {
            assert_eq!(unpacked(&payload, 0).unwrap().as_bytes(), KERNEL);
        }
        for (payload, missing, words) in [
            (sized(&zstd), 1, "cut short"),
            (sized(b"BZh"), 0, "vmlinux"),
        ] {
            let error = unpacked(&payload, missing).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
