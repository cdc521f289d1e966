//! The unit in which the schemes are compared.

/// What a page takes in hardware, beyond [`Charge::METADATA_BYTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    /// The codec's output that is not in the metadata.
    pub payload_bytes: usize,
    /// The sectors or chunks that hold it.
    pub allocated_bytes: usize,
}

impl Charge {
    /// What every scheme keeps for every page.
    pub const METADATA_BYTES: usize = 64;
}
