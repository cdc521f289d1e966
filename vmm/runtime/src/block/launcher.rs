//! Starts pagers, and finds those of an earlier daemon by the sockets on which they wait.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use bellows_pager::{Error, Pager};
use bellows_policy::Objectives;
use bellows_policy::tuning::REAP_EVERY;
use bellows_process::PidFd;
use bellows_process::cgroup::Cgroup;
use parking_lot::Mutex;

use crate::bell::News;
use crate::cores::Cores;

/// An executable that stays the same whatever becomes of its path.
#[derive(Clone)]
pub struct Program(Arc<File>);

impl Program {
    /// Holds on to the file that is at `path` now.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).custom_flags(libc::O_PATH).open(path)?;
        Ok(Self(Arc::new(file)))
    }

    /// Starts a pager with no VMs.
    pub fn spawn(&self, objectives: Objectives, cgroup: Option<&Cgroup>) -> Result<Pager> {
        let mut command = Command::new(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        command.env_clear();
        if let Some(cgroup) = cgroup {
            cgroup.admit(&mut command);
        }
        Ok(Pager::spawn(command, objectives)?)
    }
}

/// How long a pager lives.
pub enum PagerLifetime {
    /// No longer than this process.
    Parent,
    /// As long as its VMs run.
    Vms,
    /// The same, and it waits for the next daemon on a socket in this folder.
    Adoptable(File),
}

/// What all pagers of this process have in common.
pub struct PagerLauncher {
    program: Mutex<Program>,
    lifetime: PagerLifetime,
    offload_cpus: Option<Cores>,
    /// How many VMs share the cost of this process.
    pub running_vms: AtomicU64,
    /// Of all of its blocks and their VMs.
    pub news: News,
}

impl PagerLauncher {
    /// Its pagers run this program.
    pub fn new(lifetime: PagerLifetime, offload_cpus: Option<Cores>) -> Result<Arc<Self>> {
        let program =
            Program::open("/proc/self/exe".as_ref()).context("cannot open this program")?;
        Ok(Arc::new(Self {
            program: Mutex::new(program),
            lifetime,
            offload_cpus,
            running_vms: AtomicU64::new(1),
            news: News::default(),
        }))
    }

    /// Moves a pager's background work to the cores that are set aside for it, if any are.
    pub(super) fn offload(&self, pager: &mut Pager) -> Result<()> {
        let cores = self.offload_cpus.as_ref();
        match cores.map_or(Ok(()), |cores| pager.offload_to(&cores.0)) {
            Err(error @ Error::Lost { .. }) => return Err(error.into()),
            // A core that has gone offline is no reason to leave a guest without a pager.
            Err(error) => tracing::warn!(%error, "cannot use the offload cores"),
            Ok(()) => {}
        }
        Ok(())
    }

    pub(super) fn program(&self) -> Program {
        self.program.lock().clone()
    }

    /// Changes what later pagers run.
    pub fn set_program(&self, program: Program) {
        *self.program.lock() = program;
    }

    /// Going through the descriptor keeps an address short, however long the folder's path is.
    fn folder(&self) -> Option<PathBuf> {
        let PagerLifetime::Adoptable(folder) = &self.lifetime else {
            return None;
        };
        Some(format!("/proc/self/fd/{}", folder.as_raw_fd()).into())
    }

    fn socket(&self, pid: u32) -> Option<PathBuf> {
        Some(self.folder()?.join(pid.to_string()))
    }

    /// Lets a pager outlive this process, if any may.
    pub(super) fn let_linger(&self, pager: &mut Pager) -> Result<()> {
        if matches!(self.lifetime, PagerLifetime::Parent) {
            return Ok(());
        }
        self.forget(pager.pid());
        // On a full disk the pager still lingers. The next daemon cannot reach it, and replaces it.
        let listener = match self.socket(pager.pid()).map(UnixListener::bind) {
            Some(Ok(listener)) => listener,
            _ => unreachable_listener()?,
        };
        listener.set_nonblocking(true)?;
        Ok(pager.linger(&listener)?)
    }

    /// Takes charge of a pager that lingers.
    pub(super) fn adopt(&self, pager: (u32, PidFd)) -> Result<Pager> {
        let path = self.socket(pager.0).context("no pager lingers here")?;
        Ok(Pager::adopt(pager, UnixStream::connect(path)?)?)
    }

    /// Removes the socket of a pager that has ended.
    pub(super) fn forget(&self, pid: u32) {
        let _ = self.socket(pid).map(fs::remove_file);
    }

    /// Removes the sockets of all pagers but these, once they have ended. One whose last VMM has just
    /// been killed holds that VM's DRAM until it notices.
    pub fn forget_all_but(&self, pids: &[u32]) {
        let entries = self.folder().and_then(|folder| fs::read_dir(folder).ok());
        let names = entries.into_iter().flatten().flatten();
        names
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(|pid| !pids.contains(pid))
            .for_each(|pid| {
                // A process that has only come by its id does not listen.
                let listens = |path| UnixStream::connect(path).is_ok();
                if let Ok(pager) = PidFd::open(pid)
                    && self.socket(pid).is_some_and(listens)
                {
                    pager.has_exited(10 * REAP_EVERY);
                }
                self.forget(pid);
            });
    }
}

fn unreachable_listener() -> Result<UnixListener> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    Ok(UnixListener::bind(folder.path().join("socket"))?)
}
