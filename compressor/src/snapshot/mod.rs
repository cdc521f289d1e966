//! A file that holds a guest's pages in the forms that its store had them.
//!
//! Whoever owns the pages loads them into [`Shipment`]s, as often as they change. A [`Packer`] compresses
//! those that came as they are in RAM, and a [`Writer`] appends all to a stream. To read a page, look up
//! its [`Leaf`] in the [`Index`] and its [`Spot`] in the leaf, and give the bytes there to an
//! [`Unpacker`]. `docs/internals/snapshots.md` describes the format.
//!
//! A file may be damaged or hostile. No size in it is believed before it has been checked.

mod bytes;
mod footer;
mod index;
mod leaf;
mod packer;
mod shipment;
mod unpacker;
mod writer;

pub use footer::{Attachment, MAX_ATTACHMENT_BYTES};
pub use index::Index;
pub use leaf::{LEAF_PAGES, Leaf, Spot};
pub use packer::Packer;
pub use shipment::{Mark, Shipment};
pub use unpacker::Unpacker;
pub use writer::Writer;

pub(crate) use leaf::Form;
pub(crate) use shipment::Item;
