//! Fuzz targets. Each takes any bytes, and panics only if it has found a fault.
//!
//! `make fuzz` runs them under libFuzzer, and the tests run them on seeded bytes.

mod agent;
mod codecs;
mod sizes;
mod snapshot;
mod store;
mod virtio;

/// A target's name and body.
pub type Target = (&'static str, fn(&[u8]));

/// Every target.
pub const TARGETS: &[Target] = &[
    ("agent", agent::run),
    ("codecs", codecs::run),
    ("sizes", sizes::run),
    ("snapshot", snapshot::run),
    ("store", store::run),
    ("virtio", virtio::run),
];
