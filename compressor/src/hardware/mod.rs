//! Page formats of memory controllers. A payload is as long as what the hardware would take for
//! the page, its translation entries included. `docs/internals/formats.md` describes them.

mod bit_plane;
mod charge;
pub(crate) mod compresso;
pub(crate) mod mxt;
mod reference;

pub use self::charge::Charge;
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
