//! A snapshot that VMs are made from.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bellows_api::{NewVm, Refusal, check_absolute, guest_memory, invalid};
use bellows_runtime::{Kinship, Snapshot};

use super::manifest::Manifest;
use crate::booking::Resumption;
use crate::transfers::Claim;

/// What to tell someone whose snapshot's disks have changed.
pub const FORCE: &str = "--force goes ahead all the same, which can corrupt its file systems";

pub struct Opened {
    snapshot: Arc<Snapshot>,
    pub manifest: Manifest,
}

impl Opened {
    pub fn at(path: &Path) -> Result<Self> {
        let snapshot = Arc::new(Snapshot::open(path)?);
        let manifest = Manifest::decode(snapshot.manifest()?)?;
        let described = guest_memory(manifest.definition.memory)?;
        ensure!(
            described == snapshot.memory_bytes(),
            "its manifest is of a VM with another size of memory"
        );
        Ok(Self { snapshot, manifest })
    }

    /// The `file` of a request.
    pub fn requested(path: &Path) -> Result<Self, Refusal> {
        check_absolute("file", path)?;
        Self::at(path).map_err(|error| unusable(path, error))
    }

    /// Reads all of it.
    pub fn verify(&self, claim: &Claim) -> Result<()> {
        claim.step("verifying");
        let total_bytes = self.snapshot.file_bytes();
        (self.snapshot).verify(|done_bytes| claim.advance(done_bytes, total_bytes))
    }

    /// The request that would make the original again, but for its DRAM.
    pub fn request(&self) -> NewVm {
        NewVm {
            labels: self.manifest.labels.clone(),
            ..self.manifest.definition.clone()
        }
    }

    pub fn resumption(&self, kinship: Kinship, claim: &Claim) -> Resumption {
        Resumption {
            snapshot: Arc::clone(&self.snapshot),
            kinship,
            paused: self.manifest.paused,
            ticket: None,
            claim: claim.clone(),
        }
    }
}

pub fn unusable(path: &Path, error: anyhow::Error) -> Refusal {
    invalid("file", format!("cannot use the file {path:?}: {error:#}"))
}
