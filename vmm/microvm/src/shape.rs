//! What a machine must have in common with the one that saved a state.

use std::io::{Seek, SeekFrom};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::devices::Backends;

/// The card's address is no part of it: a copy gets another.
#[derive(Serialize, Deserialize)]
pub(crate) struct Shape {
    cpus: u8,
    ram_bytes: u64,
    has_card: bool,
    disks: Vec<DiskShape>,
}

#[derive(Serialize, Deserialize)]
struct DiskShape {
    bytes: u64,
    read_only: bool,
}

impl Shape {
    pub fn of(cpus: u8, ram_bytes: u64, backends: &Backends) -> Result<Self> {
        let mut disks = Vec::new();
        for &(ref file, read_only) in &backends.disks {
            let bytes = { file }.seek(SeekFrom::End(0))?;
            disks.push(DiskShape { bytes, read_only });
        }
        Ok(Self {
            cpus,
            ram_bytes,
            has_card: backends.net.is_some(),
            disks,
        })
    }

    /// Names the first difference from `saved`.
    pub fn check(&self, saved: &Self) -> Result<()> {
        let counts = |it: &Self| {
            [
                ("vCPUs", it.cpus.into()),
                ("bytes of RAM", it.ram_bytes),
                ("network cards", it.has_card.into()),
                ("disks", it.disks.len() as u64),
            ]
        };
        for ((what, then), (_, now)) in counts(saved).into_iter().zip(counts(self)) {
            ensure!(
                then == now,
                "it was saved with {then} {what}, and this VM has {now}"
            );
        }
        let access = |disk: &DiskShape| match disk.read_only {
            true => "read-only",
            false => "writable",
        };
        for (index, (then, now)) in saved.disks.iter().zip(&self.disks).enumerate() {
            ensure!(
                then.bytes == now.bytes,
                "disk{index} had {} bytes, and now has {}",
                then.bytes,
                now.bytes
            );
            ensure!(
                then.read_only == now.read_only,
                "disk{index} was {}, and is now {}",
                access(then),
                access(now)
            );
        }
        Ok(())
    }
}
