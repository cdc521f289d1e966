//! Page formats of memory controllers. A payload is as long as what the hardware would take for
//! the page, its translation entries included. `docs/formats.md` describes them.

mod bit_plane;
pub(crate) mod compresso;
pub(crate) mod mxt;
mod reference;

use crate::Page;

/// A memory controller's way to store pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// IBM's Memory Expansion Technology.
    Mxt,
    /// Bit-plane compression and LinePack.
    Compresso,
    /// Base-delta-immediate and LinePack.
    Bdi,
    /// Base-delta-immediate in linearly compressed pages.
    BdiLcp,
    /// Bit-plane compression in linearly compressed pages.
    BpcLcp,
}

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

impl Scheme {
    /// What the hardware would take for `page`, whether or not that is worth it.
    pub fn charge(self, page: &Page) -> Charge {
        let lines = || page.as_chunks().0.iter();
        match self {
            Self::Mxt => mxt::charge(page),
            Self::Compresso => compresso::line_pack(lines().map(bit_plane::bytes)),
            Self::Bdi => compresso::line_pack(lines().map(reference::bdi_bytes)),
            Self::BdiLcp => reference::lcp(lines().map(reference::bdi_bytes)),
            Self::BpcLcp => reference::lcp(lines().map(bit_plane::bytes)),
        }
    }
}
