//! A harness that runs the `bellows` command as a user would, and measures it from outside.
//!
//! It shares no code with the product's accounting. Every run is metered from the kernel's own
//! figures, has a deadline, and is killed when its handle is dropped.
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `BELLOWS_BIN` | built by cargo | The `bellows` binary |
//! | `BELLOWS_TEST_VMM` | `qemu` | The value of `--vmm` |
//! | `BELLOWS_TEST_DIR` | `/var/tmp` | A folder on a disk, for guests' disks and spill files |
//! | `BELLOWS_TEST_TIMEOUT` | 240 | Seconds that one run of `bellows` may take |

mod files;
mod host;
mod lab;
mod lines;
mod meter;
mod programs;
mod run;
mod status;
mod suite;
mod vm;

pub use files::{Reading, VmFiles, for_each_page};
pub use lab::{LAB_KERNELS, Lab};
pub use programs::{bellows_binary, output};
pub use run::{Ending, Run};
pub use status::Status;
pub use suite::{Host, Skip, Test, main};
pub use vm::{Vm, VmBuilder};

/// Bytes in a page.
pub const PAGE: u64 = 4096;
/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;

/// A size as it is printed.
pub fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / MIB as f64)
}
