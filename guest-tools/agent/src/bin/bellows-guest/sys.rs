//! The system calls that `std` lacks, for x86-64 Linux.

use std::ffi::{c_int, c_ulong};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

pub const EPERM: c_int = 1;
pub const EIO: c_int = 5;
const O_NOCTTY: c_int = 0o400;
const O_NONBLOCK: c_int = 0o4000;
const TCSANOW: c_int = 0;
const MCL_CURRENT_FUTURE_ONFAULT: c_int = 1 | 2 | 4;
const SIOCSIFHWADDR: c_ulong = 0x8924;
const SIOCGIFHWADDR: c_ulong = 0x8927;
const ARPHRD_ETHER: u16 = 1;
const RNDADDENTROPY: c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: c_ulong = 0x5207;

/// Room for C's `struct termios`, which is 60 bytes. Only the C library looks inside.
#[repr(C)]
struct Termios([u64; 16]);

/// C's `struct ifreq`, with a hardware address in its union.
#[repr(C, align(8))]
#[derive(Default)]
struct CardRequest {
    name: [u8; 16],
    family: u16,
    address: [u8; 6],
    rest: [u8; 16],
}
const _: () = assert!(size_of::<CardRequest>() == 40);

/// C's `struct rand_pool_info`, with its bytes.
#[repr(C)]
struct Entropy {
    bits: c_int,
    length: c_int,
    bytes: [u8; 32],
}

unsafe extern "C" {
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    fn sethostname(name: *const u8, length: usize) -> c_int;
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

pub fn set_host_name(name: &str) -> io::Result<()> {
    // SAFETY: the call reads as many bytes as `name` has.
    check(unsafe { sethostname(name.as_ptr(), name.len()) })
}

/// Credits `bytes` to the kernel's pool, and has every later random number depend on them.
pub fn reseed(pool: &File, bytes: &[u8; 32]) -> io::Result<()> {
    let entropy = Entropy {
        bits: 256,
        length: 32,
        bytes: *bytes,
    };
    // SAFETY: the first request reads an `Entropy`, whose `length` is that of its bytes. The second
    // takes no argument.
    unsafe {
        check(ioctl(pool.as_raw_fd(), RNDADDENTROPY, &raw const entropy))?;
        check(ioctl(pool.as_raw_fd(), RNDRESEEDCRNG, 0usize))
    }
}

/// The address of an interface, if it is there and is Ethernet.
pub fn card_address(socket: &UnixDatagram, name: &[u8]) -> Option<[u8; 6]> {
    let card = ask_card(socket, SIOCGIFHWADDR, name, [0; 6]).ok()?;
    (card.family == ARPHRD_ETHER).then_some(card.address)
}

pub fn set_card_address(socket: &UnixDatagram, name: &[u8], address: [u8; 6]) -> io::Result<()> {
    ask_card(socket, SIOCSIFHWADDR, name, address).map(drop)
}

fn ask_card(
    socket: &UnixDatagram,
    request: c_ulong,
    name: &[u8],
    address: [u8; 6],
) -> io::Result<CardRequest> {
    let mut card = CardRequest {
        family: ARPHRD_ETHER,
        address,
        ..CardRequest::default()
    };
    (card.name.iter_mut().zip(name)).for_each(|(to, from)| *to = *from);
    // SAFETY: both requests for an address read and write one `struct ifreq`, which `card` is.
    check(unsafe { ioctl(socket.as_raw_fd(), request, &raw mut card) })?;
    Ok(card)
}
