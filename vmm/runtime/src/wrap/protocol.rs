//! What a wrapper and its host say to each other.
//!
//! 1. The wrapper sends a [`Request`], and gets a [`Grant`] or a refusal.
//! 2. When the VMM has mapped the RAM, and is held there, its tracer sends the monitor's
//!    handles, the userfaultfd and any gate. It hears that the pager is ready, or a refusal.
//!
//! Every message after the first is a [`Verdict`] with descriptors. No process id is ever sent: the
//! host learns it from the lock that the VMM takes on its lease.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bellows_api::NewVm;
use bellows_process::channel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Version 2 has [`Needs`]. A request that has none is still of version 1, which any daemon takes.
const VERSION: u64 = 2;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a grant lasts. A VMM may wait for its own clients before it maps its RAM.
pub const MAPPING_TIMEOUT: Duration = Duration::from_secs(300);

/// The one refusal that is no news to whoever started the VMM.
#[derive(Debug, thiserror::Error)]
#[error("the VMM has exited")]
pub struct VmmExited;

impl VmmExited {
    /// Whether that is all there is to a tracer's error.
    pub fn caused(error: &anyhow::Error) -> bool {
        error.is::<Self>() || error.root_cause().downcast_ref() == Some(&nix::errno::Errno::ESRCH)
    }
}

type Verdict<T = ()> = Result<T, String>;

/// Where the daemon whose API is at `socket` takes wrapped VMs.
pub fn socket_beside(socket: &Path) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push(".wrap");
    path.into()
}

/// A wrapper's wish for a VM.
#[derive(Serialize, Deserialize)]
pub struct Request {
    version: u64,
    /// The VM.
    pub vm: NewVm,
    /// The number that the descriptor store will have in the VMM.
    #[serde(rename = "vault_fd")]
    pub(super) store_fd: RawFd,
    /// The wrapper can read a grant that allows direct I/O.
    #[serde(default)]
    pub(super) asks_for_direct_io: bool,
    /// It can read one that allows huge pages, and whoever started it has not banned them.
    #[serde(default)]
    pub(super) asks_for_huge_pages: bool,
    #[serde(default)]
    pub(super) needs: Needs,
}

/// What a VM takes beyond one RAM file the size of its memory.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Needs {
    /// The size of its first RAM file.
    pub ram_bytes: Option<u64>,
    /// It may map more RAM, or share it, and so has a gate.
    pub maps_more: bool,
    /// Its virtio-fs devices.
    pub virtio_fs: Vec<String>,
    /// It has a port for the agent.
    pub agent: bool,
}

impl Request {
    pub(super) fn new(vm: NewVm, store_fd: RawFd, needs: Needs) -> Self {
        Self {
            version: if needs == Needs::default() {
                1
            } else {
                VERSION
            },
            vm,
            store_fd,
            asks_for_direct_io: true,
            asks_for_huge_pages: nix::sys::prctl::get_thp_disable() == Ok(false),
            needs,
        }
    }

    /// The size of its first RAM file, where that is not the VM's memory.
    pub fn ram_bytes(&self) -> Option<u64> {
        self.needs.ram_bytes
    }

    pub(super) fn send(&self, link: &UnixStream) -> Result<Grant> {
        channel::send(link, self, &[]).context("cannot reach the host")?;
        let (terms, fds) = hear_with(link, "the host")?;
        let (direct_io, huge_pages) = match terms {
            Terms::SmallPages(direct_io) => (direct_io.unwrap_or(false), false),
            Terms::HugePages { direct_io } => (direct_io, true),
        };
        let mut fds = fds.into_iter();
        let mut next = || fds.next().context("the host sent too few files");
        Ok(Grant {
            ram: next()?,
            lease: next()?,
            store: hear(link, "the host")?.pop(),
            device: hear(link, "the host")?.pop(),
            agent: match self.needs.agent {
                true => hear(link, "the host")?.pop(),
                false => None,
            },
            direct_io,
            huge_pages,
        })
    }

    /// The host's wait for the first step.
    pub fn receive(link: &UnixStream) -> Result<Self> {
        link.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let (request, _) = channel::receive::<Value>(link)?;
        let version = &request["version"];
        ensure!(
            version
                .as_u64()
                .is_some_and(|it| (1..=VERSION).contains(&it)),
            "the wrapper speaks protocol {version}, and the daemon {VERSION}; restart the daemon"
        );
        Ok(serde_json::from_value(request)?)
    }
}

