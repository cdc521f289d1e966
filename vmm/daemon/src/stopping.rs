//! Shuts a guest down, and takes note of a VM that has ended.

use std::thread;
use std::time::{Duration, Instant};

use bellows_api::{Refusal, Shutdown, State, VmStatus, conflict, failed, invalid};
use bellows_runtime::{POWERED_OFF, StatusReader, Then};

use crate::books::{busy, not_ours};
use crate::daemon::Daemon;
use crate::entries::{Handle, VmEntry};
use crate::state::{Ending, VmRecord};

const POLL: Duration = Duration::from_millis(20);

impl Daemon {
    /// Returns once the VM's DRAM is for sale. Asking that of one that has ended is no error.
    pub fn stop_vm(&self, name: &str, how: Shutdown) -> Result<VmStatus, Refusal> {
        let deadline = self.check_shutdown(name, how)?;
        if !how.temporary {
            self.amend_record(name, |record| record.stays_down = true)?;
        }
        // One that is starting, or whose guest reboots meanwhile, is asked once it runs.
        while !self.shut_down_guest(name, deadline)? {
            thread::sleep(POLL);
        }
        self.settle(name);
        // A start that was under way has taken the mark off.
        if !how.temporary {
            self.amend_record(name, |record| record.stays_down = true)?;
        }
        self.vm(name)
    }

    /// Shuts the guest down, and returns once it runs again. It keeps its DRAM meanwhile.
    pub fn reboot_vm(&self, name: &str, how: Shutdown) -> Result<VmStatus, Refusal> {
        let deadline = self.check_shutdown(name, how)?;
        self.definition(name)?;
        if self.vm(name)?.state.has_ended() {
            return Err(conflict(None, format!("VM {name:?} has ended; start it")));
        }
        let first_pid = {
            let mut books = self.books.lock();
            let entry = books.vm_to_steer(name)?;
            let Handle::Live(vm, _) = &entry.handle else {
                return Err(busy(name));
            };
            vm.shut_down(Then::Boot);
            entry.is_shutting_down = true;
            entry.status().vmm_pid
        };
        loop {
            thread::sleep(POLL);
            let books = self.books.lock();
            let entry = books.vm(name)?;
            let now = entry.status();
            match &entry.handle {
                _ if now.state.has_ended() && entry.is_settled() => {
                    let reason = now.reason.unwrap_or_default();
                    return Err(conflict(None, format!("VM {name:?} has ended: {reason}")));
                }
                _ if books.closing => return Err(conflict(None, "the daemon is shutting down")),
                Handle::Live(..) if now.vmm_pid != first_pid => return Ok(now),
                Handle::Live(vm, _) if Instant::now() >= deadline => vm.pull_plug(),
                _ => {}
            }
        }
    }

    /// Says when to pull the plug.
    fn check_shutdown(&self, name: &str, how: Shutdown) -> Result<Instant, Refusal> {
        if self.books.lock().vm_to_steer(name)?.is_wrapped() {
            return Err(not_ours(name, "shut it down through its own monitor"));
        }
        if how.timeout_seconds > Shutdown::MAX_TIMEOUT_SECONDS {
            let detail = format!(
                "a guest gets up to {} s to shut down",
                Shutdown::MAX_TIMEOUT_SECONDS
            );
            return Err(invalid("timeout_seconds", detail));
        }
        Ok(Instant::now() + Duration::from_secs(how.timeout_seconds.into()))
    }

    /// Asks the guest, or pulls the plug if it is time. Says whether the VM has ended.
    fn shut_down_guest(&self, name: &str, deadline: Instant) -> Result<bool, Refusal> {
        let mut books = self.books.lock();
        if books.closing {
            return Err(conflict(None, "the daemon is shutting down"));
        }
        let entry = books.vm_to_steer(name)?;
        if let Handle::Live(vm, _) = &entry.handle {
            vm.shut_down(Then::Stop);
            entry.is_shutting_down = true;
            if Instant::now() >= deadline {
                vm.pull_plug();
            }
        }
        Ok(entry.is_settled() && entry.state().has_ended())
    }

    /// Ends a VM without a word to its guest, and returns once its DRAM is for sale.
    pub fn pull_plug(&self, name: &str) -> Result<(), Refusal> {
        loop {
            let books = self.books.lock();
            let entry = books.vm(name)?;
            match &entry.handle {
                Handle::Live(vm, _) if !entry.state().has_ended() => vm.pull_plug(),
                _ => break,
            }
            drop(books);
            thread::sleep(POLL);
        }
        self.settle(name);
        Ok(())
    }

    /// If the VM has ended, stores how, and gives its DRAM back.
    pub fn settle(&self, name: &str) {
        let _settling = self.settling.lock();
        let is_due = |it: &VmEntry| matches!(it.handle, Handle::Live(..)) && it.state().has_ended();
        if !self.books.lock().vms.get(name).is_some_and(is_due) {
            return;
        }
        self.await_pager(name);
        self.store_ending(name);
        let mut books = self.books.lock();
        if let Some(entry) = books.vms.get_mut(name).filter(|it| is_due(it)) {
            let vm = std::mem::replace(&mut entry.handle, Handle::Gone);
            self.announce_state(&mut books, name);
            books.unbook(name);
            drop((books, vm));
        }
    }

    /// Gives back the DRAM of a VM that did not start, and puts its `status` back.
    pub fn lay_up(&self, name: &str, status: StatusReader) {
        self.await_pager(name);
        let mut books = self.books.lock();
        books.unbook(name);
        if let Ok(entry) = books.vm_mut(name) {
            (entry.status, entry.handle) = (status, Handle::Gone);
        }
    }

    /// Says why a VM did not start when no request was waiting to hear it.
    pub fn note_failure(&self, name: &str, reason: String) {
        let mut books = self.books.lock();
        let Some(entry) = (books.vms.get_mut(name)).filter(|it| matches!(it.handle, Handle::Gone))
        else {
            return;
        };
        let status = VmStatus {
            state: State::Failed,
            reason: Some(reason),
            ..entry.status.read()
        };
        // It may have been failed before, for another reason.
        (entry.status, entry.announced) = (StatusReader::new(status), State::Starting);
        self.announce_state(&mut books, name);
        drop(books);
        self.store_ending(name);
    }

    /// If that fails, the next daemon only knows less about the VM.
    fn store_ending(&self, name: &str) {
        let Ok(VmStatus {
            state,
            reason: Some(reason),
            ..
        }) = self.vm(name)
        else {
            return;
        };
        let stored = self.amend_record(name, |record| {
            record.stays_down |= reason == POWERED_OFF;
            let failed = state == State::Failed;
            record.ending = Some(Ending { failed, reason });
        });
        if let Err(Refusal::Failed(error)) = stored {
            tracing::warn!(vm = name, "{error}");
        }
    }

    /// Stores a change to a VM's record. One that is being created or deleted has none.
    pub fn amend_record(
        &self,
        name: &str,
        change: impl FnOnce(&mut VmRecord),
    ) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        let before = self.books.lock().vm(name)?.record.clone();
        let mut record = before.clone().ok_or_else(|| busy(name))?;
        change(&mut record);
        if before.as_ref() != Some(&record) {
            state.save_vm(name, &record).map_err(failed)?;
            self.books.lock().vm_mut(name)?.record = Some(record);
        }
        Ok(())
    }
}
