//! Puts a VM's memory in the state directory until its next start.
//!
//! The record's mark alone says whether the image counts. It is set while the guest is frozen, and
//! taken off before the guest runs again, so no guest ever runs beside an image that counts.

use anyhow::Result;
use bellows_api::{Refusal, Start, Suspend, VmStatus, conflict, failed};
use bellows_runtime::Kinship;

use super::files::NewFile;
use super::source::{FORCE, Opened};
use crate::booking::Resumption;
use crate::daemon::Daemon;
use crate::entries::SUSPENDED;
use crate::state::Ending;

const FRESH: &str = "--fresh discards its saved memory and boots it";

impl Daemon {
    /// Returns once the VM's DRAM is for sale. Asking that of one that is suspended is no error.
    pub fn suspend(&self, name: &str, how: Suspend) -> Result<VmStatus, Refusal> {
        let status = self.vm(name)?;
        if status.suspended && status.state.has_ended() {
            self.amend_record(name, |record| record.stays_down |= !how.temporary)?;
            return Ok(status);
        }
        let mut saving = self.begin_saving(name, "suspension")?;
        let path = self.state.lock().image(name);
        let mut save = || -> Result<_> {
            let (copied, freeze) = saving.copy(NewFile::beside(&path)?)?;
            let (mut file, _) = copied.finish()?;
            file.sync()?;
            file.replace(&path)?;
            saving.claim.step("recording");
            self.amend_record(name, |record| {
                (record.suspended, record.stays_down) = (true, !how.temporary);
                // With this, the next daemon ends the VMM if this one does not get to.
                record.ending = Some(Ending {
                    failed: false,
                    reason: SUSPENDED.to_owned(),
                });
            })?;
            Ok(freeze)
        };
        let _freeze = save().map_err(|error| {
            // The next daemon removes it otherwise.
            let _ = self.state.lock().remove_image(name);
            failed(error.context(format!("cannot suspend VM {name:?}")))
        })?;
        saving.claim.step("stopping");
        self.pull_plug(name)?;
        self.vm(name)
    }

    /// The image of a suspended VM that is being started, once it is known to be whole.
    pub fn open_image(&self, name: &str, how: Start) -> Result<Resumption, Refusal> {
        let claim = self.books.lock().transfers.begin(name, "resumption")?;
        let path = self.state.lock().image(name);
        let unusable = |error| {
            let detail = format!("cannot resume VM {name:?} from {path:?}: {error:#}; {FRESH}");
            conflict(None, detail)
        };
        let image = Opened::at(&path).map_err(unusable)?;
        if !how.force {
            (image.manifest).check_disks(&format!("{FRESH}, and {FORCE}"))?;
        }
        image.verify(&claim).map_err(unusable)?;
        Ok(image.resumption(Kinship::Same, &claim))
    }
}
