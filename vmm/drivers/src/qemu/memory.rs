//! The sizes of a guest's memory, which hot-plug changes.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    /// What `balloon` and `query-balloon` count from: the base memory and the DIMMs.
    pub counted_bytes: u64,
    /// That and what virtio-mem has plugged.
    pub total_bytes: u64,
}

impl Memory {
    /// `devices` is the answer to `query-memory-devices`. NVDIMMs and virtio-pmem are no RAM.
    pub fn new(base_bytes: u64, devices: &Value) -> Self {
        let sum = |kind: &str| {
            let devices = devices.as_array().into_iter().flatten();
            (devices.filter(|device| device["type"] == kind))
                .filter_map(|device| device["data"]["size"].as_u64())
                .fold(0, u64::saturating_add)
        };
        let counted_bytes = base_bytes.saturating_add(sum("dimm"));
        Self {
            counted_bytes,
            total_bytes: counted_bytes.saturating_add(sum("virtio-mem")),
        }
    }
}
