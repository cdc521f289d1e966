//! Where each page is, and what that costs. Nothing here needs a userfaultfd.

pub(crate) mod budget;
mod inheritance;
pub(crate) mod origin;
mod owing;
pub(crate) mod page_set;
pub(crate) mod spill;
pub(crate) mod states;
mod stretches;
pub(crate) mod table;
#[cfg(test)]
mod tests;
