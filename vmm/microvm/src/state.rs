//! A saved machine, less its RAM and disks, and the file that holds it.
//!
//! The file has eight bytes of magic, then the version, the body's length and the body's CRC-32 as
//! little-endian words of 32 bits, then the body. That is JSON, with KVM's structures as their bytes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::devices::DevicesState;
use crate::shape::Shape;
use crate::x86::{ChipsetState, VcpuState};

const MAGIC: [u8; 8] = *b"BLWSVMM\n";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 20;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    pub shape: Shape,
    /// The guest is a copy that has not been told so.
    pub needs_new_generation: bool,
    pub vcpus: Vec<VcpuState>,
    pub chipset: ChipsetState,
    pub devices: DevicesState,
}

impl State {
    pub fn write(&self, file: &File) -> Result<()> {
        let body = serde_json::to_vec(self)?;
        check_size((HEADER_BYTES + body.len()) as u64)?;
        let words = [VERSION, body.len().try_into()?, crc32fast::hash(&body)];
        let bytes = [&MAGIC, words.map(u32::to_le_bytes).as_flattened(), &body].concat();
        (file.write_all_at(&bytes, 0)).context("cannot write the state")
    }

    /// Leaves the file's offset alone, so that many VMMs can read one descriptor.
    pub fn read(file: &File) -> Result<Self> {
        let size = file.metadata()?.len();
        check_size(size)?;
        let mut bytes = vec![0; size.try_into()?];
        (file.read_exact_at(&mut bytes, 0)).context("cannot read the state")?;
        let (header, body) = (bytes.split_at_checked(HEADER_BYTES))
            .with_context(|| format!("the state is cut short at {size} bytes"))?;
        let words = (header.strip_prefix(&MAGIC))
            .context("the state is damaged, or is not the built-in VMM's")?;
        let [version, length, checksum] =
            [0, 1, 2].map(|index| u32::from_le_bytes(words.as_chunks().0[index]));
        ensure!(
            version <= VERSION,
            "the state has version {version}, and this program reads up to version {VERSION}"
        );
        ensure!(
            body.len() >= length as usize,
            "the state is cut short at {size} bytes of {}",
            HEADER_BYTES + length as usize
        );
        ensure!(
            version > 0 && body.len() == length as usize && crc32fast::hash(body) == checksum,
            "the state is damaged: it does not match its header"
        );
        serde_json::from_slice(body).context("the state is damaged")
    }
}

fn check_size(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= MAX_BYTES,
        "the state has {bytes} bytes, and the limit is {} MiB",
        MAX_BYTES >> 20
    );
    Ok(())
}
