//! One VM's life: it is launched or adopted, kept with a pager, steered, and seen to its end.
//!
//! A [`Block`] is a purchase of DRAM and the pager that enforces it. A [`Vm`] is one guest in a
//! block, and [`launch`] or [`resume`] starts it. Each has a thread of its own and a cached
//! status. Nothing here knows of HTTP, a terminal or a guest image.

mod banks;
mod bell;
mod block;
mod cores;
mod footprint;
mod launch;
mod purchase;
mod seed;
mod snapshot;
mod vm;
pub mod wrap;

pub use banks::stop_diverting;
pub use bell::News;
pub use block::handle::Block;
pub use block::launcher::{PagerLauncher, PagerLifetime, Program};
pub use block::shared::{Member, Summary};
pub use cores::Cores;
pub use launch::{Launched, Site, check_spill_dir, launch, resume};
pub use purchase::{MAX_DRAM, Wording, amend, purchase};
pub use seed::make_seed;
pub use snapshot::{Kinship, Snapshot};
pub use vm::adoption::Adoptee;
pub use vm::console::Lines;
pub use vm::descriptor_store::{DescriptorStore, Orphan};
pub use vm::handle::Vm;
pub use vm::pace::Then;
pub use vm::saver::{Freeze, Saver, Unfinished};
pub use vm::status::{POWERED_OFF, StatusReader, first_status, kernel_table_bytes, pager_options};
