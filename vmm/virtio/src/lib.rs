//! Virtio devices on the MMIO transport (version 2, split rings).
//!
//! [`Mmio::start`] gives each device a thread of its own. Touching guest RAM can fault for as long
//! as the pager likes, and that must stall neither the other devices nor a register access.
//!
//! # The guest is untrusted
//!
//! A malformed chain or an address outside RAM fails its request. Where there is no way to say so,
//! or a ring itself is broken, the device sets `DEVICE_NEEDS_RESET` and waits for a reset. Nothing
//! is allocated by a size the guest gives, and at most one line a second goes to standard error.
//! One descriptor must lie within one region of RAM.
//!
//! # What the process must provide
//!
//! `SIGPIPE` is ignored, as it is by default in Rust. No `log` logger is installed for
//! `virtio_queue`, whose messages have no rate limit.
//!
//! | Caller | System calls |
//! |---|---|
//! | [`open_tap`] | `openat`, `ioctl` (`TUNSETIFF`, `TUNSETVNETHDRSZ`) |
//! | Constructors | `lseek`, `fcntl` (`F_GETFL`, `F_SETFL`), `ioctl` (`FIONBIO`) |
//! | [`Mmio::start`] | `eventfd2`, and what a named thread takes to start and end |
//! | Any running device | `poll` (or `ppoll`), `read`, `write`, `futex`, `clock_gettime`, `close`, the allocator's |
//! | [`Block`] | `preadv`, `pwritev`, `fdatasync` |
//! | [`Net`] | `readv`, `writev`, `ioctl` (`TUNSETOFFLOAD`) |
//! | [`Console`] | `readv`, `writev` |
//! | [`Rng`] | `getrandom` |
//! | [`Balloon`] | `fallocate`, `madvise` (`MADV_DONTNEED`) |

mod balloon;
mod block;
mod bounce;
mod buffer;
mod console;
mod device;
mod discard;
mod mmio;
mod net;
mod queue;
mod rng;
mod signals;
mod state;
mod warn;
mod worker;

pub use balloon::{Balloon, BalloonHandle, BalloonReport};
pub use block::Block;
pub use console::Console;
pub use device::Device;
pub use mmio::{Mmio, NOTIFY_OFFSET, WINDOW_BYTES};
pub use net::{Net, open_tap};
pub use rng::Rng;
pub use state::MmioState;

/// Lossless, since only x86-64 is supported.
#[expect(clippy::cast_possible_truncation, reason = "usize has 64 bits")]
const fn to_usize(value: u64) -> usize {
    value as usize
}
