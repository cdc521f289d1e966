//! The block device.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_getfl};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vm_memory::GuestMemoryMmap;

use crate::bounce::Bounce;
use crate::buffer::Buffer;
use crate::device::{Backend, Features, Profile, Wait};
use crate::queue::{MAX_SIZE, Queue};
use crate::signals::Signals;
use crate::warn::warn;

const SECTOR_BYTES: u64 = 512;
const SERIAL_BYTES: usize = VIRTIO_BLK_ID_BYTES as usize;

/// A disk backed by a raw image or a host block device.
pub struct Block {
    file: File,
    /// For a file that is open with `O_DIRECT`.
    bounce: Option<Bounce>,
    sectors: u64,
    read_only: bool,
    serial: [u8; SERIAL_BYTES],
    /// A driver that cannot flush counts on every write being durable.
    write_through: bool,
}

impl Block {
    /// Creates a disk of the whole sectors in `file`, with a `serial` of at most 20 bytes.
    ///
    /// If `file` is open with `O_DIRECT`, it must take requests for single sectors of 512 bytes.
    pub fn new(mut file: File, read_only: bool, serial: &str) -> io::Result<Self> {
        let mut padded = [0; SERIAL_BYTES];
        let Some(prefix) = padded.get_mut(..serial.len()) else {
            let message = format!("disk serial {serial:?} is longer than {SERIAL_BYTES} bytes");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        };
        prefix.copy_from_slice(serial.as_bytes());
        let sectors = file.seek(SeekFrom::End(0))? / SECTOR_BYTES;
        Ok(Self {
            bounce: (fcntl_getfl(&file)?.contains(OFlags::DIRECT)).then(Bounce::new),
            file,
            sectors,
            read_only,
            serial: padded,
            write_through: true,
        })
    }

    /// Carries out a request, and returns how many bytes it gave the guest.
    fn execute(
        &mut self,
        memory: &GuestMemoryMmap,
        mut input: Buffer,
        mut output: Buffer,
    ) -> io::Result<usize> {
        let mut header = [0; 16];
        input.get(memory, &mut header)?;
        let header = u128::from_le_bytes(header);
        let (kind, sector) = ((header & 0xffff_ffff) as u32, (header >> 64) as u64);
        match kind {
            VIRTIO_BLK_T_IN if input.is_empty() => {
                let (offset, len, file) = (self.locate(sector, &output)?, output.len(), &self.file);
                match &mut self.bounce {
                    Some(bounce) => bounce.read(memory, output, file, offset)?,
                    None => transfer(offset, output, |rest, at| rest.read_from(memory, file, at))?,
                }
                Ok(len)
            }
            VIRTIO_BLK_T_OUT if self.read_only => Err(ErrorKind::ReadOnlyFilesystem.into()),
            VIRTIO_BLK_T_OUT if output.is_empty() => {
                let (offset, file) = (self.locate(sector, &input)?, &self.file);
                match &mut self.bounce {
                    Some(bounce) => bounce.write(memory, input, file, offset)?,
                    None => transfer(offset, input, |rest, at| rest.write_to(memory, file, at))?,
                }
                if self.write_through {
                    self.file.sync_data()?;
                }
                Ok(0)
            }
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => {
                Err(io::Error::other("a buffer faces the wrong way"))
            }
            VIRTIO_BLK_T_FLUSH if self.read_only => Ok(0),
            VIRTIO_BLK_T_FLUSH => self.file.sync_data().map(|()| 0),
            VIRTIO_BLK_T_GET_ID => output.put(memory, &self.serial).map(|()| SERIAL_BYTES),
            _ => Err(io::Error::new(
                ErrorKind::Unsupported,
                format!("unknown request type {kind}"),
            )),
        }
    }

    /// The offset in the file of a request for `data` at `sector`.
    fn locate(&self, sector: u64, data: &Buffer) -> io::Result<u64> {
        let len = data.len();
        let end = sector.saturating_add(len as u64 / SECTOR_BYTES);
        if end > self.sectors || !(len as u64).is_multiple_of(SECTOR_BYTES) {
            let message =
                format!("{len} bytes at sector {sector} are not whole sectors of the disk");
            return Err(io::Error::other(message));
        }
        Ok(sector * SECTOR_BYTES)
    }
}

/// Repeats `step` on what is left of `data`, with the offset that it has come to.
fn transfer(
    offset: u64,
    mut data: Buffer,
    step: impl Fn(&Buffer, Option<i64>) -> io::Result<usize>,
) -> io::Result<()> {
    let end = offset + data.len() as u64;
    while !data.is_empty() {
        let offset = (end - data.len() as u64).try_into();
        match step(&data, Some(offset.map_err(io::Error::other)?))? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            done => data.take(done),
        };
    }
    Ok(())
}

impl Backend for Block {
    fn attach(&mut self, _: &GuestMemoryMmap, _: &Arc<Signals>) -> Profile {
        let mut features = vec![VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_FLUSH];
        features.extend(self.read_only.then_some(VIRTIO_BLK_F_RO));
        // The header and the status take a descriptor each.
        let max_segments = u32::from(MAX_SIZE) - 2;
        let config = [
            &self.sectors.to_le_bytes()[..],
            &[0; 4],
            &max_segments.to_le_bytes(),
        ];
        Profile {
            name: "block",
            id: VIRTIO_ID_BLOCK,
            features: Features::of(&features),
            queues: 1,
            config: Box::new(config.concat()),
        }
    }

    fn activate(&mut self, features: Features) {
        self.write_through = !features.has(VIRTIO_BLK_F_FLUSH);
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> io::Result<Wait> {
        while let Some(request) = queues[0].pop()? {
            let mut status = request.writable;
            let output = status.take(status.len().saturating_sub(1));
            // Completed without a status, a request could be mistaken for a success.
            if status.is_empty() {
                return Err(io::Error::other("a request has no status byte"));
            }
            status.check(memory)?;
            let result = self.execute(memory, request.readable, output);
            let (code, written) = match result.inspect_err(|error| warn("block", error)) {
                Ok(written) => (VIRTIO_BLK_S_OK, written),
                Err(error) if error.kind() == ErrorKind::Unsupported => (VIRTIO_BLK_S_UNSUPP, 0),
                Err(_) => (VIRTIO_BLK_S_IOERR, 0),
            };
            status.put(memory, &code.to_le_bytes()[..1])?;
            queues[0].complete(request.head, written + 1)?;
        }
        Ok(Wait::NOTHING)
    }
}
