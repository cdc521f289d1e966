//! How whoever saves a VM has its supervisor stop the guest and save its devices.

use std::fs::File;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use bellows_drivers::Monitor;
use parking_lot::{Condvar, Mutex};

/// A VMM flushes its disks in this time.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    /// A copy has begun, and the VMM has yet to hear of that.
    Announced,
    Copying,
    /// The VMM is to write its state to this file.
    Wanted(File),
    Asked,
    Done(Result<()>),
    /// That has been heard of.
    Frozen,
    /// The supervisor has gone.
    Closed,
}

#[derive(Default)]
pub struct Freezer {
    stage: Mutex<Stage>,
    changed: Condvar,
}

impl Freezer {
    /// For the saver. One has it at a time, until [`Self::thaw`].
    pub fn claim(&self) -> Result<()> {
        match &mut *self.stage.lock() {
            stage @ Stage::Idle => *stage = Stage::Announced,
            Stage::Closed => bail!("it has ended"),
            _ => bail!("it is being saved already"),
        }
        Ok(())
    }

    /// Has the state saved to `file`, and waits for that. `wake` tells the supervisor.
    pub fn freeze(&self, file: File, wake: impl FnOnce()) -> Result<()> {
        let mut stage = self.stage.lock();
        if !matches!(*stage, Stage::Closed) {
            *stage = Stage::Wanted(file);
        }
        wake();
        let is_pending = |stage: &mut Stage| matches!(stage, Stage::Wanted(_) | Stage::Asked);
        self.changed.wait_while_for(&mut stage, is_pending, TIMEOUT);
        if matches!(*stage, Stage::Closed) {
            bail!("it ended while it was being saved");
        }
        match std::mem::replace(&mut *stage, Stage::Frozen) {
            Stage::Done(outcome) => outcome,
            _ => Err(anyhow!(
                "its VMM did not save its state within {} s",
                TIMEOUT.as_secs()
            )),
        }
    }

    pub fn thaw(&self) {
        let mut stage = self.stage.lock();
        if !matches!(*stage, Stage::Closed) {
            *stage = Stage::Idle;
        }
    }

    /// Whether the guest is to stand still, and nothing is to be sent to it.
    pub fn is_freezing(&self) -> bool {
        let stage = self.stage.lock();
        matches!(
            *stage,
            Stage::Wanted(_) | Stage::Asked | Stage::Done(_) | Stage::Frozen
        )
    }

    /// Whether the saver waits for the supervisor.
    pub fn is_awaited(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Wanted(_) | Stage::Asked)
    }

    /// For the supervisor, after it has polled `monitor` with `running`.
    pub fn serve(&self, monitor: &mut dyn Monitor, running: bool) {
        let mut stage = self.stage.lock();
        *stage = match std::mem::take(&mut *stage) {
            Stage::Announced => {
                monitor.prepare_save();
                Stage::Copying
            }
            Stage::Wanted(file) if !running => match monitor.save(file) {
                Ok(()) => Stage::Asked,
                refused => Stage::Done(refused),
            },
            Stage::Asked => monitor.saved().map_or(Stage::Asked, Stage::Done),
            other => other,
        };
        self.changed.notify_all();
    }

    /// For the supervisor, before it ends the VMM.
    pub fn close(&self) {
        *self.stage.lock() = Stage::Closed;
        self.changed.notify_all();
    }
}
