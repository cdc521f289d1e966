//! The system calls that `std` lacks, for x86-64 Linux.

use std::ffi::c_int;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub const EPERM: c_int = 1;
const O_NOCTTY: c_int = 0o400;
const O_NONBLOCK: c_int = 0o4000;
const TCSANOW: c_int = 0;
const MCL_CURRENT_FUTURE_ONFAULT: c_int = 1 | 2 | 4;

/// Room for C's `struct termios`, which is 60 bytes. Only the C library looks inside.
#[repr(C)]
struct Termios([u64; 16]);

unsafe extern "C" {
    fn tcgetattr(fd: c_int, settings: *mut Termios) -> c_int;
    fn cfmakeraw(settings: *mut Termios);
    fn tcsetattr(fd: c_int, when: c_int, settings: *const Termios) -> c_int;
    safe fn mlockall(flags: c_int) -> c_int;
}

fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Opens a terminal without blocking on it or adopting it.
pub fn open_terminal(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .custom_flags(O_NOCTTY | O_NONBLOCK)
        .open(path)
}

/// Turns off echo, line editing and signals.
pub fn make_raw(terminal: &File) -> io::Result<()> {
    let mut settings = Termios([0; 16]);
    // SAFETY: `settings` is larger and no less aligned than the `struct termios` that these calls
    // read and write, and none of them keeps the pointer.
    unsafe {
        check(tcgetattr(terminal.as_raw_fd(), &mut settings))?;
        cfmakeraw(&mut settings);
        check(tcsetattr(terminal.as_raw_fd(), TCSANOW, &settings))
    }
}

/// Exempts this process from the OOM killer.
pub fn refuse_oom_kill() -> io::Result<()> {
    const PATH: &str = "/proc/self/oom_score_adj";
    // A service manager may have done it, and then made the file read-only.
    if fs::read_to_string(PATH)?.trim() == "-1000" {
        return Ok(());
    }
    fs::write(PATH, "-1000")
}

/// Keeps the pages that this process touches from being reclaimed.
pub fn lock_memory() -> io::Result<()> {
    check(mlockall(MCL_CURRENT_FUTURE_ONFAULT))
}
