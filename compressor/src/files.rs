//! The two memfds that are a store's whole state.

use std::fs::File;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::error::failed_to;
use crate::{Result, arena, table};

/// A store's files. Whoever keeps them open keeps the stored pages alive.
#[derive(Debug)]
pub struct StoreFiles {
    /// The header and the translation table, allocated as pages are stored.
    pub table: File,
    /// The compressed pages, in a sparse file.
    pub arena: File,
}

impl StoreFiles {
    /// Makes an empty store for `pages` pages, in close-on-exec memfds of a sealed size named
    /// `bellows-table:NAME` and `bellows-arena:NAME`.
    pub fn create(name: &str, pages: u32) -> Result<Self> {
        let table = memfd(&format!("bellows-table:{name}"), table::table_bytes(pages))?;
        let arena = memfd(
            &format!("bellows-arena:{name}"),
            arena::Layout::of(table::VERSION, pages).file_bytes(),
        )?;
        table::format(&table, pages)?;
        Ok(Self { table, arena })
    }
}

fn memfd(name: &str, bytes: u64) -> Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags).map_err(failed_to("create a store's memfd"))?);
    file.set_len(bytes)
        .map_err(failed_to("size a store's memfd"))?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)
        .map_err(failed_to("seal a store's memfd"))?;
    Ok(file)
}
