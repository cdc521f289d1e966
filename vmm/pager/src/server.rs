//! The pager process: one thread that waits for faults, finished work and requests.

use std::ffi::CString;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bellows_policy::tuning::{POLL_TIME, REAP_EVERY};
use bellows_policy::{PageId, Survey};
use bellows_process::channel;
use nix::sys::signal::{SigHandler, Signal, signal};
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

use crate::engine::Engine;
use crate::engine::guest::Guest;
use crate::engine::newcomer::Newcomer;
use crate::error::{During, Error, Result};
use crate::protocol::{BlockStatus, PROCESS_NAME, Refusal, Reply, Request};
use crate::sys::pins::PinTest;
use crate::sys::sandbox;
use crate::units::narrow;
use crate::view::View;

/// Epoll tokens. A guest's token is its first page id, which is smaller.
const CONTROL: u64 = u64::MAX;
const WORKER: u64 = u64::MAX - 1;
const LISTENER: u64 = u64::MAX - 2;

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

/// Has `token` reported while `source` can be read.
fn watch(epoll: &OwnedFd, source: impl AsFd, token: u64) -> rustix::io::Result<()> {
    epoll::add(epoll, source, EventData::new_u64(token), EventFlags::IN)
}

fn watch_guest(epoll: &OwnedFd, guest: &Guest) -> Result<()> {
    let token = guest.pages.ids().start.into();
    (guest.mapping.sources())
        .try_for_each(|uffd| watch(epoll, uffd, token))
        .during("watch a userfaultfd")
}

fn unwatch_guest(epoll: &OwnedFd, guest: &Guest) -> Result<()> {
    (guest.mapping.sources())
        .try_for_each(|uffd| epoll::delete(epoll, uffd))
        .during("stop watching a userfaultfd")
}

struct Server {
    /// Absent between two supervisors.
    socket: Option<UnixStream>,
    /// Where the next supervisor will connect, if there is to be one.
    listener: Option<UnixListener>,
    reap_at: Instant,
    epoll: OwnedFd,
    engine: Engine,
    /// How the latest request went, until that has been sent.
    outcome: Option<Result<()>>,
    /// What goes with that answer.
    survey: Option<Survey>,
    /// The latest wait was shorter than [`POLL_TIME`].
    polling: bool,
    /// What tells the supervisor of news, and whether it has been told since it last asked.
    bell: Option<OwnedFd>,
    has_rung: bool,
}

