//! Has a thread that waits to map something map one of our RAM files in its place.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_process::divert::{Diverted, OwnFilters};
use bellows_process::gate::{Held, Listener};
use bellows_process::trace::open_device;
use nix::errno::Errno;
use parking_lot::RwLock;

use super::gates;

/// Shared by all who have a thread diverted, whose process would be killed if this one ended.
static DIVERTING: RwLock<()> = RwLock::new(());
const DIVERSION_TIMEOUT: Duration = Duration::from_secs(5);

/// Waits until no VMM or back end has a thread diverted, and lets none be again. Call it before the
/// process exits.
pub fn stop_diverting() {
    std::mem::forget(DIVERTING.try_write_for(DIVERSION_TIMEOUT));
}

/// Runs `work` on a thread of its own. A tracee that dies is not reported to its parent until the
/// thread that traced it has ended.
pub fn as_tracer<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let _diverting = DIVERTING.read();
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|it| std::panic::resume_unwind(it))
}

/// A mapping that its process cannot touch yet.
pub struct Closed {
    pub address: u64,
    /// A new one of that process, if one was asked for.
    pub userfaultfd: Option<OwnedFd>,
}

/// A call at a gate, and what is to be done with it.
pub struct Swap<'a> {
    pub gate: &'a Listener,
    pub call: &'a Held,
    pub ram: &'a File,
    pub filters: OwnFilters,
    pub needs_userfaultfd: bool,
    /// The descriptor that the call names is to become one of `ram` that can only write. That still
    /// punches holes, but no process can map it unless it comes to a gate.
    pub replaces_descriptor: bool,
}

/// The numbers that the process has been given.
struct Given {
    ram: RawFd,
    device: Option<RawFd>,
}

impl Swap<'_> {
    /// `secure` runs once the file is mapped, and before it can be touched. After an error the call
    /// has failed. If a signal has ended the call's wait, nothing is done, and it comes again.
    pub fn run(self, secure: impl FnOnce(Closed) -> Result<()> + Send) -> Result<()> {
        let outcome = match self.give() {
            Err(error) if error.downcast_ref() == Some(&Errno::ENOENT) => Ok(()),
            given => given.and_then(|given| as_tracer(|| self.divert(&given, secure))),
        };
        outcome.inspect_err(|_| self.gate.refuse(self.call, Errno::ENOMEM))
    }

    fn give(&self) -> Result<Given> {
        let give = |file: &File| self.gate.give(self.call, file);
        let reopen = || {
            let path = format!("/proc/self/fd/{}", self.ram.as_raw_fd());
            File::options().write(true).open(path)
        };
        if let Some(number) = gates::descriptor(self.call).filter(|_| self.replaces_descriptor) {
            self.gate.give_as(self.call, reopen()?, Some(number))?;
        }
        let device = open_device().filter(|_| self.needs_userfaultfd);
        Ok(Given {
            ram: give(self.ram)?,
            device: device.as_ref().map(give).transpose()?,
        })
    }

    fn divert(&self, given: &Given, secure: impl FnOnce(Closed) -> Result<()>) -> Result<()> {
        let mut thread = Diverted::take(self.call.thread, self.filters)?;
        let next = thread.call();
        if (next.number, next.arguments) != (self.call.number, self.call.arguments) {
            let mut given = [Some(given.ram), given.device].into_iter();
            return Ok(given.try_for_each(|fd| fd.map_or(Ok(()), |fd| thread.tracee().close(fd)))?);
        }
        match self.map(&mut thread, given, secure) {
            Ok(address) => Ok(thread.open_mapping(address)?),
            Err(error) => {
                thread.fail(Errno::ENOMEM);
                Err(error)
            }
        }
    }

    fn map(
        &self,
        thread: &mut Diverted,
        given: &Given,
        secure: impl FnOnce(Closed) -> Result<()>,
    ) -> Result<u64> {
        let address = thread.map_closed(given.ram);
        let tracee = thread.tracee();
        tracee.close(given.ram)?;
        let userfaultfd = (self.needs_userfaultfd).then(|| tracee.userfaultfd(given.device));
        let address = address.context("cannot map guest RAM")?;
        secure(Closed {
            address,
            userfaultfd: userfaultfd.transpose()?,
        })?;
        Ok(address)
    }
}
