//! Each device, driven through its registers as a guest would.

mod balloon;
mod block;
mod driver;
mod garbage;
mod streams;
mod transport;
