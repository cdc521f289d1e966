//! Workload pages in a file or block device, through the page cache.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::slice::{from_mut, from_raw_parts_mut};

use bellows_workload::{FileSpec, Header, Length, PAGE_BYTES, Page, Place};

use crate::meter::{Failure, Meter};

const BUFFER_BYTES: usize = 256 << 10;

pub fn write(spec: FileSpec<'_>, seed: u64, meter: &Meter) -> Result<File, Failure> {
    let failed = |e| Failure::Error(format!("cannot write {}: {e}", spec.path));
    let file = File::create(spec.path).map_err(failed)?;
    meter.in_threads([&file], |file| {
        let mut writer = BufWriter::with_capacity(BUFFER_BYTES, file);
        let mut page = [0; PAGE_BYTES / 8];
        meter.repeat(Length::Passes(1), spec.pages as u64, |number| {
            header(spec, seed, number).write(&mut page);
            writer.write_all(bytes(from_mut(&mut page))).map_err(failed)
        })?;
        writer
            .flush()
            .and_then(|()| file.sync_all())
            .map_err(failed)
    })?;
    Ok(file)
}

pub fn verify(
    spec: FileSpec<'_>,
    length: Length,
    seed: u64,
    meter: &Meter,
) -> Result<File, Failure> {
    let failed = |e: io::Error| match e.kind() {
        io::ErrorKind::UnexpectedEof => {
            format!(
                "{} is shorter than {} bytes",
                spec.path,
                spec.pages * PAGE_BYTES
            )
        }
        _ => format!("cannot read {}: {e}", spec.path),
    };
    let file = File::open(spec.path).map_err(failed)?;
    meter.in_threads([&file], |file| {
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
        let mut page = [0; PAGE_BYTES / 8];
        meter.repeat(length, spec.pages as u64, |count| {
            let number = count % spec.pages as u64;
            if number == 0 {
                reader.rewind().map_err(failed)?;
            }
            reader
                .read_exact(bytes(from_mut(&mut page)))
                .map_err(failed)?;
            Ok(header(spec, seed, number).check(&page)?)
        })
    })?;
    Ok(file)
}

fn header(spec: FileSpec<'_>, seed: u64, page: u64) -> Header {
    Header {
        place: Place::File,
        seed,
        page,
        version: 0,
        data: spec.data,
    }
}

pub fn bytes(pages: &mut [Page]) -> &mut [u8] {
    // SAFETY: a page is `PAGE_BYTES` of plain integers, so any bytes are valid in either view.
    unsafe { from_raw_parts_mut(pages.as_mut_ptr().cast(), size_of_val(pages)) }
}
