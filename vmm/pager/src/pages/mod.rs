//! Where each page is, and what that costs. Nothing here needs a userfaultfd.
//!
//! A VM's table knows nothing of another's, and the budget nothing of pages. So the budget is all
//! that threads with a range of pages each would have to share.

pub(crate) mod budget;
pub(crate) mod spill;
pub(crate) mod states;
pub(crate) mod table;
#[cfg(test)]
mod tests;
