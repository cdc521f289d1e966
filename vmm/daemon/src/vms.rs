//! VMs: showing, changing, pausing and deleting them.

use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bellows_api::{Disk, Event, NewVm, Refusal, VmPatch, VmStatus, conflict, failed, invalid};

use crate::books::{busy, not_ours};
use crate::daemon::Daemon;
use crate::entries::Handle;
use crate::serial::Serial;
use crate::state::StateDir;

const POLL: Duration = Duration::from_millis(10);
/// How long a deletion waits for a transfer to give up.
const CALL_OFF_TIMEOUT: Duration = Duration::from_secs(10);

impl Daemon {
    /// Every VM, by name.
    pub fn vms(&self) -> Vec<VmStatus> {
        let books = self.books.lock();
        books.vms.values().map(|vm| books.vm_status(vm)).collect()
    }

    pub fn vm(&self, name: &str) -> Result<VmStatus, Refusal> {
        let books = self.books.lock();
        books.vm(name).map(|vm| books.vm_status(vm))
    }

    pub fn serial(&self, name: &str) -> Result<Arc<Serial>, Refusal> {
        let books = self.books.lock();
        let entry = books.vm(name)?;
        if entry.is_wrapped() {
            let advice = "its console is where its command line put it";
            return Err(not_ours(name, advice));
        }
        Ok(Arc::clone(&entry.serial))
    }

    pub fn definition(&self, name: &str) -> Result<NewVm, Refusal> {
        self.books.lock().definition(name)
    }

    /// Changes a VM's labels or its autostart, in any state.
    pub fn patch_vm(&self, name: &str, patch: &VmPatch) -> Result<VmStatus, Refusal> {
        let mut state = self.state.lock();
        let record = self.books.lock().vm(name)?.record.clone();
        let mut record = record.ok_or_else(|| busy(name))?;
        record.labels = (record.labels.with(&patch.labels)).map_err(|e| invalid("labels", e))?;
        if let Some(autostart) = patch.autostart {
            record.definition = Some(NewVm {
                autostart,
                ..self.definition(name)?
            });
        }
        state.save_vm(name, &record).map_err(failed)?;
        if let Some(entry) = self.books.lock().vms.get_mut(name) {
            entry.record = Some(record);
        }
        self.vm(name)
    }

    /// Stops waiting for a wrapper, if that is where the VM is. True if it has left the books so.
    fn dismiss_wrapper(&self, name: &str) -> bool {
        let mut dismissed = false;
        loop {
            match self.books.lock().vms.get(name).map(|entry| &entry.handle) {
                Some(Handle::Awaited(link)) => drop(link.shutdown(Shutdown::Read)),
                handle => return dismissed && handle.is_none(),
            }
            dismissed = true;
            thread::sleep(POLL);
        }
    }

    /// Pulls a VM's plug, and returns once its DRAM is free. A transfer of it is called off first.
    pub fn delete_vm(&self, name: &str) -> Result<(), Refusal> {
        if self.dismiss_wrapper(name) {
            return Ok(());
        }
        let deadline = Instant::now() + CALL_OFF_TIMEOUT;
        loop {
            let Err(refusal) = self.books.lock().transfers.call_off(name) else {
                return self.remove_vm(name);
            };
            if Instant::now() >= deadline {
                return Err(refusal);
            }
            thread::sleep(POLL);
        }
    }

    /// The same, whether or not a transfer has it.
    pub fn remove_vm(&self, name: &str) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        if !self.books.lock().vm(name)?.is_settled() {
            return Err(busy(name));
        }
        self.bequeath(&mut state, name).map_err(failed)?;
        // With its record gone, the next daemon finishes the job if this one is killed.
        state.remove_vm(name).map_err(failed)?;
        let handle = self.books.lock().vms.get_mut(name).map(|entry| {
            entry.record = None;
            std::mem::replace(&mut entry.handle, Handle::Busy)
        });
        drop(state);
        if let Some(Handle::Live(mut vm, _)) = handle {
            vm.stop();
        }
        let closed = self.release(name);
        self.announce(Event::VmDeleted {
            vm: name.to_owned(),
        });
        if let Some(block) = closed {
            self.announce(Event::BlockDeleted { block });
        }
        Ok(())
    }

    /// Sees to what must outlast a VM: its ticket, and those of its own disks that others may be using.
    fn bequeath(&self, state: &mut StateDir, name: &str) -> anyhow::Result<()> {
        let mut disks = state.own_disks(name)?;
        let (count, books) = (disks.len(), self.books.lock());
        let Some(record) = books.vm(name)?.record.clone() else {
            return Ok(());
        };
        let others = books.vms.keys().filter(|it| count > 0 && *it != name);
        let others: Vec<_> = others.flat_map(|it| books.definition(it)).collect();
        drop(books);
        for disk in others.iter().flat_map(|it| &it.disks) {
            let theirs = Disk::parse(disk.as_ref())?.path.metadata();
            disks.retain(|own| !theirs.as_ref().is_ok_and(|it| it.ino() == own.inode));
        }
        disks.retain(|_| record.handed_to.is_none());
        if disks.len() < count {
            state.save_own_disks(name, disks)?;
        }
        (record.ticket).map_or(Ok(()), |ticket| state.keep_ticket(ticket))
    }

    /// Stops or restarts a VM's vCPUs. Asking for the state that it has is no error.
    pub fn set_paused(&self, name: &str, paused: bool) -> Result<VmStatus, Refusal> {
        let (status, before) = {
            let mut books = self.books.lock();
            let entry = books.vm_to_steer(name)?;
            let before = match &entry.handle {
                _ if entry.state().has_ended() => {
                    return Err(conflict(None, format!("VM {name:?} has ended")));
                }
                _ if entry.is_wrapped() => {
                    let advice = "pause and resume it through its own monitor";
                    return Err(not_ours(name, advice));
                }
                Handle::Live(vm, _) => vm.set_paused(paused),
                _ => return Err(busy(name)),
            };
            (entry.status.clone(), before)
        };
        if status.wait_until_paused(paused) {
            return self.vm(name);
        }
        if let Some(Handle::Live(vm, _)) = self.books.lock().vms.get(name).map(|vm| &vm.handle) {
            vm.set_paused(before);
        }
        let detail = format!("the VMM of {name:?} does not answer, so the VM stays as it was");
        Err(conflict(None, detail))
    }

    /// Admits no more VMs, and deletes those that are not to outlive the daemon.
    pub fn shut_down(&self) {
        let names: Vec<_> = {
            let mut books = self.books.lock();
            books.closing = true;
            books.transfers.call_off_all();
            books.vms.keys().cloned().collect()
        };
        self.launcher.news.tell();
        if self.settings.stop_vms_on_exit {
            thread::scope(|scope| {
                for name in &names {
                    scope.spawn(|| self.delete_vm(name));
                }
            });
        }
        // They may be holding a block, or be in the middle of ending its pager.
        for watcher in self.watchers.lock().drain(..) {
            let _ = watcher.join();
        }
        // A block that no VM holds would leave its cgroup behind.
        let idle = self.books.lock().retire_idle_pagers();
        drop(idle);
    }
}
