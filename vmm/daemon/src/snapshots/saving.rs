//! Saves a running VM. A snapshot, a suspension and a migration all begin so.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_api::{
    Disk, NewSnapshot, Refusal, Saved, State, check_absolute, conflict, failed, invalid,
};
use bellows_drivers::can_save;
use bellows_runtime::{Freeze, Saver, Unfinished};

use super::files::{NewFile, check_replaceable};
use super::manifest::{Home, Manifest};
use crate::books::busy;
use crate::daemon::Daemon;
use crate::entries::Handle;
use crate::transfers::{Claim, Watched};

/// A VM that one request alone may save.
pub struct Saving {
    pub claim: Claim,
    pub manifest: Manifest,
    saver: Saver,
}

/// A snapshot that lacks only its end.
pub struct Copied<W: Write> {
    unfinished: Unfinished<Watched<W>>,
    manifest: Vec<u8>,
    claim: Claim,
}

impl Saving {
    /// Copies the VM to `out`. Its guest stands still from near the end until the freeze is dropped.
    pub fn copy<W: Write + Send>(&mut self, out: W) -> Result<(Copied<W>, Freeze)> {
        let claim = self.claim.clone();
        claim.step("copying");
        let progress = |done_bytes, total_bytes| claim.advance(done_bytes, total_bytes);
        let (unfinished, freeze) = self.saver.copy(claim.watch(out), progress)?;
        claim.step("frozen");
        self.manifest.note_disks()?;
        let copied = Copied {
            unfinished,
            manifest: self.manifest.encode()?,
            claim,
        };
        Ok((copied, freeze))
    }
}

impl<W: Write + Send> Copied<W> {
    /// Also returns how much was written in all.
    pub fn finish(self) -> Result<(W, u64)> {
        self.claim.step("finishing");
        let (out, bytes) = self.unfinished.finish(&self.manifest)?;
        Ok((out.inner, bytes))
    }
}

impl Daemon {
    /// Claims a running VM for a transfer of this `kind`.
    pub fn begin_saving(&self, name: &str, kind: &'static str) -> Result<Saving, Refusal> {
        let refuse = |why: &str| conflict(None, format!("VM {name:?} cannot be saved: {why}"));
        let seed = self.state.lock().seed(name);
        let mut books = self.books.lock();
        if books.closing {
            return Err(conflict(None, "the daemon is shutting down"));
        }
        let entry = books.vm_to_steer(name)?;
        let status = entry.status();
        let saver = match &entry.handle {
            _ if status.state.has_ended() => return Err(refuse("it is not running")),
            Handle::Live(..) if entry.is_shutting_down => {
                return Err(refuse("it is shutting down"));
            }
            Handle::Live(vm, _) if status.state != State::Starting => vm.saver(),
            _ => return Err(busy(name)),
        };
        can_save(&status).map_err(|error| refuse(&format!("{error:#}")))?;
        let (block, paused) = (entry.block.clone(), entry.is_paused_on_request());
        let home = match &books.blocks[&block] {
            own if own.ephemeral && block == name => Home::own(own.terms),
            _ => Home::Block(block),
        };
        let mut manifest = Manifest::new(books.definition(name)?, home, status.labels);
        manifest.paused = paused;
        let claim = books.transfers.begin(name, kind)?;
        drop(books);
        if manifest.definition.cloud_init.is_some() {
            let read = fs::read(&seed).with_context(|| format!("cannot read {seed:?}"));
            manifest.seed = Some(read.map_err(failed)?);
        }
        Ok(Saving {
            claim,
            manifest,
            saver,
        })
    }

    /// Returns once the file is on the disk.
    pub fn snapshot(&self, name: &str, request: &NewSnapshot) -> Result<Saved, Refusal> {
        let (started, path) = (Instant::now(), &request.file);
        check_absolute("file", path)?;
        let mut saving = self.begin_saving(name, "snapshot")?;
        let unusable =
            |error| invalid("file", format!("cannot write the file {path:?}: {error:#}"));
        let file =
            (self.check_target(path).and_then(|()| NewFile::beside(path))).map_err(unusable)?;
        let save = || -> Result<(u64, Duration, _)> {
            let (copied, freeze) = saving.copy(file)?;
            let (pause, freeze) = (freeze.elapsed(), request.stop.then_some(freeze));
            let (mut file, file_bytes) = copied.finish()?;
            file.sync()?;
            saving.claim.step("placing");
            self.check_target(path)?;
            file.replace(path)?;
            Ok((file_bytes, pause, freeze))
        };
        let (file_bytes, pause, freeze) =
            save().map_err(|error| failed(error.context(format!("cannot save VM {name:?}"))))?;
        if freeze.is_some() {
            saving.claim.step("stopping");
            self.amend_record(name, |record| record.stays_down = true)?;
            self.pull_plug(name)?;
        } else {
            self.let_go(name)?;
        }
        Ok(Saved {
            file_bytes,
            seconds: started.elapsed().as_secs_f64(),
            pause_seconds: pause.as_secs_f64(),
        })
    }

    /// Refuses a place for a snapshot at which it would destroy something of a VM's.
    fn check_target(&self, path: &Path) -> Result<()> {
        let is_state = |folder| self.state.lock().contains(folder);
        ensure!(
            !path.parent().is_some_and(is_state),
            "it is in the daemon's state directory"
        );
        let books = self.books.lock();
        let definitions: Vec<_> = (books.vms.keys().flat_map(|it| books.definition(it))).collect();
        drop(books);
        let files = definitions.into_iter().flat_map(|vm| {
            let disks = (vm.disks.into_iter()).flat_map(|text| Disk::parse(text.as_ref()));
            let others = [vm.kernel, vm.initrd, vm.firmware].into_iter().flatten();
            (disks.map(|disk| disk.path).chain(others)).map(move |file| (vm.name.clone(), file))
        });
        check_replaceable(path, files)
    }
}
