//! The state directory: what a daemon leaves for the next, so that it can adopt the VMs.
//!
//! Each record is a file that is replaced in one step, so a kill leaves the old one or the new.

mod directory;
mod record;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_api::Name;

use self::directory::open_private;
pub use self::directory::{create_parent, create_private};
pub use self::record::{BlockRecord, Ending, OwnDisk, VmRecord, expect_version};
use self::record::{Marker, OwnDisks, Record, Tickets};

const MARKER: &str = "state.json";
const TICKETS: &str = "tickets.json";
const BLOCKS: &str = "blocks";
const VMS: &str = "vms";
const PAGERS: &str = "pagers";
const USAGE: &str = "usage";
/// No name starts with a dot, so this is no record's.
const DRAFT: &str = ".draft";
/// A source asks about its ticket for less than a minute, and far fewer VMs come and go in that time.
const TICKETS_KEPT: usize = 1024;

/// A state directory that this process has to itself.
pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

/// What the last daemon left.
pub struct Records {
    pub blocks: BTreeMap<String, BlockRecord>,
    pub vms: BTreeMap<String, VmRecord>,
    /// The VMs that have a lease, whether or not they have a record.
    pub leases: Vec<String>,
}

/// A record that is on the disk, and not yet in force.
#[must_use]
pub struct Draft {
    from: PathBuf,
    to: PathBuf,
}

impl Draft {
    /// Writes what is to become the file `to`. A folder has one draft at a time.
    pub fn write(folder: &Path, to: PathBuf, bytes: &[u8]) -> Result<Self> {
        let from = folder.join(DRAFT);
        let write = || {
            let mut draft = open_private(&from, true)?;
            draft.write_all(bytes)?;
            draft.sync_data()
        };
        write().with_context(|| format!("cannot write {to:?}"))?;
        Ok(Self { from, to })
    }

    pub fn commit(self) -> Result<()> {
        fs::rename(&self.from, &self.to).with_context(|| format!("cannot write {:?}", self.to))?;
        sync_folder_of(&self.to);
        Ok(())
    }
}

impl StateDir {
    /// Takes the directory and reads it. One that is refused stays as it is.
    pub fn open(path: &Path) -> Result<(Self, Records)> {
        Self::try_open(path).with_context(|| format!("cannot use the state directory {path:?}"))
    }

    fn try_open(path: &Path) -> Result<(Self, Records)> {
        let marked = path.join(MARKER).exists();
        if marked {
            read::<Marker>(&path.join(MARKER))?;
        }
        let mut state = Self {
            _lock: directory::claim(path)?,
            path: std::path::absolute(path)?,
        };
        let records = Records {
            blocks: state.read_all(BLOCKS)?,
            vms: state.read_all(VMS)?,
            leases: state.names(VMS, ".lease")?,
        };
        for folder in [BLOCKS, VMS, PAGERS] {
            create_private(&path.join(folder))?;
        }
        if !marked {
            state.draft(MARKER.as_ref(), &Marker {})?.commit()?;
        }
        Ok((state, records))
    }

    /// The names for which `folder` has a file that ends in `suffix`.
    fn names(&self, folder: &str, suffix: &str) -> Result<Vec<String>> {
        let entries = match fs::read_dir(self.path.join(folder)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot list its folder {folder}"))?,
        };
        let mut names = Vec::new();
        for entry in entries {
            let file = entry?.file_name();
            let name = file.to_str().and_then(|file| file.strip_suffix(suffix));
            let name = name.filter(|name| name.parse::<Name>().is_ok());
            names.extend(name.map(str::to_owned));
        }
        Ok(names)
    }

    fn read_all<T: Record>(&self, folder: &str) -> Result<BTreeMap<String, T>> {
        let record = |name: String| {
            let record = read(&self.path.join(file_of(folder, &name)))?;
            Ok((name, record))
        };
        let names = self.names(folder, ".json")?;
        names.into_iter().map(record).collect()
    }

    fn draft(&mut self, file: &Path, record: &impl Record) -> Result<Draft> {
        let text = record::encode(record)?;
        Draft::write(&self.path, self.path.join(file), text.as_bytes())
    }

    /// The next draft replaces this one.
    pub fn draft_block(&mut self, name: &str, record: &BlockRecord) -> Result<Draft> {
        self.draft(&file_of(BLOCKS, name), record)
    }

    pub fn save_vm(&mut self, name: &str, record: &VmRecord) -> Result<()> {
        self.draft(&file_of(VMS, name), record)?.commit()
    }

    pub fn remove_block(&mut self, name: &str) -> Result<()> {
        remove(&self.path.join(file_of(BLOCKS, name)))
    }

    pub fn remove_vm(&mut self, name: &str) -> Result<()> {
        remove(&self.path.join(file_of(VMS, name)))
    }

