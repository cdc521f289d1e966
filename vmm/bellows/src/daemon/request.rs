//! Checks a request for a VM, before anything is booked.

use std::path::{Path, PathBuf};

use bellows_pager::minimum_dram;

use super::invalid;
use super::terms::Terms;
use crate::disk::Disk;
use crate::model::{BlockPatch, IMPLICIT_BLOCK, NewVm, Refusal};
use crate::size::{MIB, Size};
use crate::spec::{self, DEFAULT_CMDLINE, VmSpec};

/// Where a new VM's DRAM comes from.
pub(super) enum Source {
    Purchase(Terms),
    Block(String),
}

/// The daemon's working directory means nothing to its clients.
pub(super) fn absolute(field: &'static str, path: &Path) -> Result<PathBuf, Refusal> {
    if path.is_absolute() {
        Ok(path.to_owned())
    } else {
        Err(invalid(field, format!("{path:?} is not an absolute path")))
    }
}

pub(super) fn check(request: &NewVm) -> Result<(VmSpec, Source), Refusal> {
    let name = request
        .name
        .parse()
        .map_err(|error| invalid("name", error))?;
    spec::check_memory_range(request.memory.0).map_err(|error| invalid("memory", error))?;
    let disk = |text: &String| {
        let disk = Disk::parse(text.as_ref()).map_err(|error| invalid("disks", error))?;
        absolute("disks", &disk.path).map(|_| disk)
    };
    let spec = VmSpec {
        name,
        memory_bytes: request.memory.0 / MIB * MIB,
        cpus: request.cpus.unwrap_or(1),
        kernel: request
            .kernel
            .as_deref()
            .map(|path| absolute("kernel", path))
            .transpose()?,
        initrd: request
            .initrd
            .as_deref()
            .map(|path| absolute("initrd", path))
            .transpose()?,
        cmdline: request
            .cmdline
            .clone()
            .unwrap_or_else(|| DEFAULT_CMDLINE.to_owned()),
        disks: request.disks.iter().map(disk).collect::<Result<_, _>>()?,
        tap: request
            .net
            .as_deref()
            .map(str::parse)
            .transpose()
            .map_err(|error| invalid("net", error))?,
    };
    spec.check()
        .map_err(|error| invalid(error.field, error.cause))?;
    let source = match (request.dram, &request.block) {
        (Some(_), Some(_)) => return Err(invalid("block", "give dram or block, not both")),
        (Some(dram), None) => {
            let minimum = Size(minimum_dram(spec.memory_bytes));
            if dram.0 < minimum.0 {
                return Err(invalid(
                    "dram",
                    format!(
                        "dram of {dram} is below the minimum of {minimum} for {} of memory",
                        request.memory
                    ),
                ));
            }
            let patch = BlockPatch {
                dram: Some(dram),
                min_uncompressed: request.min_uncompressed,
                ..BlockPatch::default()
            };
            Source::Purchase(Terms::default().with(&patch)?)
        }
        (None, _) if request.min_uncompressed.is_some() => {
            return Err(invalid(
                "min_uncompressed",
                "min_uncompressed goes with dram; otherwise set it on the block",
            ));
        }
        (None, block) => Source::Block(block.clone().unwrap_or_else(|| IMPLICIT_BLOCK.to_owned())),
    };
    Ok((spec, source))
}
