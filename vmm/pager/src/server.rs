//! The pager process: one thread that waits for faults, finished batches and requests.

use std::ffi::CString;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bellows_policy::{Objectives, Survey};
use bellows_process::channel;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::time::TimeSpec;

use crate::engine::{Engine, Guest};
use crate::error::During;
use crate::protocol::{Refusal, Reply, Request};
use crate::sys::pins::PinTest;
use crate::sys::sandbox;
use crate::{BlockStatus, Error, PROCESS_NAME, Result};

/// Epoll tokens. A guest's token is its first page id, which is smaller.
const CONTROL: u64 = u64::MAX;
const WORKER: u64 = u64::MAX - 1;
const LISTENER: u64 = u64::MAX - 2;
const POLL_TIME: Duration = Duration::from_micros(80);
/// How often a pager with no supervisor looks for VMs that have ended.
const REAP_EVERY: Duration = Duration::from_millis(200);

/// Runs a pager on the socket that is standard input, until it has no supervisor and no VM to
/// linger for. Call it before anything has opened a file: it closes all but the standard three.
pub fn main() -> ExitCode {
    // A panic on the worker thread must end the whole pager, so that it gets replaced.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    // SAFETY: a pager's process calls this function first, so it has opened nothing.
    unsafe { sandbox::close_other_descriptors() };
    // Where locking is refused, so is the key's own page, and attaching a VM reports that.
    let _ = sandbox::lock_stack();
    match Server::start().and_then(|mut server| server.run()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The supervisor that would read this may be gone.
            let _ = writeln!(io::stderr(), "{error}");
            ExitCode::FAILURE
        }
    }
}

struct Server {
    /// Absent between two supervisors.
    socket: Option<UnixStream>,
    /// Where the next supervisor will connect, if there is to be one.
    listener: Option<UnixListener>,
    reap_at: Instant,
    epoll: Epoll,
    engine: Engine,
    /// How the latest request went, until that has been sent.
    outcome: Option<Result<()>>,
    /// What goes with that answer.
    survey: Option<Survey>,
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
        // Making a huge page of the pin test's mapping would fill guest RAM's holes.
        nix::sys::prctl::set_thp_disable(true).during("turn off huge pages")?;
        let pin_test = PinTest::open();
        sandbox::drop_privileges().during("drop the pager's privileges")?;
        let engine = Engine::new(Objectives::new(0), pin_test)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).during("create an epoll set")?;
        epoll
            .add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, CONTROL))
            .during("watch the control socket")?;
        // Edge-triggered, so that the counter need never be read.
        let finished = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, WORKER);
        epoll
            .add(engine.worker_event(), finished)
            .during("watch the worker")?;
        sandbox::confine().during("install the pager's seccomp filter")?;
        Ok(Self {
            socket: Some(socket),
            listener: None,
            reap_at: Instant::now(),
            epoll,
            engine,
            outcome: None,
            survey: None,
            polling: false,
        })
    }

    fn run(&mut self) -> Result<()> {
        let mut events = [EpollEvent::empty(); 32];
        while self.socket.is_some() || self.lingers()? {
            let timeout = self.engine.work()?;
            if !self.engine.is_visiting() {
                self.reply()?;
            }
            let ready = self
                .await_events(&mut events, timeout)
                .during("wait for events")?;
            let mut called = false;
            for event in &events[..ready] {
                match event.data() {
                    CONTROL => self.take_request()?,
                    LISTENER => called = true,
                    WORKER => {}
                    base => self.engine.read_events(base as u32)?,
                }
            }
            // This comes last, or an event of the old socket would be taken for the new one's.
            if called {
                self.accept()?;
            }
        }
        Ok(())
    }

    /// Lets go of the VMs that have ended, and says whether any is left to wait for a supervisor.
    fn lingers(&mut self) -> Result<bool> {
        if Instant::now() >= self.reap_at {
            self.reap_at = Instant::now() + REAP_EVERY;
            while let Some(name) = self.engine.find_ended() {
                self.detach(&name)?;
            }
        }
        Ok(self.listener.is_some() && !self.engine.is_empty())
    }

    fn accept(&mut self) -> Result<()> {
        let Some(Ok((socket, _))) = self.listener.as_ref().map(UnixListener::accept) else {
            return Ok(());
        };
        self.epoll
            .add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, CONTROL))
            .during("watch the control socket")?;
        self.hang_up()?;
        self.socket = Some(socket);
        Ok(())
    }

    fn hang_up(&mut self) -> Result<()> {
        self.outcome = None;
        self.engine.end_take_over();
        let socket = self.socket.take();
        socket
            .map_or(Ok(()), |socket| self.epoll.delete(socket))
            .during("stop watching the control socket")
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

    /// Carries out one request.
    fn take_request(&mut self) -> Result<()> {
        let Some(received) = self.socket.as_ref().map(channel::receive) else {
            return Ok(());
        };
        let handled = received.map(|(request, fds)| self.outcome = Some(self.handle(request, fds)));
        self.check_connection(handled)
    }

    /// Answers the latest request, if it is unanswered.
    fn reply(&mut self) -> Result<()> {
        let (Some(outcome), Some(socket)) = (self.outcome.take(), &self.socket) else {
            return Ok(());
        };
        let reply: Reply = outcome
            .map(|()| BlockStatus {
                survey: self.survey.take(),
                ..self.engine.status()
            })
            .map_err(Refusal::from);
        let sent = channel::send(socket, &reply, &[]);
        self.check_connection(sent)
    }

    fn check_connection(&mut self, exchange: io::Result<()>) -> Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match exchange {
            Err(cause) if matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) => {
                self.hang_up()
            }
            other => other.during("talk to the supervisor"),
        }
    }

    fn handle(&mut self, request: Request, mut fds: Vec<OwnedFd>) -> Result<()> {
        match request {
            Request::SetObjectives(objectives) => self.engine.set_objectives(objectives),
            Request::Attach {
                name,
                regions,
                options,
            } => {
                let guest = self
                    .engine
                    .attach(Guest::open(name, regions, options, fds)?)?;
                let faults = EpollEvent::new(EpollFlags::EPOLLIN, u64::from(guest.base));
                self.epoll
                    .add(&guest.uffd, faults)
                    .during("watch a userfaultfd")?;
            }
            Request::Detach { name } => self.detach(&name)?,
            Request::Visit { pages } => self.engine.start_visit(pages),
            Request::Status => {}
            Request::Linger => {
                let missing = || Error::Refused("the pager did not get a listener".to_owned());
                let listener = UnixListener::from(fds.pop().ok_or_else(missing)?);
                self.epoll
                    .add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))
                    .during("watch the listener")?;
                self.listener = Some(listener);
            }
            Request::TakeOver(rung) => self.engine.take_over(rung),
            Request::Resume => self.engine.resume(),
            Request::Offload => self.engine.offload(),
            Request::StartSurvey { name } => self.engine.start_survey(&name)?,
            Request::EndSurvey { name } => self.survey = Some(self.engine.end_survey(&name)?),
        }
        Ok(())
    }

    fn detach(&mut self, name: &str) -> Result<()> {
        let guest = self.engine.detach(name)?;
        self.epoll
            .delete(&guest.uffd)
            .during("stop watching a userfaultfd")
    }
}
