//! The agent's loop. Every turn ends in a sleep, so nothing that the host does can make it spin.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use bellows_guest::{Decoder, Identity, Line, Message, Receipt};

use crate::gauge::Gauge;
use crate::output::warn;
use crate::pace::Pace;
use crate::state::{self, Writer};
use crate::trim::Trimmer;
use crate::{identity, sys};

const REOPEN_EVERY: Duration = Duration::from_secs(1);
const SAVE_EVERY: Duration = Duration::from_millis(500);

pub fn run(path: &Path, dir: &Path) -> Result<ExitCode, String> {
    let unusable = |error| format!("cannot use {}: {error}", dir.display());
    if state::agent_is_running(dir).map_err(unusable)? {
        return Err(format!("an agent already runs in {}", dir.display()));
    }
    let mut agent = Agent {
        gauge: Gauge::open()?,
        state: Writer::claim(dir).map_err(unusable)?,
        pace: Pace::default(),
        trimmer: Trimmer::default(),
        decoder: Decoder::default(),
        save_after: Instant::now(),
        receipt: None,
        complaint: String::new(),
    };
    if let Err(error) = sys::refuse_oom_kill() {
        warn(&format!("the OOM killer may end the agent: {error}"));
    }
    if let Err(error) = sys::lock_memory() {
        warn(&format!("cannot lock the agent's memory: {error}"));
    }
    loop {
        let error = match sys::open_terminal(path) {
            Ok(port) => {
                check(&port, path)?;
                agent.serve(&port)?
            }
            // A sandbox that was made before the port forbids it for good, so only a new start
            // helps. Units in use restart the agent after any failure but status 2.
            Err(error) if error.raw_os_error() == Some(sys::EPERM) => {
                warn(&format!(
                    "cannot open {} in this sandbox: {error}",
                    path.display()
                ));
                return Ok(ExitCode::FAILURE);
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(format!("cannot open {}: {error}", path.display()));
            }
            // The driver may not have found the port yet.
            Err(error) => error,
        };
        agent.complain(format!("waiting for {}: {error}", path.display()));
        thread::sleep(REOPEN_EVERY);
    }
}

/// Refuses a port that the agent's lines would damage.
fn check(port: &File, path: &Path) -> Result<(), String> {
    let consoles = fs::read_to_string("/sys/class/tty/console/active").unwrap_or_default();
    let real = path.canonicalize().unwrap_or_default();
    let is_console = |name| real == Path::new("/dev").join(name);
    let problem = if !port.is_terminal() {
        "is not a terminal"
    } else if consoles.split_whitespace().any(is_console) {
        "is the kernel's console; boot with console=ttyS0"
    } else if port.try_lock().is_err() {
        "is in use by another agent"
    } else {
        return Ok(());
    };
    Err(format!("{} {problem}", path.display()))
}

struct Agent {
    gauge: Gauge,
    state: Writer,
    pace: Pace,
    trimmer: Trimmer,
    decoder: Decoder,
    save_after: Instant,
    /// For the latest identity.
    receipt: Option<Receipt>,
    complaint: String,
}

impl Agent {
    /// Runs until the port fails, and returns how it did.
    fn serve(&mut self, mut port: &File) -> Result<io::Error, String> {
        let mut outcome = sys::make_raw(port);
        while outcome.is_ok() {
            let (sample, cache) = self.gauge.sample()?;
            let trimming = self.trimmer.step(cache, sample.stall_percent);
            if self.pace.admit(Instant::now(), sample) {
                // The host drops a line that is cut short, and the next one replaces it.
                let line = Message::Report(sample).encode();
                outcome = unless_busy(port.write(line.as_bytes())).map(drop);
            }
            thread::sleep(self.pace.rest(trimming));
            outcome = outcome.and_then(|()| self.receive(port));
        }
        Ok(outcome.unwrap_err())
    }

    fn receive(&mut self, mut port: &File) -> io::Result<()> {
        let mut buffer = [0; 4096];
        let len = match unless_busy(port.read(&mut buffer))? {
            Some(0) => return Err(io::Error::other("the host hung up")),
            len => len.unwrap_or(0),
        };
        let (mut latest, mut identity) = (None, None);
        for &byte in &buffer[..len] {
            match self.decoder.push_any(byte) {
                Some(Line::Message(Message::Figures(figures))) => {
                    self.pace.answered();
                    latest = Some(figures);
                }
                Some(Line::Message(Message::KeepFree(bytes))) => self.trimmer.keep_free(bytes),
                Some(Line::Identity(given)) => identity = Some(given),
                _ => {}
            }
        }
        if let Some(figures) = latest.filter(|_| Instant::now() >= self.save_after) {
            self.save_after = Instant::now() + SAVE_EVERY;
            if let Err(error) = self.state.save(figures) {
                self.complain(format!("cannot save the host's figures: {error}"));
            }
        }
        if let Some(identity) = identity {
            self.pace.answered();
            // The host repeats the identity until it has a whole receipt.
            unless_busy(port.write(self.take(&identity).encode().as_bytes()))?;
        }
        Ok(())
    }

    fn take(&mut self, identity: &Identity) -> Receipt {
        if let Some(receipt) = self.receipt.filter(|it| it.id == identity.id()) {
            return receipt;
        }
        let receipt = *self.receipt.insert(identity::take(identity));
        if !receipt.is_success() {
            self.complain(receipt.to_string());
        }
        receipt
    }

    /// Says it once, however often it happens in a row.
    fn complain(&mut self, complaint: String) {
        if complaint != self.complaint {
            warn(&complaint);
            self.complaint = complaint;
        }
    }
}

fn unless_busy(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}
