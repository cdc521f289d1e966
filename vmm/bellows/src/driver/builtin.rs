//! The driver for Bellows' own microVM.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::{Driver, Vmm, Wiring};
use crate::spec::VmSpec;

pub(super) struct Builtin;

impl Driver for Builtin {
    fn name(&self) -> &'static str {
        "builtin"
    }

    fn program(&self) -> PathBuf {
        "/proc/self/exe".into()
    }

    fn launch(&self, _spec: &VmSpec, _wiring: Wiring<'_>) -> Result<Vmm> {
        bail!("the builtin VMM is not available yet; use --vmm qemu")
    }
}
