//! A seeded, self-checking memory workload for guests.
//!
//! Every byte of a page follows from its [`Header`], so any read can be checked. The library
//! needs no operating system and allocates nothing: the caller brings memory, threads and a clock.
//! `bellows-images` compiles this crate with `rustc` alone, so it can have no dependencies.

#![no_std]

/// Declares an enum whose variants are read and printed as the given words.
macro_rules! worded_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            pub(crate) fn from_word(word: &str) -> Option<Self> {
                match word {
                    $($word => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)+ })
            }
        }
    };
}

mod checksum;
mod page;
mod plan;
mod record;
mod rng;
mod span;
mod step;
mod task;
mod walk;

pub use page::{Corruption, Data, Header, PAGE_BYTES, Page, Place};
pub use plan::{Plan, PlanError};
pub use record::{Event, Latency, PREFIX, Record};
pub use rng::Rng;
pub use span::{PageState, Span};
pub use step::{FileSpec, Length, Step, StepError, StepKind};
pub use task::Task;
pub use walk::{Access, Pattern, Read, Walk};

/// Lossless, since only x86-64 is supported.
#[expect(clippy::cast_possible_truncation, reason = "usize has 64 bits")]
#[inline(always)]
const fn to_usize(value: u64) -> usize {
    value as usize
}
