//! Starts a VM that has ended, on request or with the daemon. One that is suspended is resumed.

use bellows_api::{Refusal, Start, VmStatus, failed, invalid};

use crate::daemon::Daemon;
use crate::entries::{Handle, VmEntry};
use crate::state::VmRecord;

impl Daemon {
    /// Returns once its guest runs. Asking that of one that runs is no error.
    pub fn start_vm(&self, name: &str, how: Start) -> Result<VmStatus, Refusal> {
        if how.force && how.fresh {
            return Err(invalid("fresh", "give force or fresh, not both"));
        }
        let mut resuming = None;
        let status = self.start_again(name, || {
            if !self.vm(name)?.suspended {
                return Ok(None);
            } else if how.fresh {
                // The mark goes before the guest can write to its disks.
                self.amend_record(name, |record| record.suspended = false)?;
                self.state.lock().remove_image(name).map_err(failed)?;
                return Ok(None);
            }
            let from = self.open_image(name, how)?;
            resuming = Some(from.claim.clone());
            Ok(Some(from))
        })?;
        let Some(claim) = resuming else {
            return Ok(status);
        };
        claim.step("releasing");
        // Its record has no mark any more, so an image that stays is only in the way.
        if let Err(error) = self.state.lock().remove_image(name) {
            tracing::warn!(vm = name, "{error:#}");
        }
        self.let_go(name)
    }

    /// Starts the VMs that have `autostart`, one after another.
    pub fn autostart(&self) {
        let is_due = |vm: &VmEntry| {
            let is_wanted =
                |it: &VmRecord| it.has_autostart() && !it.stays_down && it.handed_to.is_none();
            matches!(vm.handle, Handle::Gone) && vm.record.as_ref().is_some_and(is_wanted)
        };
        let names: Vec<_> = self.books.lock().vms.keys().cloned().collect();
        for name in names {
            let is_due = self.books.lock().vms.get(&name).is_some_and(is_due);
            if is_due
                && let Err(refusal) = self.start_vm(&name, Start::default())
                && !self.books.lock().closing
            {
                self.note_failure(&name, format!("cannot autostart: {refusal}"));
            }
        }
    }
}
