//! The two memfds that are a store's whole state.

use std::fs::File;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::error::failed_to;
use crate::{Error, Result, arena, table};

/// A store's files. Whoever keeps them open keeps the stored pages alive.
#[derive(Debug)]
pub struct StoreFiles {
    /// The header and the translation table, fully allocated.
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
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags).map_err(failed_to("create a store's memfd"))?);
    file.set_len(bytes)
        .map_err(failed_to("size a store's memfd"))?;
    fcntl(
        &file,
        FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW),
    )
    .map_err(failed_to("seal a store's memfd"))?;
    Ok(file)
}

/// Checks that the file called `role` is as long as the header implies.
pub(crate) fn expect_len(file: &File, role: &str, expected: u64) -> Result<()> {
    match file
        .metadata()
        .map_err(failed_to("read the size of a store's file"))?
        .len()
    {
        len if len == expected => Ok(()),
        len => Err(Error::Format(format!(
            "the {role} is {len} bytes long, not {expected}"
        ))),
    }
}
