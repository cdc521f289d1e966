//! AES-256-GCM for spilled pages, under a key for each VM that stays in DRAM.
//!
//! The key's home is a socket's buffer, which is kernel memory and cannot be swapped. A pager
//! peeks at it, and keeps what it derives in locked memory.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use bellows_compressor::{Page, PageIndex};
use bytemuck::{Pod, Zeroable};
use nix::sys::socket::{MsgFlags, recv};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, Tag, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use zeroize::Zeroizing;

const KEY_BYTES: usize = 32;

/// What it takes to open one spilled page. It stays in DRAM, so the disk can neither forge a page
/// nor bring back an older one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Seal {
    nonce: [u8; 8],
    tag: [u8; 16],
}

/// A socket that holds a new key.
pub(crate) fn create_key() -> io::Result<OwnedFd> {
    let (mut writer, holder) = UnixStream::pair()?;
    let mut key = Zeroizing::new([0; KEY_BYTES]);
    SystemRandom::new()
        .fill(&mut *key)
        .map_err(|_| io::Error::other("the kernel gave no random bytes"))?;
    writer.write_all(&*key)?;
    Ok(holder.into())
}

/// A page of its own, since memory is locked by the page.
#[repr(align(4096))]
struct KeyPage(LessSafeKey);

pub(crate) struct Cipher(Box<KeyPage>);

impl Cipher {
    /// Reads the key from `holder`, and leaves it there for the next pager.
    pub fn open(holder: &OwnedFd) -> io::Result<Self> {
        let mut key = Zeroizing::new([0; KEY_BYTES]);
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        if recv(holder.as_raw_fd(), &mut *key, flags)? != KEY_BYTES {
            return Err(io::Error::other("it is gone"));
        }
        let key = UnboundKey::new(&AES_256_GCM, &*key).expect("the key has the right length");
        Ok(Self(Box::new(KeyPage(LessSafeKey::new(key)))))
    }

    /// Keeps the key out of swap.
    pub fn lock_in_memory(&self) -> io::Result<()> {
        super::sandbox::lock_in_memory(&*self.0)
    }

    /// Encrypts a page in place. No `nonce` may be used twice with a key.
    pub fn seal(&self, page: PageIndex, nonce: u64, contents: &mut Page) -> Seal {
        let nonce = nonce.to_le_bytes();
        let sealed =
            (self.0.0).seal_in_place_separate_tag(bind(nonce, page), Aad::empty(), contents);
        let tag = sealed.expect("a page is not too long");
        let tag = tag.as_ref().try_into().expect("a tag has 16 bytes");
        Seal { nonce, tag }
    }

    /// Decrypts a page in place, and says whether it is the one that was sealed.
    pub fn unseal(&self, page: PageIndex, seal: Seal, contents: &mut Page) -> bool {
        let (nonce, tag) = (bind(seal.nonce, page), Tag::from(seal.tag));
        let opened = (self.0.0).open_in_place_separate_tag(nonce, Aad::empty(), tag, contents, 0..);
        opened.is_ok()
    }
}

/// The page's number is part of the nonce, so one page cannot pass for another.
fn bind(nonce: [u8; 8], page: PageIndex) -> Nonce {
    let mut whole = [0; 12];
    whole[..8].copy_from_slice(&nonce);
    whole[8..].copy_from_slice(&page.0.to_le_bytes());
    Nonce::assume_unique_for_key(whole)
}
