//! The state through which the guest is paused, saved and stopped.

use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

use crate::protocol::{SaveOutcome, Status};
use crate::x86::Ending;

/// A kick that lands just before a vCPU enters the guest is lost, so kicks are repeated.
const KICK_INTERVAL: Duration = Duration::from_millis(10);

/// Where the threads meet. Its lock is never held over anything that can wait.
#[derive(Default)]
pub(crate) struct Switchboard {
    state: Mutex<State>,
    changed: Condvar,
}

/// A request to write the guest's state to a file.
pub(crate) struct Save {
    pub id: u64,
    pub file: File,
}

/// What the machine's thread has to do next.
pub(crate) enum Duty {
    /// The vCPUs stay parked until [`Switchboard::finish_save`].
    Save(Save),
    /// Pause the devices if they run, and the other way round.
    ToggleDevices,
    End(Ending),
}

#[derive(Default)]
struct State {
    wanted_running: bool,
    /// From when a boot's vCPUs exist until the next reboot.
    has_guest: bool,
    ending: Option<Ending>,
    /// vCPU threads that are neither parked nor finished.
    active: usize,
    reboots: u64,
    waiting_save: Option<Save>,
    is_saving: bool,
    latest_save_id: u64,
    last_save: Option<SaveOutcome>,
}

impl State {
    fn may_run(&self) -> bool {
        self.wanted_running && self.ending.is_none() && !self.is_saving
    }

    fn obstacle_to_saving(&self) -> Option<&'static str> {
        match (self.ending, self.has_guest, self.reboots) {
            (None, true, _) => None,
            (None, false, 0) => Some("the guest has not been booted yet"),
            (None | Some(Ending::Reset), ..) => Some("the guest is rebooting"),
            (Some(Ending::PowerOff), ..) => Some("the guest has powered off"),
        }
    }

    fn refuse_waiting_save(&mut self, cause: Option<&str>) {
        if let Some(save) = self.waiting_save.take_if(|_| cause.is_some()) {
            self.last_save = Some(SaveOutcome::new(save.id, cause));
        }
    }
}

impl Switchboard {
    pub fn want_running(&self, running: bool) {
        let mut state = self.state.lock();
        state.refuse_waiting_save(running.then_some("the guest was resumed before it stood still"));
        if std::mem::replace(&mut state.wanted_running, running) != running {
            self.changed.notify_all();
        }
    }

    /// Pauses the guest and has it saved. This replaces a save that has not begun.
    pub fn want_saved(&self, id: u64, file: Option<File>) {
        self.update(|state| {
            state.latest_save_id = id;
            match (file, state.obstacle_to_saving()) {
                (Some(file), None) => {
                    (state.wanted_running, state.waiting_save) = (false, Some(Save { id, file }));
                }
                (_, cause) => {
                    let cause = cause.or(Some("the VMM could not receive the file"));
                    state.waiting_save = None;
                    state.last_save = Some(SaveOutcome::new(id, cause));
                }
            }
        });
    }

    pub fn finish_save(&self, id: u64, result: Result<()>) {
        let error = result.err().map(|error| format!("{error:#}"));
        self.update(|state| {
            state.is_saving = false;
            // A later save may have been refused meanwhile, and its outcome must stay.
            if id == state.latest_save_id {
                state.last_save = Some(SaveOutcome::new(id, error.as_deref()));
            }
        });
    }

    pub fn last_save(&self) -> Option<SaveOutcome> {
        self.state.lock().last_save.clone()
    }

    /// All but the balloon.
    pub fn status(&self) -> Status {
        let state = self.state.lock();
        Status {
            running: state.active > 0,
            reboots: state.reboots,
            powered_off: state.ending == Some(Ending::PowerOff),
            ..Status::default()
        }
    }

    /// Waits until the guest is wanted running, or returns a save that is wanted first.
    pub fn wait_until_wanted(&self) -> Option<Save> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            !state.wanted_running && state.waiting_save.is_none()
        });
        state.waiting_save.take()
    }

    /// From now on there is something to save.
    pub fn admit_guest(&self) {
        self.update(|state| state.has_guest = true);
    }

    pub fn begin_reboot(&self) {
        self.update(|state| {
            (state.ending, state.has_guest) = (None, false);
            state.reboots += 1;
        });
    }

    /// Waits for the machine's next duty, and calls `kick` while vCPUs run that should not.
    pub fn next_duty(&self, devices_paused: bool, kick: impl Fn()) -> Duty {
        let mut state = self.state.lock();
        loop {
            if !state.may_run() && state.active > 0 {
                kick();
                self.changed.wait_for(&mut state, KICK_INTERVAL);
            } else if let Some(ending) = state.ending {
                let cause = state.obstacle_to_saving();
                state.refuse_waiting_save(cause);
                return Duty::End(ending);
            } else if let Some(save) = state.waiting_save.take() {
                state.is_saving = true;
                return Duty::Save(save);
            } else if devices_paused == state.wanted_running {
                return Duty::ToggleDevices;
            } else {
                self.changed.wait(&mut state);
            }
        }
    }

    /// Parks a vCPU while the guest is paused, and says whether this boot goes on.
    pub fn wait_for_turn(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            !state.may_run() && state.ending.is_none()
        });
        state.active += usize::from(state.may_run());
        state.may_run()
    }

    pub fn may_run(&self) -> bool {
        self.state.lock().may_run()
    }

    pub fn end_turn(&self, ending: Option<Ending>) {
        self.update(|state| {
            state.active -= 1;
            state.ending = state.ending.or(ending);
        });
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }
}
