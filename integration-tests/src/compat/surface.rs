//! The one comparison behind every compatibility check.

use std::collections::{BTreeMap, BTreeSet};

/// What an interface offers its users, and what it demands of them.
#[derive(Debug, Default)]
pub struct Surface {
    /// Each name, with its type or value if it has one.
    offers: BTreeMap<String, String>,
    /// An offer, and something that whoever uses it must supply or handle.
    demands: BTreeSet<(String, String)>,
}

impl Surface {
    pub(super) fn offer(&mut self, name: impl ToString, shape: impl ToString) {
        self.offers.insert(name.to_string(), shape.to_string());
    }

    pub(super) fn demand(&mut self, offer: impl ToString, what: impl ToString) {
        self.demands.insert((offer.to_string(), what.to_string()));
    }

    /// The names that it offers.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.offers.keys().map(String::as_str)
    }

    /// Each way in which `next` would break a user of this.
    pub fn breaks(&self, next: &Self) -> Vec<String> {
        let lost = (self.offers.iter()).filter_map(|(name, was)| match next.offers.get(name) {
            None => Some(format!("gone: {name}")),
            Some(is) => (is != was).then(|| format!("changed: {name}: was {was}, is {is}")),
        });
        let demanded = (next.demands.difference(&self.demands))
            .filter(|(offer, _)| self.offers.contains_key(offer))
            .map(|(offer, what)| format!("newly required: {offer}: {what}"));
        lost.chain(demanded).collect()
    }
}