/// What the VMM is to start with.
pub struct Grant<T = OwnedFd> {
    pub ram: T,
    /// For the VMM to lock.
    pub lease: T,
    /// Only if the VM can be adopted by a later daemon.
    pub store: Option<T>,
    /// `/dev/userfaultfd`, if the host can open it.
    pub device: Option<T>,
    /// The VMM's end of the agent's port, if it has one.
    pub agent: Option<T>,
    /// Its pagers will leave pinned pages in RAM.
    pub direct_io: bool,
    /// They may put its RAM on huge pages. The host decides, as a confined wrapper cannot see its settings.
    pub huge_pages: bool,
}

/// What a grant allows. To a wrapper that asked for nothing, this is a plain verdict.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Terms {
    /// With direct I/O, or not.
    SmallPages(Option<bool>),
    HugePages {
        direct_io: bool,
    },
}

impl Grant<BorrowedFd<'_>> {
    pub fn send(&self, link: &UnixStream) -> Result<()> {
        let direct_io = self.direct_io;
        let terms = match self.huge_pages {
            true => Terms::HugePages { direct_io },
            false => Terms::SmallPages(direct_io.then_some(true)),
        };
        agree_with(link, terms, &[self.ram, self.lease])?;
        agree(link, self.store.as_slice())?;
        agree(link, self.device.as_slice())?;
        self.agent.map_or(Ok(()), |agent| agree(link, &[agent]))
    }
}

pub fn agree(link: &UnixStream, fds: &[impl AsFd]) -> Result<()> {
    agree_with(link, (), fds)
}

fn agree_with(link: &UnixStream, terms: impl Serialize, fds: &[impl AsFd]) -> Result<()> {
    let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
    channel::send(link, &Verdict::Ok(terms), &fds).context("the other side has gone")
}

/// Says how things went. If nobody is left to hear it, the VMM has ended too.
pub fn conclude<T>(link: &UnixStream, outcome: &Result<T>) {
    let verdict: Verdict = outcome.as_ref().map(drop).map_err(|e| format!("{e:#}"));
    let _ = channel::send(link, &verdict, &[]);
}

/// The descriptors of the next verdict, or its refusal.
pub fn hear(link: &UnixStream, from: &str) -> Result<Vec<OwnedFd>> {
    hear_with(link, from).map(|((), fds)| fds)
}

/// The host's wait for the second step.
pub fn await_mapping(link: &UnixStream, timeout: Duration) -> Result<Vec<OwnedFd>> {
    link.set_read_timeout(Some(timeout))?;
    hear(link, "the VMM")
}

fn hear_with<T: DeserializeOwned>(link: &UnixStream, from: &str) -> Result<(T, Vec<OwnedFd>)> {
    match channel::receive::<Verdict<T>>(link) {
        Ok((Ok(terms), fds)) => Ok((terms, fds)),
        // Version 1 has only text for a refusal.
        Ok((Err(why), _)) if why == VmmExited.to_string() => bail!(VmmExited),
        Ok((Err(why), _)) => bail!(why),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("{from} has gone"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            let seconds = link.read_timeout()?.unwrap_or_default().as_secs();
            bail!("{from} did not map its RAM within {seconds} s")
        }
        Err(error) => Err(error).with_context(|| format!("cannot hear {from}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_without_huge_pages_are_those_of_older_hosts_and_wrappers() {
        for (text, terms) in [
            ("null", Terms::SmallPages(None)),
            ("true", Terms::SmallPages(Some(true))),
            (
                r#"{"direct_io":false}"#,
                Terms::HugePages { direct_io: false },
            ),
        ] {
            assert_eq!(serde_json::to_string(&terms).unwrap(), text);
            assert_eq!(serde_json::from_str::<Terms>(text).unwrap(), terms);
        }
    }

    #[test]
    fn a_stalled_wrapper_is_not_awaited_for_ever() {
        let (host, _wrapper) = UnixStream::pair().unwrap();
        let error = await_mapping(&host, Duration::from_millis(1)).unwrap_err();
        assert!(error.to_string().contains("did not map its RAM"), "{error}");
    }
}
