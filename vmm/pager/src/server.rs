//! The pager process: one thread that waits for faults, finished batches and requests.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bellows_policy::Objectives;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::time::TimeSpec;

use crate::engine::{Engine, Guest};
use crate::error::During;
use crate::protocol::{Reply, Request};
use crate::{Error, PROCESS_NAME, Result, channel};

/// Epoll tokens. A guest's token is its first page id, which is smaller.
const CONTROL: u64 = u64::MAX;
const WORKER: u64 = u64::MAX - 1;
const POLL_TIME: Duration = Duration::from_micros(80);

/// Runs a pager on the socket that is standard input, until that closes.
pub fn main() -> ExitCode {
    // A panic on the worker thread must end the whole pager, so that it gets replaced.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    match Server::start().and_then(Server::run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{PROCESS_NAME}: {error}");
            ExitCode::FAILURE
        }
    }
}

struct Server {
    socket: UnixStream,
    epoll: Epoll,
    engine: Engine,
    /// How the latest request went, until that has been sent.
    outcome: Option<Result<()>>,
    /// The latest wait was shorter than [`POLL_TIME`].
    polling: bool,
}

impl Server {
    fn start() -> Result<Self> {
        nix::sys::prctl::set_name(&CString::new(PROCESS_NAME).during("name the process")?)
            .during("name the process")?;
        // SAFETY: ignoring a signal runs no code. A file-size limit must fail a spill, not kill us.
        unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }.during("ignore SIGXFSZ")?;
        let socket = UnixStream::from(
            io::stdin()
                .as_fd()
                .try_clone_to_owned()
                .during("take the control socket")?,
        );
        let engine = Engine::new(Objectives::new(0))?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).during("create an epoll set")?;
        epoll
            .add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, CONTROL))
            .during("watch the control socket")?;
        // Edge-triggered, so that the counter need never be read.
        let finished = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, WORKER);
        epoll
            .add(engine.worker_event(), finished)
            .during("watch the worker")?;
        Ok(Self {
            socket,
            epoll,
            engine,
            outcome: None,
            polling: false,
        })
    }

    fn run(mut self) -> Result<()> {
        let mut events = [EpollEvent::empty(); 32];
        loop {
            let timeout = self.engine.work()?;
            if !self.engine.is_visiting() && !self.reply()? {
                return Ok(());
            }
            let ready = self
                .await_events(&mut events, timeout)
                .during("wait for events")?;
            for event in &events[..ready] {
                match event.data() {
                    CONTROL if !self.take_request()? => return Ok(()),
                    CONTROL | WORKER => {}
                    base => self.engine.read_events(base as u32)?,
                }
            }
        }
    }

    /// While events follow each other closely, polls for a moment before it sleeps. Waking up would
    /// take longer than serving the fault.
    fn await_events(&mut self, events: &mut [EpollEvent], timeout: Duration) -> nix::Result<usize> {
        let started = Instant::now();
        let mut ready = 0;
        while ready == 0 && self.polling && started.elapsed() < POLL_TIME.min(timeout) {
            // Anyone else who wants this core comes first.
            std::thread::yield_now();
            ready = self.wait(events, Duration::ZERO.into())?;
        }
        if ready == 0 {
            ready = self.wait(events, timeout.into())?;
        }
        if !timeout.is_zero() {
            self.polling = ready > 0 && started.elapsed() < POLL_TIME;
        }
        Ok(ready)
    }

    /// `epoll_wait` counts in milliseconds, too coarse for retrying a fault, and nix has no
    /// `epoll_pwait2`.
    fn wait(&self, events: &mut [EpollEvent], timeout: TimeSpec) -> nix::Result<usize> {
        use std::os::fd::AsRawFd;
        let (epoll, no_mask) = (self.epoll.0.as_raw_fd(), std::ptr::null::<libc::sigset_t>());
        // SAFETY: `EpollEvent` is a transparent `epoll_event`, and the kernel writes at most
        // `events.len()` of them.
        let ready = unsafe {
            libc::syscall(
                libc::SYS_epoll_pwait2,
                epoll,
                events.as_mut_ptr(),
                events.len(),
                std::ptr::from_ref::<libc::timespec>(timeout.as_ref()),
                no_mask,
                0,
            )
        };
        match Errno::result(ready) {
            Ok(ready) => Ok(ready.cast_unsigned() as usize),
            Err(Errno::EINTR) => Ok(0),
            Err(errno) => Err(errno),
        }
    }

    /// Carries out one request. False when the supervisor has gone.
    fn take_request(&mut self) -> Result<bool> {
        let received = channel::receive(&self.socket);
        still_connected(
            received.map(|(request, fds)| self.outcome = Some(self.handle(request, fds))),
        )
    }

    /// Answers the latest request, if it is unanswered. False when the supervisor has gone.
    fn reply(&mut self) -> Result<bool> {
        let Some(outcome) = self.outcome.take() else {
            return Ok(true);
        };
        let reply: Reply = outcome
            .map(|()| self.engine.status())
            .map_err(|error| error.to_string());
        still_connected(channel::send(&self.socket, &reply, &[]))
    }

    fn handle(&mut self, request: Request, fds: Vec<OwnedFd>) -> Result<()> {
        match request {
            Request::SetObjectives(objectives) => self.engine.set_objectives(objectives),
            Request::Attach {
                name,
                regions,
                options,
            } => {
                let fds = fds.try_into().map_err(|_| {
                    Error::Refused("the pager did not get the VM's files".to_owned())
                })?;
                let guest = self
                    .engine
                    .attach(Guest::open(name, regions, options, fds)?)?;
                let faults = EpollEvent::new(EpollFlags::EPOLLIN, u64::from(guest.base));
                self.epoll
                    .add(&guest.uffd, faults)
                    .during("watch a userfaultfd")?;
            }
            Request::Detach { name } => {
                let guest = self.engine.detach(&name)?;
                self.epoll
                    .delete(&guest.uffd)
                    .during("stop watching a userfaultfd")?;
            }
            Request::Visit { pages } => self.engine.start_visit(pages),
            Request::Status => {}
        }
        Ok(())
    }
}

fn still_connected(exchange: io::Result<()>) -> Result<bool> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match exchange {
        Err(cause) if matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) => {
            Ok(false)
        }
        other => other.map(|()| true).during("talk to the supervisor"),
    }
}
