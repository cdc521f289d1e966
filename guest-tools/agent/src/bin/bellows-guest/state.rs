//! The folder in which the agent leaves the host's figures for `status`.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bellows_guest::{Decoder, Figures, Message};

/// Locked for as long as the agent lives.
const ALIVE: &str = "alive";
/// One line of the protocol, which carries its version.
const FIGURES: &str = "figures";

/// The agent's hold on the folder.
pub struct Writer {
    dir: PathBuf,
    _alive: File,
}

impl Writer {
    pub fn claim(dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        Ok(Self {
            _alive: replace(&dir.join(ALIVE), |file| file.lock())?,
            dir: dir.to_owned(),
        })
    }

    pub fn save(&self, figures: Figures) -> io::Result<()> {
        let line = Message::Figures(figures).encode();
        replace(&self.dir.join(FIGURES), |mut file| {
            file.write_all(line.as_bytes())
        })
        .map(drop)
    }
}

/// Replaces a file atomically. Other users can open it, and so lock it, only once it is prepared.
fn replace(path: &Path, prepare: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
    let draft = path.with_extension("new");
    absent_is_none(fs::remove_file(&draft))?;
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft)?;
    prepare(&file)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    fs::rename(&draft, path)?;
    Ok(file)
}

fn absent_is_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn agent_is_running(dir: &Path) -> io::Result<bool> {
    let alive = absent_is_none(File::open(dir.join(ALIVE)))?;
    match alive.map(|file| file.try_lock_shared()) {
        None | Some(Ok(())) => Ok(false),
        Some(Err(TryLockError::WouldBlock)) => Ok(true),
        Some(Err(TryLockError::Error(error))) => Err(error),
    }
}

/// The latest figures and their age.
pub fn load(dir: &Path) -> io::Result<Option<(Figures, Duration)>> {
    let Some(file) = absent_is_none(File::open(dir.join(FIGURES)))? else {
        return Ok(None);
    };
    let age = file.metadata()?.modified()?.elapsed();
    // After the clock is set back, old figures must not pass for new.
    let age = age.unwrap_or_else(|ahead| ahead.duration());
    let mut decoder = Decoder::default();
    let text = io::read_to_string(file)?;
    match text.bytes().find_map(|byte| decoder.push(byte)) {
        Some(Message::Figures(figures)) => Ok(Some((figures, age))),
        _ => Err(io::Error::other(
            "the figures are damaged, or from a newer agent",
        )),
    }
}
