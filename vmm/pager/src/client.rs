//! The supervisor's handle on a pager process.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use bellows_policy::tuning::{GREETING_TIMEOUT, REPLY_TIMEOUT};
use bellows_policy::{Death, Objectives, Rung, Survey};
use bellows_process::{PidFd, channel};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::Signal;
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Pid;

use crate::address_space::AddressSpace;
use crate::back_end::BackEnd;
use crate::copying::Copy;
use crate::error::{During, Error, Result};
use crate::guest_memory::GuestMemory;
use crate::protocol::{BlockStatus, PROCESS_NAME, Reply, Request, VERSION, VmOptions};
use crate::region::Region;
use crate::sys::huge;

const LAST_WORDS_BYTES: usize = 512;
/// Room for a few shipments, so that a pager need not wait for its reader after each.
const COPY_BACKLOG_BYTES: usize = 512 << 10;

/// A running pager. Dropping it kills the process, which loses nothing.
#[derive(Debug)]
pub struct Pager {
    pid: u32,
    process: PidFd,
    /// Absent if an earlier supervisor started it.
    child: Option<Child>,
    socket: UnixStream,
    pin_test: Option<Result<(), String>>,
}

impl Pager {
    /// Starts `command`, a program that calls [`main`](crate::server::main) when it is named
    /// [`PROCESS_NAME`].
    ///
    /// The pager gets a process group of its own. It exits when this process does, unless it has
    /// been told to [`linger`](Self::linger).
    pub fn spawn(mut command: Command, objectives: Objectives) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair().during("create the pager's socket")?;
        if fail::has_failpoints() {
            command.envs(std::env::vars_os().filter(|(name, _)| name == "FAILPOINTS"));
        }
        command
            .arg0(PROCESS_NAME)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0);
        let mut child = command.spawn().during("start the pager")?;
        drop(command);
        let process = PidFd::open(child.id())
            .inspect_err(|_| drop((child.kill(), child.wait())))
            .during("open the pager's pidfd")?;
        let mut pager = Self {
            pid: child.id(),
            process,
            child: Some(child),
            pin_test: None,
            socket,
        };
        pager.greet()?;
        pager.set_objectives(objectives)?;
        Ok(pager)
    }

    /// Takes charge of a lingering pager, as [`GuestMemory::pager`] gave it, through a connection
    /// to its listener. One that does not answer as this build expects is killed.
    pub fn adopt((pid, process): (u32, PidFd), socket: UnixStream) -> Result<Self> {
        let mut pager = Self {
            pid,
            process,
            child: None,
            pin_test: None,
            socket,
        };
        pager.greet()?;
        Ok(pager)
    }

    fn greet(&mut self) -> Result<()> {
        let wait = |socket: &UnixStream, timeout| {
            (socket.set_read_timeout(Some(timeout))).during("configure the pager's socket")
        };
        wait(&self.socket, GREETING_TIMEOUT)?;
        let status = self.status()?;
        self.pin_test = status.pin_test;
        match status.protocol {
            VERSION => wait(&self.socket, REPLY_TIMEOUT),
            other => Err(Error::Refused(format!(
                "the pager speaks protocol {other}, and this build speaks {VERSION}"
            ))),
        }
    }

    /// Succeeds if the pager leaves pinned pages in RAM, and else says why it cannot tell them.
    pub fn pin_test(&self) -> Result<()> {
        let too_old = || Err("the pager is older than the test; run `bellows upgrade`".to_owned());
        let outcome = self.pin_test.clone().unwrap_or_else(too_old);
        outcome.map_err(Error::NoPinTest)
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The process.
    pub fn process(&self) -> &PidFd {
        &self.process
    }

    /// Has the pager outlive this process for as long as one of its VMs does, and take its next
    /// supervisor from `listener`.
    pub fn linger(&mut self, listener: &UnixListener) -> Result<()> {
        self.tell(&Request::Linger, &[listener.as_fd()])
    }

    /// Has the pager signal `eventfd` when its status changes, once between two requests.
    pub fn notify(&mut self, eventfd: BorrowedFd<'_>) -> Result<()> {
        self.tell(&Request::Notify, &[eventfd])
    }

    /// Holds all paging until [`Self::resume`], so that the VMs of a block that was on `rung` can
    /// be attached without one taking DRAM that the next already has.
    pub fn take_over(&mut self, rung: Rung) -> Result<()> {
        self.tell(&Request::TakeOver(rung), &[])
    }

    /// Ends [`Self::take_over`].
    pub fn resume(&mut self) -> Result<()> {
        self.tell(&Request::Resume, &[])
    }

    /// Starts paging a VM whose VMM has mapped `memory`, or takes it over from a dead pager.
    pub fn attach(
        &mut self,
        name: &str,
        memory: &GuestMemory,
        space: &AddressSpace,
        options: VmOptions,
    ) -> Result<()> {
        self.attach_shared(name, memory, space, &[], options)
    }

    /// Like [`Self::attach`], for memory that `back_ends` map too.
    pub fn attach_shared(
        &mut self,
        name: &str,
        memory: &GuestMemory,
        space: &AddressSpace,
        back_ends: &[Arc<BackEnd>],
        options: VmOptions,
    ) -> Result<()> {
        if options.direct_io {
            self.pin_test()?;
        }
        let request = Request::Attach {
            name: name.to_owned(),
            regions: space.regions(memory.ram())?,
            options,
            back_ends: regions_of(back_ends, memory)?,
            huge_pages: huge::are_allowed_for(space.pid()) && huge::huge_pages().is_ok(),
            has_heritage: memory.heritage.is_some(),
        };
        let mut fds = memory.descriptors().to_vec();
        fds.extend([
            space.uffd.as_fd(),
            space.pidfd.as_fd(),
            space.pagemap.as_fd(),
        ]);
        fds.extend(space.discard_gate.as_ref().map(AsFd::as_fd));
        fds.extend(memory.heritage().into_iter().flatten());
        fds.extend(back_ends.iter().flat_map(|it| it.descriptors()));
        self.tell(&request, &fds)
    }

    /// Names all the back ends that map a VM's `memory`, and takes note of where they have it now.
    pub fn share(
        &mut self,
        name: &str,
        memory: &GuestMemory,
        back_ends: &[Arc<BackEnd>],
    ) -> Result<()> {
        let request = Request::Share {
            name: name.to_owned(),
            back_ends: regions_of(back_ends, memory)?,
        };
        let fds: Vec<_> = back_ends.iter().flat_map(|it| it.descriptors()).collect();
        self.tell(&request, &fds)
    }

    /// Starts to copy a VM's memory while its guest runs. `may_pin` says that its VMM may let devices
    /// write to that memory.
    pub fn start_copy(&mut self, name: &str, may_pin: bool) -> Result<Copy> {
        let (ours, theirs) = UnixStream::pair().during("create a socket for the copy")?;
        (theirs.set_nonblocking(true)).during("create a socket for the copy")?;
        // Where the host allows less, the copy is only slower.
        let _ = setsockopt(&theirs, sockopt::SndBufForce, &COPY_BACKLOG_BYTES);
        let name = name.to_owned();
        self.tell(&Request::Copy { name, may_pin }, &[theirs.as_fd()])?;
        Ok(Copy(ours))
    }

    /// Stops paging a VM. Its files stay whole, and its faults wait.
    pub fn detach(&mut self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.tell(&Request::Detach { name }, &[])
    }

    /// Changes the block's objectives.
    pub fn set_objectives(&mut self, objectives: Objectives) -> Result<()> {
        self.tell(&Request::SetObjectives(objectives), &[])
    }

    /// Compresses up to `pages` pages towards `keep_unused` or a lowered purchase.
    pub fn visit(&mut self, pages: u32) -> Result<BlockStatus> {
        self.call(&Request::Visit { pages }, &[])
    }

    /// Moves all threads but the one that serves faults to `cores`, and gives them read-ahead and
    /// the ring's visits as well. The pager itself may not choose cores.
    pub fn offload_to(&mut self, cores: &CpuSet) -> Result<()> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid));
        let pinned = threads.and_then(|threads| {
            threads
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
                .filter(|&thread| thread != self.pid.cast_signed())
                .try_for_each(|thread| Ok(sched_setaffinity(Pid::from_raw(thread), cores)?))
        });
        // If the pager has died, that is the error to report.
        self.tell(&Request::Offload, &[])?;
        pinned.during("move the pager's threads to the offload cores")
    }

    /// Evicts a sample of a VM's pages, and starts to time their refaults.
    pub fn start_survey(&mut self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.tell(&Request::StartSurvey { name }, &[])
    }

    /// What has become of the sample.
    pub fn end_survey(&mut self, name: &str) -> Result<Survey> {
        let name = name.to_owned();
        let survey = self.call(&Request::EndSurvey { name }, &[])?.survey;
        survey.ok_or_else(|| Error::Refused("the pager sent no survey".to_owned()))
    }

    /// The block and its VMs, now.
    pub fn status(&mut self) -> Result<BlockStatus> {
        self.call(&Request::Status, &[])
    }

    fn tell(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.call(request, fds).map(drop)
    }

    fn call(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<BlockStatus> {
        let exchange = channel::send(&self.socket, request, fds)
            .and_then(|()| channel::receive::<Reply>(&self.socket));
        match exchange {
            Ok((reply, _)) => Ok(reply?),
            // A late reply would answer the wrong request.
            Err(cause) => Err(self.bury(&cause)),
        }
    }

    /// Ends the pager, and says what became of it.
    fn bury(&mut self, cause: &io::Error) -> Error {
        self.process.kill();
        let status = self.child.as_mut().and_then(|child| child.wait().ok());
        let signal = status.and_then(|status| Signal::try_from(status.signal()?).ok());
        let (death, ending) = match (cause.kind(), status.and_then(|s| s.code()), signal) {
            (ErrorKind::WouldBlock, ..) => (Death::Crashed, "did not answer".to_owned()),
            (ErrorKind::InvalidData, ..) => (Death::Crashed, format!("made no sense ({cause})")),
            (_, Some(code), _) => (Death::Crashed, format!("exited with status {code}")),
            _ if self.child.is_none() => (
                Death::Killed,
                "ended, and only the daemon that started it could know why".to_owned(),
            ),
            (_, _, None | Some(Signal::SIGKILL)) => (Death::Killed, "was killed".to_owned()),
            (_, _, Some(signal)) => (Death::Crashed, format!("died of {signal}")),
        };
        let ending = match self.last_words().filter(|words| !words.is_empty()) {
            Some(words) => format!("{ending}: {words}"),
            None => ending,
        };
        Error::Lost { death, ending }
    }

    fn last_words(&mut self) -> Option<String> {
        let mut pipe = self.child.as_mut()?.stderr.take()?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).ok()?;
        let mut bytes = [0; LAST_WORDS_BYTES];
        let length = pipe.read(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(&bytes[..length]);
        Some(text.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

fn regions_of(back_ends: &[Arc<BackEnd>], memory: &GuestMemory) -> Result<Vec<Vec<Region>>> {
    (back_ends.iter().map(|it| it.regions(memory.ram()))).collect()
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.process.kill();
        let _ = self.child.as_mut().map(Child::wait);
    }
}
