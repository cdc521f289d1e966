//! System calls, with errnos turned into outcomes. No decisions are made here.

pub(crate) mod buffer;
pub(crate) mod nodes;
pub(crate) mod ram;
pub(crate) mod spill;
pub(crate) mod tracker;
pub(crate) mod uffd;
