//! The VMM's process, whose first thread answers the control socket.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use bellows_process::rights;
use bellows_virtio::BalloonHandle;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::socket::{MsgFlags, recv, send};
use parking_lot::Mutex;

use crate::devices::Backends;
use crate::launch::{Named, Parts};
use crate::locks::DiskLocks;
use crate::machine::{CANNOT_RESTORE, Machine};
use crate::protocol::{Answer, MAX_MESSAGE_BYTES, Request, Status, decode, encode};
use crate::ram::{self, Ram};
use crate::serial::SerialPort;
use crate::state::State;
use crate::switchboard::Switchboard;
use crate::threads::{fail, spawn};
use crate::x86::Payload;
use crate::{PROCESS_NAME, seccomp, vcpu};

/// Runs the VMM that a [`crate::Launch`] describes, until it is told to quit.
pub fn main() -> ExitCode {
    // A panic must end every thread, and a backtrace would need files that seccomp denies.
    std::panic::set_hook(Box::new(|panic| fail(panic)));
    match serve() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => fail(error),
    }
}

fn serve() -> Result<()> {
    prctl::set_name(&std::ffi::CString::new(PROCESS_NAME)?)?;
    let argument = std::env::args_os().nth(1);
    let argument = argument.context("this process is for Bellows to start; use `bellows run`")?;
    let parts: Parts = decode(argument.as_bytes())?;
    let control: OwnedFd = parts.control.claim();
    // Open to the end: were the last copy to close, evicted pages would read as zeros.
    let userfaultfd = std::mem::ManuallyDrop::new(ram::create_userfaultfd()?);
    let (board, balloon) = (Arc::<Switchboard>::default(), BalloonHandle::default());
    let serial = Arc::new(SerialPort::new(
        parts.serial_input.claim(),
        parts.serial_output.claim(),
    )?);
    let power_button = Arc::new(Mutex::new(None));
    let disks = parts.disks.into_iter();
    let disks: Vec<_> = disks.map(|(disk, ro)| (disk.claim(), ro)).collect();
    let mut locks = DiskLocks::new(&disks)?;
    let machine = Machine::new(
        Ram::map(parts.ram.claim())?,
        parts.cpus,
        Payload {
            kernel: parts.kernel.claim(),
            initrd: parts.initrd.map(Named::claim),
            cmdline: parts.cmdline,
        },
        Backends {
            serial: Arc::clone(&serial),
            balloon: balloon.clone(),
            power_button: Arc::clone(&power_button),
            agent: parts.agent.claim(),
            net: parts.net.map(|(tap, mac)| (tap.claim(), mac)),
            disks,
        },
        Arc::clone(&board),
    )?;
    let state = parts.saved.map(|(file, is_copy)| {
        let mut state = State::read(&file.claim())?;
        state.needs_new_generation |= is_copy;
        Ok(state)
    });
    vcpu::prepare_kicks()?;
    seccomp::confine()?;
    let restored = state.map(|state: Result<_>| machine.restore(state?));
    let restored = restored.transpose().context(CANNOT_RESTORE)?;
    let socket = control.as_raw_fd();
    let reporter = Arc::new(Reporter {
        socket: Mutex::new(socket),
        board: Arc::clone(&board),
        balloon: balloon.clone(),
    });
    let unasked = Arc::clone(&reporter);
    // If nobody reads, whoever asks next finds out.
    let announce = move || _ = unasked.send(MsgFlags::MSG_DONTWAIT);
    spawn("machine", move || machine.run(restored, announce))?;
    spawn("serial-input", move || serial.carry_input())?;

    let greeting = reporter.answer()?;
    rights::send(&control, greeting.as_bytes(), &[userfaultfd.as_fd()])?;
    while let Some((request, file)) = receive(&control)? {
        match request {
            Request::Want {
                wanted,
                presses_power_button,
            } => {
                if let Some(line) = power_button
                    .lock()
                    .as_ref()
                    .filter(|_| presses_power_button)
                {
                    line.write(1)?;
                }
                board.want_running(wanted.running && locks.take());
                balloon.set_target(wanted.balloon_bytes);
            }
            Request::Save { id } => {
                board.want_saved(id, file);
                locks.release();
            }
            // The disks have no cache of ours, so there is nothing to write before leaving.
            Request::Quit => break,
        }
        reporter.send(MsgFlags::empty())?;
    }
    Ok(())
}

/// The next request and its file, until the driver hangs up.
fn receive(control: &OwnedFd) -> Result<Option<(Request, Option<File>)>> {
    let mut buffer = [0; MAX_MESSAGE_BYTES];
    // The bytes are read apart, since a file that cannot be opened must fail only its save.
    let length = loop {
        match recv(control.as_raw_fd(), &mut buffer, MsgFlags::MSG_PEEK) {
            Ok(0) | Err(Errno::ECONNRESET) => return Ok(None),
            Err(Errno::EINTR) => {}
            received => break received?,
        }
    };
    let request = decode(&buffer[..length])?;
    let files = rights::receive(control, &mut buffer, MsgFlags::empty());
    let file = files.ok().and_then(|(_, mut files)| files.pop());
    Ok(Some((request, file.map(File::from))))
}

struct Reporter {
    /// The lock keeps an older status from overtaking a newer one.
    socket: Mutex<RawFd>,
    board: Arc<Switchboard>,
    balloon: BalloonHandle,
}

impl Reporter {
    fn send(&self, flags: MsgFlags) -> Result<()> {
        let socket = self.socket.lock();
        let flags = flags | MsgFlags::MSG_NOSIGNAL;
        Ok(send(*socket, self.answer()?.as_bytes(), flags).map(drop)?)
    }

    fn answer(&self) -> Result<String> {
        // The outcome is read first, so that the status beside it is no older.
        let last_save = self.board.last_save();
        let report = self.balloon.report();
        let status = Status {
            balloon_bytes: report.size_bytes,
            available_bytes: report.available_bytes,
            available_age: report.available_age,
            ..self.board.status()
        };
        encode(&Answer {
            status,
            can_save: true,
            last_save,
        })
    }
}
