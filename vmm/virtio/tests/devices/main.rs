//! Each device, driven through its registers as a guest would.

#![expect(
    clippy::cast_possible_truncation,
    reason = "the tests choose their own small numbers"
)]

mod balloon;
mod block;
mod driver;
mod garbage;
mod state;
mod streams;
mod transport;
