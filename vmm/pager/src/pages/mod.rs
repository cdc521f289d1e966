//! Where each page is, and what that costs. Nothing here needs a userfaultfd.

pub(crate) mod budget;
pub(crate) mod spill;
pub(crate) mod states;
mod stretches;
pub(crate) mod table;
#[cfg(test)]
mod tests;
