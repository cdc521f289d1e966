//! One day's usage, as it is stored. `docs/internals/state.md` describes the format.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use bellows_api::Account;
use serde::{Deserialize, Serialize};

use crate::state::expect_version;

const VERSION: u64 = 1;

/// Milliseconds since 1970, in UTC.
pub type Millis = i64;
pub const HOUR: Millis = 3_600_000;

/// What an account has at an instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Levels {
    pub memory: u64,
    pub bought: u64,
    /// Unknown while no daemon watches.
    pub used: Option<u64>,
}

/// A time in which memory and purchase stayed the same. `used` is the mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub from: Millis,
    pub to: Millis,
    #[serde(flatten)]
    pub levels: Levels,
}

impl Span {
    /// Takes in the next span, unless that would blur a change, or a mean over more than an hour.
    fn absorb(&mut self, next: Self) -> bool {
        let (ours, theirs) = (self.levels, next.levels);
        if self.to != next.from || (ours.memory, ours.bought) != (theirs.memory, theirs.bought) {
            return false;
        }
        match (ours.used, theirs.used) {
            (a, b) if a == b => {}
            (Some(a), Some(b)) if self.from / HOUR == next.from / HOUR => {
                let length = |span: &Self| u128::from(span.to.abs_diff(span.from));
                let sum = u128::from(a) * length(self) + u128::from(b) * length(&next);
                self.levels.used = (sum / (length(self) + length(&next))).try_into().ok();
            }
            _ => return false,
        }
        self.to = next.to;
        true
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Day {
    /// Where the latest entry ended, and so where the next daemon takes up.
    pub until: Millis,
    pub accounts: BTreeMap<Account, Vec<Span>>,
}

#[derive(Serialize, Deserialize)]
struct Stored<A, S> {
    version: u64,
    until: Millis,
    accounts: Vec<(A, S)>,
}

impl Day {
    /// Enters some time within one hour.
    pub fn add(&mut self, account: &Account, time: Range<Millis>, levels: Levels) {
        let (from, to) = (time.start, time.end);
        let span = Span { from, to, levels };
        self.until = to;
        let Some(spans) = self.accounts.get_mut(account) else {
            self.accounts.insert(account.clone(), vec![span]);
            return;
        };
        if !spans.last_mut().is_some_and(|last| last.absorb(span)) {
            spans.push(span);
        }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&Stored {
            version: VERSION,
            until: self.until,
            accounts: self.accounts.iter().collect(),
        })?)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        expect_version(bytes, VERSION)?;
        let stored: Stored<Account, Vec<Span>> = serde_json::from_slice(bytes)?;
        Ok(Self {
            until: stored.until,
            accounts: stored.accounts.into_iter().collect(),
        })
    }
}
