//! Saves and loads QEMU's state, as a migration that leaves RAM out.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use super::request::{Qmp, Request, Step};
use super::state_file::StateFile;
use super::survey::Survey;
use crate::driver::Fatal;

/// What QEMU calls the descriptor that it is given.
const NAME: &str = "state";
/// An event tells of a migration's end. In case that is missed, QEMU is also asked this often.
const QUERY_PACE: Duration = Duration::from_millis(50);

/// Where the guest's state is.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// In QEMU alone.
    Live,
    /// On its way to the file.
    Saving,
    /// In both, since the guest has not run.
    Kept,
    /// In the file alone.
    Unloaded,
    /// On its way to QEMU.
    Loading,
}

pub struct Migration {
    file: StateFile,
    phase: Phase,
    survey: Survey,
    /// Where a save is to go.
    target: Option<File>,
    outcome: Option<Result<()>>,
    /// The pager serves the RAM.
    may_load: bool,
    /// What an adopted QEMU has said of its last migration.
    inherited: Option<Value>,
    pub queried_at: Option<Instant>,
}

impl Migration {
    /// That of a QEMU which boots, or else waits for what `file` has.
    pub fn new(file: StateFile) -> Self {
        Self {
            phase: match file.has_stream() {
                true => Phase::Unloaded,
                false => Phase::Live,
            },
            file,
            survey: Survey::default(),
            target: None,
            outcome: None,
            may_load: false,
            inherited: None,
            queried_at: None,
        }
    }

    /// Asks what an earlier daemon has left. [`Self::rejoin`] must follow.
    pub fn inquire(&mut self, qmp: &mut Qmp) {
        self.phase = Phase::Live;
        qmp.request(
            Request::Migration(Step::Inquire),
            "query-migrate",
            json!({}),
        );
    }

    /// `run_state` is the answer to a `query-status` that was sent after [`Self::inquire`].
    pub fn rejoin(&mut self, run_state: &Value) -> Result<()> {
        let last = self.inherited.take().unwrap_or_default();
        let is_incoming = run_state["status"] == "inmigrate";
        self.phase = match last["status"].as_str() {
            None | Some("none") if is_incoming => Phase::Unloaded,
            _ if is_incoming => Phase::Loading,
            None | Some("none" | "failed" | "cancelled") => Phase::Live,
            Some("completed") if run_state["running"] == true => Phase::Live,
            Some("completed") if self.file.has_stream() => Phase::Kept,
            Some("completed") => Phase::Live,
            // Also a load that has ended between the two answers. The next look settles either.
            Some(_) => Phase::Saving,
        };
        // The last daemon's pager has the RAM, or the VM would not have been adopted.
        self.may_load = true;
        if self.phase == Phase::Live {
            self.file.clear()?;
        }
        Ok(())
    }

    /// Whether the guest must be neither started nor stopped. QEMU would stop it again at the end
    /// of a save.
    pub fn is_moving(&self) -> bool {
        !matches!(self.phase, Phase::Live | Phase::Kept)
    }

    /// Whether the guest has to stay as it is.
    pub fn holds_guest(&self) -> bool {
        self.phase != Phase::Live || self.is_asked_to_save()
    }

    pub fn is_asked_to_save(&self) -> bool {
        self.target.is_some()
    }

    pub fn is_loaded(&self) -> bool {
        !matches!(self.phase, Phase::Unloaded | Phase::Loading)
    }

    pub fn allow_load(&mut self) {
        self.may_load = true;
    }

    pub fn prepare(&mut self, qmp: &mut Qmp) {
        if self.phase == Phase::Live {
            self.survey.begin(qmp);
        }
    }

    pub fn save(&mut self, target: File) -> Result<()> {
        if !self.is_loaded() && !self.may_load {
            bail!("the VM is still being restored");
        }
        (self.target, self.outcome) = (Some(target), None);
        Ok(())
    }

    pub fn saved(&self) -> Option<Result<()>> {
        match &self.outcome {
            Some(Ok(())) => Some(Ok(())),
            Some(Err(error)) => Some(Err(anyhow!("{error:#}"))),
            None if self.is_asked_to_save() => None,
            None => Some(Err(anyhow!("no save has begun"))),
        }
    }

    /// Ends the save that is asked for, if any. QEMU may still be writing.
    pub fn give_up(&mut self, why: anyhow::Error) {
        if self.target.take().is_some() {
            self.outcome = Some(Err(why));
        }
    }

