//! A balloon that the VM's operator sets too, and whose device they chose.
//!
//! A VMM has one target for both of us, and a snapshot or a migration brings along one of unknown
//! origin. So a target says whose it is: ours are all [`MARK`] above a whole MiB.

use crate::units::{MIB, PAGE_BYTES};

/// An odd count of pages. QEMU's RAM is an even one, so no request in whole MiB gives this.
const MARK: u64 = 37 * PAGE_BYTES;

/// The terms on which Bellows may use the balloon of a VMM that someone else started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedBalloon {
    /// Whether the guest may take pages back when it runs out, once a device has been found.
    pub deflates_on_oom: Option<bool>,
    /// The size that the operator has set.
    pub floor_bytes: u64,
}

impl SharedBalloon {
    /// Takes note of a target that was found in the VMM.
    pub fn note_target(&mut self, target_bytes: u64) {
        if target_bytes % MIB != MARK {
            self.floor_bytes = target_bytes;
        }
    }

    /// The target for the VMM while Bellows wants `own_bytes`.
    ///
    /// Without deflate-on-OOM, any page that we hold for any time may be the one that an allocation
    /// lacks, and the guest kills a process sooner than we can hear of it. So there we hold none.
    pub fn target_bytes(self, own_bytes: u64) -> u64 {
        match self.deflates_on_oom {
            Some(true) => marked(own_bytes).max(self.floor_bytes),
            _ => self.floor_bytes,
        }
    }
}

/// The largest size up to `bytes` that is empty or known as ours.
pub(crate) fn marked(bytes: u64) -> u64 {
    (bytes.checked_sub(MARK)).map_or(0, |above| bytes - above % MIB)
}
