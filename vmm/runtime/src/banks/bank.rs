//! One RAM file of a VM, and the processes that map it.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::Result;
use bellows_pager::{AddressSpace, BackEnd, GuestMemory, VmOptions};

use crate::block::shared::{Member, bank_name};

pub enum Contents {
    /// It has never been touched and takes no DRAM. A touch waits.
    Empty,
    /// The same, and it is to get a pager as soon as its block has room.
    Wanted,
    Paged(Arc<GuestMemory>),
}

pub struct Bank {
    pub ram: File,
    identity: (u64, u64),
    pub bytes: u64,
    /// The VMM's, with a userfaultfd for this bank alone.
    pub space: AddressSpace,
    pub contents: Contents,
    pub back_ends: Vec<Arc<BackEnd>>,
}

impl Bank {
    pub fn new(ram: File, space: AddressSpace, contents: Contents) -> Result<Self> {
        let file = ram.metadata()?;
        Ok(Self {
            ram,
            identity: (file.dev(), file.ino()),
            bytes: file.len(),
            space,
            contents,
            back_ends: Vec::new(),
        })
    }

    pub fn paged(memory: Arc<GuestMemory>, space: AddressSpace) -> Result<Self> {
        Self::new(memory.ram().try_clone()?, space, Contents::Paged(memory))
    }

    /// The bank that a VM started with.
    pub fn first(member: &Member) -> Result<Self> {
        Self::paged(Arc::clone(&member.memory), copy(&member.address_space)?)
    }

    pub fn is(&self, file: &Metadata) -> bool {
        self.identity == (file.dev(), file.ino())
    }

    pub fn inode(&self) -> u64 {
        self.identity.1
    }

    /// What its block needs, if it is paged.
    pub fn member(&self, vm: &str, number: u32, options: VmOptions) -> Result<Option<Member>> {
        let Contents::Paged(memory) = &self.contents else {
            return Ok(None);
        };
        Ok(Some(Member {
            name: bank_name(vm, number),
            memory: Arc::clone(memory),
            address_space: copy(&self.space)?,
            back_ends: self.back_ends.clone(),
            options,
        }))
    }
}

fn copy(space: &AddressSpace) -> Result<AddressSpace> {
    let userfaultfd = space.userfaultfd().try_clone_to_owned()?;
    Ok(AddressSpace::adopt(space.pid(), userfaultfd)?)
}