    /// The file that a VM's VMM keeps locked for as long as it runs.
    pub fn lease(&self, name: &str) -> Result<File> {
        let path = self.lease_path(name);
        let file = open_private(&path, false);
        file.with_context(|| format!("cannot open {path:?}"))
    }

    /// Where a VM's seed for cloud-init is, if it has one.
    pub fn seed(&self, name: &str) -> PathBuf {
        self.path.join(VMS).join(format!("{name}.seed"))
    }

    /// Its lease comes first, by which the next daemon finds the files of a VM that has no record.
    pub fn save_seed(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.lease(name)?;
        Draft::write(&self.path, self.seed(name), bytes)?.commit()
    }

    /// Where a VM's memory is while it is suspended.
    pub fn image(&self, name: &str) -> PathBuf {
        self.path.join(VMS).join(format!("{name}.snapshot"))
    }

    pub fn remove_image(&mut self, name: &str) -> Result<()> {
        remove(&self.image(name))
    }

    /// The disks that are deleted with a VM.
    pub fn own_disks(&self, name: &str) -> Result<Vec<OwnDisk>> {
        Ok(read_or_default::<OwnDisks>(&self.path.join(disks_file_of(name)))?.disks)
    }

    /// As with a seed, the lease comes first.
    pub fn save_own_disks(&mut self, name: &str, disks: Vec<OwnDisk>) -> Result<()> {
        if disks.is_empty() {
            return remove(&self.path.join(disks_file_of(name)));
        }
        self.lease(name)?;
        (self.draft(&disks_file_of(name), &OwnDisks { disks })?).commit()
    }

    /// Whether a VM that arrived with this ticket has been deleted.
    pub fn has_ticket(&self, ticket: &str) -> Result<bool> {
        let Tickets { tickets } = read_or_default(&self.path.join(TICKETS))?;
        Ok(tickets.iter().any(|it| it == ticket))
    }

    pub fn keep_ticket(&mut self, ticket: String) -> Result<()> {
        let Tickets { mut tickets } = read_or_default(&self.path.join(TICKETS))?;
        tickets.push(ticket);
        tickets.drain(..tickets.len().saturating_sub(TICKETS_KEPT));
        self.draft(TICKETS.as_ref(), &Tickets { tickets })?.commit()
    }

    /// Whether `folder` is the directory, or in it.
    pub fn contains(&self, folder: &Path) -> bool {
        let paths = folder
            .canonicalize()
            .ok()
            .zip(self.path.canonicalize().ok());
        paths.is_some_and(|(folder, own)| folder.starts_with(own))
    }

    /// Removes what a VM has beside its record.
    pub fn remove_files(&mut self, name: &str) -> Result<()> {
        for OwnDisk { path, inode } in self.own_disks(name)? {
            // A disk's storage that fails must not keep the next daemon from starting.
            if path.symlink_metadata().is_ok_and(|it| it.ino() == inode)
                && let Err(error) = remove(&path)
            {
                tracing::warn!(vm = name, "{error:#}");
            }
        }
        self.save_own_disks(name, Vec::new())?;
        self.remove_image(name)?;
        remove(&self.seed(name))?;
        remove(&self.lease_path(name))
    }

    fn lease_path(&self, name: &str) -> PathBuf {
        self.path.join(VMS).join(format!("{name}.lease"))
    }

    /// The folder of the history of usage, which need not exist yet.
    pub fn usage_folder(&self) -> PathBuf {
        self.path.join(USAGE)
    }

    /// The folder of the sockets on which pagers wait for the next daemon.
    pub fn pager_sockets(&self) -> PathBuf {
        self.path.join(PAGERS)
    }
}

fn file_of(folder: &str, name: &str) -> PathBuf {
    Path::new(folder).join(format!("{name}.json"))
}

fn disks_file_of(name: &str) -> PathBuf {
    Path::new(VMS).join(format!("{name}.disks"))
}

fn read<T: Record>(path: &Path) -> Result<T> {
    let bytes = fs::read(path).map_err(Into::into);
    let record = bytes.and_then(|bytes| record::decode(&bytes));
    record.with_context(|| format!("cannot read {path:?}"))
}

fn read_or_default<T: Record + Default>(path: &Path) -> Result<T> {
    match path.try_exists() {
        Ok(false) => Ok(T::default()),
        _ => read(path),
    }
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => (outcome.map(|()| sync_folder_of(path)))
            .with_context(|| format!("cannot remove {path:?}")),
    }
}

/// Makes a rename or a removal outlast a power failure. The change is in force either way, so a
/// failure is no reason to refuse its request.
fn sync_folder_of(path: &Path) {
    let folder = path.parent().unwrap_or(path);
    if let Err(error) = File::open(folder).and_then(|folder| folder.sync_all()) {
        tracing::warn!(%error, ?folder, "cannot sync a folder of the state directory");
    }
}
