//! The compressed store that holds a guest's cold pages. It knows no VM.
//!
//! An [`Encoder`] turns a page into an [`Encoded`], on any thread. A [`Store`] keeps it in two
//! memfds: a table of 8 bytes a page and an arena of size classes. The files are the whole
//! state, and are valid after every instruction, so a new process can [`Store::open`] what a
//! killed one left. `docs/internals/store.md` describes the format.
//!
//! Pages that stay can move to a denser tier: [`Store::gather`] a [`Cluster`], have a
//! [`ClusterEncoder`] encode it, and [`Store::commit`] it. A [`Baler`] does the same for
//! clusters that stay, and compresses many of them together.
//!
//! One `Store` at a time may use a pair of files, and nothing else may write to them meanwhile.

mod arena;
mod checksum;
mod class;
mod codec;
mod cold;
mod entry;
mod error;
mod files;
mod hardware;
mod holes;
mod lz4;
mod mapping;
mod object;
mod parcel;
mod reader;
pub mod snapshot;
mod store;
mod table;

pub use codec::{Codec, Decoder, Encoded, Encoder};
pub use cold::{Baler, CLUSTER_PAGES, Cluster, ClusterEncoder, SMALL_CLUSTER_PAGES};
pub use error::{Error, Result};
pub use files::StoreFiles;
pub use hardware::{Charge, Scheme};
pub use parcel::Parcel;
pub use reader::Reader;
pub use store::{Location, Store, Usage};
pub use table::{STRETCH_PAGES, table_bytes};

/// Bytes in a page.
pub const PAGE_SIZE: usize = 4096;

/// The most pages in a bale.
pub const BALE_PAGES: usize = 256;

/// The contents of a page.
pub type Page = [u8; PAGE_SIZE];

/// A page's number in its store, from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageIndex(pub u32);

/// A page-sized place in a spill file, which the caller owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SpillSlot(pub u32);

impl SpillSlot {
    /// How many slots a table entry can name: 1 TiB of spill.
    pub const LIMIT: u32 = 1 << 28;
}

/// For a size or index that the format bounds, whatever a page or a file holds.
fn narrow<T: TryFrom<usize, Error: std::fmt::Debug>>(value: usize) -> T {
    T::try_from(value).expect("the format has room for it")
}
