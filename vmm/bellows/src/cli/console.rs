//! `bellows console`.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bellows_api::Name;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use tungstenite::{Message, WebSocket};

use super::client::{Client, Route};
use super::output::{self, say};
use super::signals;
use super::terminal::{self, CtrlC, RawTerminal};
use super::view::Vm;

/// Ctrl-].
const DETACH_KEY: u8 = 0x1d;
const TICK_MILLISECONDS: u8 = 50;
/// How long the daemon gets to take the last input after a detach.
const FAREWELL: Duration = Duration::from_secs(1);
/// Messages read in a row, so that a chatty guest does not drown out the keyboard.
const BATCH: usize = 64;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The VM's name
    name: Name,
    #[command(flatten)]
    client: Client,
}

enum End {
    Detached,
    ClosedByDaemon,
}

pub(super) fn run(Args { name, client }: &Args) -> Result<()> {
    let socket = client.upgrade(Route::Console(name))?;
    signals::catch()?;
    let foreground = !terminal::in_background();
    let raw = foreground.then(|| RawTerminal::enter(CtrlC::IsInput));
    let raw = raw.transpose()?.flatten();
    if raw.is_some() {
        say(format_args!(
            "console of {}; Ctrl-] detaches",
            name.as_str()
        ));
    }
    let relay = Relay {
        socket,
        input_is_open: foreground,
        interactive: raw.is_some(),
        detached: None,
    };
    // The relay blocks while standard output is full, and a signal must still end the command.
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send(relay.run())))?;
    let end = loop {
        signals::check()?;
        match receiver.recv_timeout(Duration::from_millis(TICK_MILLISECONDS.into())) {
            Err(RecvTimeoutError::Timeout) => {}
            result => break result??,
        }
    };
    if raw.is_some() {
        output::write(b"\n")?;
    }
    drop(raw);
    if let End::ClosedByDaemon = end
        && let Some(reply) = client.find(Route::Vm(name))?
    {
        let vm: Vm = reply.parse()?;
        if vm.state == "failed" {
            bail!(vm.headline());
        }
    }
    Ok(())
}

struct Relay {
    socket: WebSocket<UnixStream>,
    input_is_open: bool,
    interactive: bool,
    detached: Option<Instant>,
}

impl Relay {
    fn run(mut self) -> Result<End> {
        self.socket.get_ref().set_nonblocking(true)?;
        let result = self.relay();
        match self.detached {
            Some(_) => Ok(End::Detached),
            None => result.map(|()| End::ClosedByDaemon),
        }
    }

    fn relay(&mut self) -> Result<()> {
        while self.detached.is_none_or(|since| since.elapsed() < FAREWELL) {
            let mut drained = false;
            for _ in 0..BATCH {
                match unless_blocked(self.socket.read())? {
                    Some(Message::Close(_)) => return Ok(()),
                    Some(Message::Binary(bytes)) => output::write(&bytes)?,
                    Some(_) => {}
                    None => {
                        drained = true;
                        break;
                    }
                }
            }
            // A failure to send shows when reading, after the guest's last output.
            let backlog = matches!(unless_blocked(self.socket.flush()), Ok(None));
            if self.wait(backlog, if drained { TICK_MILLISECONDS } else { 0 })? {
                self.forward_input();
            }
        }
        Ok(())
    }

    /// Waits for something to do, and says whether that is input.
    fn wait(&self, backlog: bool, milliseconds: u8) -> Result<bool> {
        let (stdin, stdout) = (io::stdin(), io::stdout());
        let mut events = PollFlags::POLLIN;
        events.set(PollFlags::POLLOUT, backlog);
        let mut fds = vec![
            PollFd::new(stdout.as_fd(), PollFlags::empty()),
            PollFd::new(self.socket.get_ref().as_fd(), events),
        ];
        // A pipe waits for a slow guest. A keyboard does not, or Ctrl-] would wait too.
        if self.input_is_open && (self.interactive || !backlog) {
            fds.push(PollFd::new(stdin.as_fd(), PollFlags::POLLIN));
        }
        match poll(&mut fds, milliseconds) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let is_ready = |fd: &PollFd| fd.any() == Some(true);
        if is_ready(&fds[0]) {
            bail!(output::Closed);
        }
        Ok(fds.get(2).is_some_and(is_ready))
    }

    fn forward_input(&mut self) {
        let mut buffer = [0; 4096];
        let input = match nix::unistd::read(io::stdin(), &mut buffer) {
            Err(Errno::EINTR | Errno::EAGAIN) => return,
            Ok(0) | Err(_) => {
                self.input_is_open = false;
                return;
            }
            Ok(length) => &buffer[..length],
        };
        let detach = input.iter().position(|&byte| byte == DETACH_KEY);
        let input = &input[..detach.unwrap_or(input.len())];
        // What does not go out at once stays queued, and a broken connection shows when reading.
        if !input.is_empty() {
            let _ = self.socket.write(Message::binary(input.to_vec()));
        }
        if detach.is_some() {
            let _ = self.socket.close(None);
            (self.input_is_open, self.detached) = (false, Some(Instant::now()));
        }
    }
}

fn unless_blocked<T>(result: tungstenite::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(tungstenite::Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(_) => bail!("lost the connection to the daemon"),
    }
}