impl Server {
    fn start() -> Result<Self> {
        let name = CString::new(PROCESS_NAME).during("name the process")?;
        nix::sys::prctl::set_name(&name).during("name the process")?;
        // SAFETY: ignoring a signal runs no code. A file-size limit must fail a spill, not kill us.
        unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }.during("ignore SIGXFSZ")?;
        let stdin = io::stdin().as_fd().try_clone_to_owned();
        let socket = UnixStream::from(stdin.during("take the control socket")?);
        // Making a huge page of the pin test's mapping would fill guest RAM's holes.
        nix::sys::prctl::set_thp_disable(true).during("turn off huge pages")?;
        let pin_test = PinTest::open();
        sandbox::drop_privileges().during("drop the pager's privileges")?;
        let engine = Engine::new(pin_test)?;
        let epoll = epoll::create(CreateFlags::CLOEXEC).during("create an epoll set")?;
        watch(&epoll, &socket, CONTROL).during("watch the control socket")?;
        // Edge-triggered, so that the counter need never be read.
        let (token, edges) = (EventData::new_u64(WORKER), EventFlags::IN | EventFlags::ET);
        epoll::add(&epoll, engine.worker_event(), token, edges).during("watch the worker")?;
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
            bell: None,
            has_rung: false,
        })
    }

    fn run(&mut self) -> Result<()> {
        let mut events = [Event {
            flags: EventFlags::empty(),
            data: EventData::new_u64(0),
        }; 32];
        while self.socket.is_some() || self.lingers()? {
            let timeout = self.engine.work()?;
            if self.engine.take_news()
                && !std::mem::replace(&mut self.has_rung, true)
                && let Some(bell) = &self.bell
            {
                rustix::io::write(bell, &1_u64.to_ne_bytes()).during("signal the supervisor")?;
            }
            if !self.engine.is_visiting() {
                self.reply()?;
            }
            let ready = self
                .await_events(&mut events, timeout)
                .during("wait for events")?;
            let mut called = false;
            for event in &events[..ready] {
                match event.data.u64() {
                    CONTROL => self.take_request()?,
                    LISTENER => called = true,
                    WORKER => {}
                    base => self.engine.read_events(PageId(narrow(base)))?,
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
        watch(&self.epoll, &socket, CONTROL).during("watch the control socket")?;
        self.hang_up()?;
        self.socket = Some(socket);
        Ok(())
    }

    fn hang_up(&mut self) -> Result<()> {
        self.outcome = None;
        self.engine.end_take_over();
        let socket = self.socket.take();
        socket
            .map_or(Ok(()), |socket| epoll::delete(&self.epoll, socket))
            .during("stop watching the control socket")
    }

    /// While events follow each other closely, polls for a moment before it sleeps. Waking up would
    /// take longer than serving the fault.
    fn await_events(&mut self, events: &mut [Event], timeout: Duration) -> io::Result<usize> {
        let started = Instant::now();
        let mut ready = 0;
        while ready == 0 && self.polling && started.elapsed() < POLL_TIME.min(timeout) {
            // Anyone else who wants this core comes first.
            std::thread::yield_now();
            ready = self.wait(events, Duration::ZERO)?;
        }
        if ready == 0 {
            ready = self.wait(events, timeout)?;
        }
        if !timeout.is_zero() {
            self.polling = ready > 0 && started.elapsed() < POLL_TIME;
        }
        Ok(ready)
    }

    fn wait(&self, events: &mut [Event], timeout: Duration) -> io::Result<usize> {
        match epoll::wait(&self.epoll, events, Some(&narrow(timeout))) {
            Err(Errno::INTR) => Ok(0),
            ready => Ok(ready?),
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
        self.has_rung = false;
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
                back_ends,
                huge_pages,
                has_heritage,
            } => {
                let theirs = fds.split_off(fds.len().saturating_sub(2 * back_ends.len()));
                let heritage =
                    fds.split_off(fds.len().saturating_sub(2 * usize::from(has_heritage)));
                let mut new = Newcomer::open(name, regions, options, fds)?;
                (heritage.try_into().into_iter()).for_each(|it| new.memory.adopt_heritage(it));
                new.mapping.share(View::open_all(back_ends, theirs)?);
                new.wants_huge_pages = huge_pages;
                watch_guest(&self.epoll, self.engine.attach(new)?)?;
            }
            Request::Share { name, back_ends } => {
                let views = View::open_all(back_ends, fds)?;
                if !views.is_empty() {
                    self.engine.split_huge_pages(&name)?;
                }
                let guest = self.engine.guest(&name)?;
                unwatch_guest(&self.epoll, guest)?;
                guest.mapping.share(views);
                watch_guest(&self.epoll, guest)?;
                guest.mapping.wake_all();
            }
            Request::Copy { name, may_pin } => {
                let missing = || Error::Refused("the pager did not get a socket".to_owned());
                let socket = fds.pop().ok_or_else(missing)?.into();
                self.engine.start_copy(&name, socket, may_pin)?;
            }
            Request::Detach { name } => self.detach(&name)?,
            Request::Visit { pages } => self.engine.start_visit(pages),
            Request::Status => {}
            Request::Linger => {
                let missing = || Error::Refused("the pager did not get a listener".to_owned());
                let listener = UnixListener::from(fds.pop().ok_or_else(missing)?);
                watch(&self.epoll, &listener, LISTENER).during("watch the listener")?;
                self.listener = Some(listener);
            }
            Request::Notify => self.bell = fds.pop(),
            Request::TakeOver(rung) => self.engine.take_over(rung),
            Request::Resume => self.engine.resume(),
            Request::Offload => self.engine.offload(),
            Request::StartSurvey { name } => self.engine.start_survey(&name)?,
            Request::EndSurvey { name } => self.survey = Some(self.engine.end_survey(&name)?),
        }
        Ok(())
    }

    fn detach(&mut self, name: &str) -> Result<()> {
        unwatch_guest(&self.epoll, &self.engine.detach(name)?)
    }
}