    pub fn on_resume(&mut self) -> Result<()> {
        if self.phase == Phase::Kept {
            self.phase = Phase::Live;
            self.file.clear()?;
        }
        Ok(())
    }

    /// Takes in the data of a `MIGRATION` event.
    pub fn on_event(&mut self, data: &Value) {
        match data["status"].as_str() {
            Some("completed") if self.is_under_way() => self.phase = Phase::Kept,
            // Only an answer says why.
            Some("failed" | "cancelled") => self.queried_at = None,
            _ => {}
        }
    }

    pub fn on_reply(
        &mut self,
        qmp: &mut Qmp,
        request: &Request,
        answer: Result<Value, String>,
    ) -> Result<()> {
        match (request, answer) {
            (Request::Survey(question), answer) => self.survey.on_reply(qmp, *question, answer),
            (Request::Migration(Step::Inquire), answer) => self.inherited = answer.ok(),
            (Request::Migration(Step::Query), Ok(answer)) => match answer["status"].as_str() {
                Some(status @ ("failed" | "cancelled")) => {
                    self.fail(answer["error-desc"].as_str().unwrap_or(status))?;
                }
                _ => self.on_event(&answer),
            },
            // A descriptor that is refused makes it refuse to start, too.
            (Request::Migration(Step::Start), Err(why)) => self.fail(&why)?,
            _ => {}
        }
        Ok(())
    }

    fn is_under_way(&self) -> bool {
        matches!(self.phase, Phase::Saving | Phase::Loading)
    }

    fn fail(&mut self, why: &str) -> Result<()> {
        match self.phase {
            Phase::Loading => bail!(Fatal(format!("QEMU cannot load the VM's state: {why}"))),
            Phase::Saving => {
                self.phase = Phase::Live;
                self.give_up(anyhow!("QEMU cannot save the VM's state: {why}"));
                self.file.clear()?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes the next step. `is_stopped` says that the guest stands still, or will by the time that
    /// QEMU reads another request.
    pub fn advance(&mut self, qmp: &mut Qmp, is_stopped: bool) -> Result<()> {
        match self.phase {
            Phase::Unloaded => {
                let begun = self.begin_load(qmp);
                begun.map_err(|error| Fatal(format!("{error:#}")))?;
            }
            Phase::Saving | Phase::Loading => {
                if self.queried_at.is_none_or(|at| at.elapsed() >= QUERY_PACE) {
                    self.queried_at = Some(Instant::now());
                    qmp.request(Request::Migration(Step::Query), "query-migrate", json!({}));
                }
            }
            _ if !is_stopped => {}
            Phase::Live if self.is_asked_to_save() => {
                if let Err(error) = self.begin_save(qmp) {
                    self.give_up(error);
                }
            }
            Phase::Live => {}
            Phase::Kept => {
                if let Some(mut target) = self.target.take() {
                    self.outcome = Some(self.file.copy_to(&mut target));
                }
            }
        }
        Ok(())
    }

    fn begin_save(&mut self, qmp: &mut Qmp) -> Result<()> {
        self.survey.begin(qmp);
        // An answer about the last migration must not be taken for one about this.
        let steps = [Step::Pass, Step::Start, Step::Query].map(Request::Migration);
        if !steps.iter().any(|step| qmp.awaits(step))
            && let Some(header) = self.survey.outcome().transpose()?
        {
            self.start(qmp, "migrate", self.file.begin(&header)?);
            self.phase = Phase::Saving;
        }
        Ok(())
    }

    fn begin_load(&mut self, qmp: &mut Qmp) -> Result<()> {
        self.survey.begin(qmp);
        if self.may_load
            && let Some(here) = self.survey.outcome().transpose()?
        {
            let (saved, stream) = self.file.open()?;
            here.cpu.check_replaces(&saved.cpu)?;
            self.start(qmp, "migrate-incoming", stream);
            self.phase = Phase::Loading;
        }
        Ok(())
    }

    fn start(&mut self, qmp: &mut Qmp, command: &str, stream: File) {
        let name = json!({"fdname": NAME});
        qmp.request_with(Request::Migration(Step::Pass), "getfd", name, stream.into());
        let uri = json!({"uri": format!("fd:{NAME}")});
        qmp.request(Request::Migration(Step::Start), command, uri);
        self.queried_at = Some(Instant::now());
    }
}
