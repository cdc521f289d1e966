//! Takes from the pager all that it does not need. It works only on descriptors that it is given:
//! it cannot open a file, make a socket, start a thread or a process, or map code.

use std::io;
use std::ptr::NonNull;

use bellows_process::Allowlist;
use bellows_process::gate::LISTENER_IOCTLS;
use nix::sys::resource::{Resource, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::uffd;

/// The two that `process_madvise` asks for, of which `mbind` needs the first. The filter leaves no
/// other call that could use them.
const CAPABILITIES: CapabilitySet = CapabilitySet::SYS_NICE.union(CapabilitySet::SYS_PTRACE);
/// More stack than the main thread uses between `main` and the cipher.
const STACK_BYTES: usize = 96 << 10;
/// A page for each VM's key.
const LOCKABLE_BYTES: u64 = 64 << 20;

const CALLS: &[libc::c_long] = &[
    libc::SYS_accept4,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait2,
    libc::SYS_fallocate,
    libc::SYS_fstat,
    libc::SYS_ftruncate,
    libc::SYS_lseek,
    libc::SYS_memfd_create,
    libc::SYS_mlock,
    libc::SYS_newfstatat,
    libc::SYS_poll,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_statx,
    libc::SYS_sysinfo,
];

/// Closes whatever the supervisor inherited and passed on.
///
/// # Safety
/// Nothing in this process may own a descriptor above standard error.
pub(crate) unsafe fn close_other_descriptors() {
    // SAFETY: the call takes only integers, and by the caller's promise closes nothing in use.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Capabilities belong to a thread, so call this while there is only one.
pub(crate) fn drop_privileges() -> io::Result<()> {
    // Without the right to raise it, the limit that there is must do.
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, LOCKABLE_BYTES, LOCKABLE_BYTES);
    bellows_process::forbid_core_dumps()?;
    nix::sys::prctl::set_dumpable(false)?;
    nix::unistd::chdir("/")?;
    let kept = capabilities(None)?.permitted & CAPABILITIES;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, sets)?)
}

/// Keeps the stack below the caller out of swap, since the cipher leaves parts of its key there.
#[inline(never)]
pub(crate) fn lock_stack() -> io::Result<()> {
    // A borrowed literal would be a constant, and not on the stack.
    let stack = [0_u8; STACK_BYTES];
    lock_in_memory(std::hint::black_box(&stack))
}

/// The pages stay locked for as long as they are mapped.
pub(super) fn lock_in_memory<T>(value: &T) -> io::Result<()> {
    // SAFETY: the range is a live value's, and locking changes nothing in it.
    Ok(unsafe { nix::sys::mman::mlock(NonNull::from(value).cast(), size_of::<T>()) }?)
}

/// From here on, any system call that paging does not need kills the process.
pub(crate) fn confine() -> io::Result<()> {
    let commands = [
        libc::F_DUPFD_CLOEXEC,
        libc::F_GETFD,
        libc::F_SETLK,
        libc::F_ADD_SEALS,
    ]
    .map(i32::cast_unsigned);
    let advice = [libc::MADV_PAGEOUT, libc::MADV_COLD, libc::MADV_COLLAPSE];
    Allowlist::new(CALLS.iter().copied())
        .when(libc::SYS_fcntl, 1, commands)
        .when(
            libc::SYS_ioctl,
            1,
            uffd::PAGER_IOCTLS.into_iter().chain(LISTENER_IOCTLS),
        )
        .when(libc::SYS_mbind, 2, [libc::MPOL_DEFAULT.cast_unsigned()])
        .when(libc::SYS_process_madvise, 3, advice.map(i32::cast_unsigned))
        .enforce()
}
