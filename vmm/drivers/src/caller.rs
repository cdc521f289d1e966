//! Steers a VMM whose API blocks. A thread makes the calls, and a monitor only looks at its notes.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};

use crate::api::Refused;
use crate::driver::{Fatal, Observation, Wanted};

/// How often a VMM is asked while anything is afoot.
pub const BRISK: Duration = Duration::from_millis(100);

/// What a monitor and its thread share.
#[derive(Default)]
pub struct Notes {
    /// Absent until the first poll.
    pub wanted: Option<Wanted>,
    pub seen: Observation,
    pub presses_power_button: bool,
    /// The balloon's target is an older Bellows', although it looks like the operator's.
    pub is_target_ours: bool,
    /// Where the state is to be saved, until the thread takes that on.
    to_save: Option<File>,
    /// How the latest save has ended, until the monitor has said so.
    saved: Option<Result<()>>,
    /// The pager serves the RAM of a VMM that is being restored.
    pub may_load: bool,
    /// That VMM has its state.
    pub is_loaded: bool,
    /// When the calls that are under way began.
    calling_since: Option<Instant>,
    /// Why the VM could not be booted or restored.
    pub failure: Option<String>,
    /// Why the latest calls failed, until a poll has said so.
    error: Option<anyhow::Error>,
}

impl Notes {
    /// Has `write` make the save that is asked for, if there is one, and says whether there was.
    pub fn serve_save(notes: &Mutex<Self>, write: impl FnOnce(&File) -> Result<()>) -> bool {
        let Some(file) = notes.lock().to_save.take() else {
            return false;
        };
        let outcome = write(&file);
        let mut notes = notes.lock();
        // Whoever asked may have given up, and another may be waiting.
        notes.saved = notes.to_save.is_none().then_some(outcome);
        true
    }
}

/// The calls that one kind of VMM takes.
pub trait Conversation: Send + 'static {
    /// Comes once, first. After an error the guest will never run.
    fn open(&mut self, _notes: &Mutex<Notes>) -> Result<()> {
        Ok(())
    }

    /// Notes how the VMM is, asks it for what is wanted, and says how long to wait before the next look.
    fn reconcile(&mut self, notes: &Mutex<Notes>) -> Result<Duration>;

    /// Comes once, last.
    fn close(&mut self) {}
}

pub struct Caller {
    notes: Arc<Mutex<Notes>>,
    /// Wakes the thread. Dropping it makes the thread close the conversation.
    nudge: Option<Sender<()>>,
}

impl Caller {
    /// `seen` has a shared balloon if the VMM is wrapped.
    pub fn start(seen: Observation, mut conversation: impl Conversation) -> Result<Self> {
        let is_wrapped = seen.shared_balloon.is_some();
        let notes = Arc::new(Mutex::new(Notes {
            seen,
            ..Notes::default()
        }));
        let (shared, (nudge, nudges)) = (Arc::clone(&notes), mpsc::channel());
        thread::Builder::new()
            .name("vmm-caller".into())
            .spawn(move || {
                if let Err(error) = conversation.open(&shared) {
                    return shared.lock().failure = Some(format!("{error:#}"));
                }
                loop {
                    shared.lock().calling_since = Some(Instant::now());
                    let outcome = conversation.reconcile(&shared);
                    let rest = *outcome.as_ref().unwrap_or(&BRISK);
                    // With a refusal, a reboot or a power-off came between looking and asking. And a wrapped
                    // VMM closes its API on the way to an exit that must be its own.
                    let error = outcome
                        .err()
                        .filter(|error| !error.is::<Refused>() && !is_wrapped);
                    let mut notes = shared.lock();
                    (notes.calling_since, notes.error) = (None, error);
                    drop(notes);
                    if nudges.recv_timeout(rest) == Err(RecvTimeoutError::Disconnected) {
                        return conversation.close();
                    }
                }
            })?;
        Ok(Self {
            notes,
            nudge: Some(nudge),
        })
    }

    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock()
    }

    /// See [`crate::Monitor::poll`].
    pub fn poll(&self, wanted: Wanted) -> Result<Observation> {
        let mut notes = self.notes();
        if let Some(failure) = &notes.failure {
            bail!(Fatal(failure.clone()));
        }
        let waited = notes.calling_since.map(|since| since.elapsed());
        notes.seen.unanswered_for = waited.unwrap_or_default();
        // A save that has not begun by now has been given up.
        notes.to_save.take_if(|_| wanted.running);
        if notes.wanted.replace(wanted) != Some(wanted) {
            self.wake();
        }
        (notes.error.take()).map_or_else(|| Ok(notes.seen.clone()), Err)
    }

    fn wake(&self) {
        // A thread that has ended has said why.
        let _ = self.nudge.as_ref().map(|nudge| nudge.send(()));
    }

    /// See [`crate::Monitor::inherit_floor`].
    pub fn inherit_floor(&self, floor_bytes: Option<u64>) {
        let mut notes = self.notes();
        notes.is_target_ours = floor_bytes.is_none();
        if let Some(balloon) = &mut notes.seen.shared_balloon {
            balloon.floor_bytes = floor_bytes.unwrap_or(0);
        }
    }

    /// See [`crate::Monitor::save`].
    pub fn save(&self, file: File) -> Result<()> {
        let mut notes = self.notes();
        ensure!(
            notes.seen.shared_balloon.is_none(),
            "a wrapped VM is saved through its own monitor"
        );
        (notes.to_save, notes.saved) = (Some(file), None);
        self.wake();
        Ok(())
    }

    /// See [`crate::Monitor::saved`].
    pub fn saved(&self) -> Option<Result<()>> {
        self.notes().saved.take()
    }

    /// See [`crate::Monitor::load`].
    pub fn load(&self) -> bool {
        let mut notes = self.notes();
        if !std::mem::replace(&mut notes.may_load, true) {
            self.wake();
        }
        notes.is_loaded
    }

    pub fn press_power_button(&self) {
        self.notes().presses_power_button = true;
        self.wake();
    }

    pub fn close(&mut self) {
        self.nudge = None;
    }
}
