//! The large files that transfers write: snapshots, and the disks of clones.

mod disk_copy;
mod new_file;
mod target;

pub use disk_copy::copy_disk;
pub use new_file::NewFile;
pub use target::check_replaceable;
