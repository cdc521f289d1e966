//! What an operator chooses by name, spelt the same in flags, in JSON and in records.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The operator's choice of VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize, ToSchema)]
#[schema(as = Vmm)]
#[serde(rename_all = "kebab-case")]
pub enum VmmChoice {
    /// The best one that this host can run
    Auto,
    /// Bellows' own microVM
    Builtin,
    /// Cloud Hypervisor
    CloudHypervisor,
    /// Firecracker
    Firecracker,
    /// QEMU, on KVM where the CPU supports it and emulated otherwise
    Qemu,
}

/// How pages are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// Fast at first, and the densest for what stays cold
    Auto,
    /// The fastest
    Lz4,
    /// Denser, page by page
    Zstd,
    /// As IBM's MXT would store them
    Mxt,
    /// As Compresso would store them
    Compresso,
}
