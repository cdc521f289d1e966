//! Makes a new VM from a snapshot. A clone and a VM that arrives are made in the same way.

use bellows_api::{NewVm, Refusal, Restore, State, VmSpec, VmStatus, conflict};
use bellows_runtime::Kinship;

use super::cards;
use super::source::{FORCE, Opened, unusable};
use crate::booking::{Booking, Resumption};
use crate::daemon::Daemon;
use crate::entries::Handle;
use crate::starting::{define, driver_for};
use crate::terms::Source;
use crate::transfers::Claim;

impl Daemon {
    /// The guest runs while the file is still being verified. Each page is also checked as it is read.
    pub fn restore(&self, request: &Restore) -> Result<VmStatus, Refusal> {
        let opened = Opened::requested(&request.file)?;
        let mut vm = opened.request();
        let original = VmSpec::of(&vm)?;
        vm.name = request.name.clone().unwrap_or(vm.name);
        cards::connect(&mut vm, &cards::of_restored(&original, &request.nets)?);
        let spec = VmSpec::of(&vm)?;
        let home = &opened.manifest.home;
        let source = home.source(spec.memory_bytes, request.dram, request.block.as_ref())?;
        if self.vm(&vm.name).is_ok() {
            let name = &vm.name;
            let detail =
                format!("there is a VM named {name:?} already; remove it, or give another name");
            return Err(conflict("name", detail));
        }
        let (booking, claim) = self.expect_vm(&spec, &source, "restore")?;
        if !request.force {
            (opened.manifest.check_disks(FORCE)).inspect_err(|_| drop(self.release(&vm.name)))?;
        }
        let from = opened.resumption(Kinship::Restored, &claim);
        self.revive(booking, &vm, &opened, from)?;
        claim.step("releasing");
        self.let_go(&vm.name)?;
        if let Err(error) = opened.verify(&claim) {
            self.remove_vm(&vm.name)?;
            return Err(unusable(&request.file, error));
        }
        let status = self.vm(&vm.name)?;
        if status.state == State::Failed {
            self.remove_vm(&vm.name)?;
            let reason = status.reason.unwrap_or_default();
            return Err(conflict(None, format!("the restored VM failed: {reason}")));
        }
        Ok(status)
    }

    /// Books a new VM that a transfer of this `kind` is to bring.
    pub(super) fn expect_vm(
        &self,
        spec: &VmSpec,
        source: &Source,
        kind: &'static str,
    ) -> Result<(Booking, Claim), Refusal> {
        let name = spec.name.as_str();
        let booking = self.book_vm(&spec.name, spec.memory_bytes, source, Handle::Busy)?;
        let claim = self.books.lock().transfers.begin(name, kind);
        Ok((booking, claim.inspect_err(|_| drop(self.release(name)))?))
    }

    /// Launches such a VM, held, and stores its record. Or else takes it off the books.
    pub(super) fn revive(
        &self,
        booking: Booking,
        request: &NewVm,
        opened: &Opened,
        from: Resumption,
    ) -> Result<(), Refusal> {
        let checked = VmSpec::of(request).and_then(|spec| Ok((driver_for(request, &spec)?, spec)));
        let (driver, spec) = checked.inspect_err(|_| drop(self.release(&request.name)))?;
        let definition = Some(define(request, &spec, &*driver));
        let seed = opened.manifest.seed.as_deref();
        (self.start_booked(booking, spec, &*driver, definition, seed, Some(from))).map(drop)
    }
}
