//! The transfers under way: how far each has come, and which VM it keeps others away from.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use bellows_api::{Refusal, Transfer, conflict};
use parking_lot::Mutex;

struct Shared {
    kind: &'static str,
    progress: Mutex<Transfer>,
    is_called_off: AtomicBool,
}

/// A transfer's hold on a VM's name, until its last copy is dropped.
#[derive(Clone)]
pub struct Claim(Arc<Shared>);

impl Claim {
    /// Begins a step. Each is also a fail point, such as `snapshot.copying`.
    pub fn step(&self, step: &str) {
        let mut progress = self.0.progress.lock();
        step.clone_into(&mut progress.step);
        (progress.done_bytes, progress.total_bytes) = (0, 0);
        drop(progress);
        fail::fail_point!(&format!("{}.{step}", self.0.kind));
    }

    pub fn advance(&self, done_bytes: u64, total_bytes: u64) {
        let mut progress = self.0.progress.lock();
        (progress.done_bytes, progress.total_bytes) = (done_bytes, total_bytes);
    }

    /// Fails once the transfer has been called off.
    pub fn check(&self) -> io::Result<()> {
        match self.0.is_called_off.load(Ordering::Relaxed) {
            true => Err(io::Error::other(
                "the VM is being deleted, or the daemon is shutting down",
            )),
            false => Ok(()),
        }
    }

    /// A writer that fails from then on.
    pub fn watch<W>(&self, inner: W) -> Watched<W> {
        let claim = self.clone();
        Watched { inner, claim }
    }
}

pub struct Watched<W> {
    pub inner: W,
    claim: Claim,
}

impl<W: Write> Write for Watched<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.claim.check()?;
        self.inner.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// By the VM's name.
#[derive(Default)]
pub struct Transfers(BTreeMap<String, Weak<Shared>>);

impl Transfers {
    pub fn begin(&mut self, vm: &str, kind: &'static str) -> Result<Claim, Refusal> {
        self.expect_none(vm)?;
        self.0.retain(|_, it| it.strong_count() > 0);
        let progress = Transfer {
            vm: vm.to_owned(),
            kind: kind.to_owned(),
            step: "preparing".to_owned(),
            done_bytes: 0,
            total_bytes: 0,
        };
        let shared = Arc::new(Shared {
            kind,
            progress: Mutex::new(progress),
            is_called_off: false.into(),
        });
        self.0.insert(vm.to_owned(), Arc::downgrade(&shared));
        Ok(Claim(shared))
    }

    pub fn expect_none(&self, vm: &str) -> Result<(), Refusal> {
        let Some(shared) = self.0.get(vm).and_then(Weak::upgrade) else {
            return Ok(());
        };
        let kind = shared.kind;
        let detail = format!("the {kind} of VM {vm:?} is under way; try again after it");
        Err(conflict(None, detail))
    }

    /// Asks a VM's transfer to give up, and fails until it has.
    pub fn call_off(&self, vm: &str) -> Result<(), Refusal> {
        if let Some(shared) = self.0.get(vm).and_then(Weak::upgrade) {
            shared.is_called_off.store(true, Ordering::Relaxed);
        }
        self.expect_none(vm)
    }

    pub fn call_off_all(&self) {
        self.0.keys().for_each(|vm| drop(self.call_off(vm)));
    }

    pub fn list(&self) -> Vec<Transfer> {
        let all = self.0.values().filter_map(Weak::upgrade);
        all.map(|it| it.progress.lock().clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_has_one_transfer_at_a_time_which_can_be_called_off() {
        let mut transfers = Transfers::default();
        let mut out = transfers.begin("a", "snapshot").unwrap().watch(Vec::new());
        let _other = transfers.begin("b", "clone").unwrap();
        assert!(transfers.begin("a", "migration").is_err());
        out.write_all(b"1").unwrap();
        assert!(transfers.call_off("a").is_err() && out.write_all(b"2").is_err());
        drop(out);
        assert!(transfers.call_off("a").is_ok());
        assert_eq!(transfers.list().len(), 1);
        assert!(transfers.begin("a", "migration").unwrap().check().is_ok());
    }
}
