//! The lines that a guest's agent and its host exchange. `docs/agent.md` specifies them.
//!
//! The channel may lose, split or echo bytes, and neither end trusts the other. Every message is
//! therefore complete in itself, and one that is damaged is dropped.

mod frame;
mod identity;
mod message;

pub use frame::{Decoder, Line};
pub use identity::{Identity, Receipt};
pub use message::{Figures, Message, Report};
