//! A seccomp filter at which a process waits, until another has looked at its call.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use libc::{c_long, c_ulong};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use seccompiler::SeccompAction;

use crate::seccomp::{Denial, compile, compile_within};

mod ioctl {
    nix::ioctl_readwrite!(receive, b'!', 0, libc::seccomp_notif);
    nix::ioctl_readwrite!(respond, b'!', 1, libc::seccomp_notif_resp);
    nix::ioctl_write_ptr!(is_valid, b'!', 2, u64);
    nix::ioctl_write_ptr!(add_descriptor, b'!', 3, libc::seccomp_notif_addfd);
}

/// Without `SPEC_ALLOW` some hosts would turn on a costly mitigation for the whole process.
pub(crate) const FLAGS: c_ulong =
    libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;

/// The requests that [`Listener::next_call_into`] and an answer take.
pub const LISTENER_IOCTLS: [u32; 3] = [0xc050_2100, 0xc018_2101, 0x4008_2102];
/// seccompiler has no action for user notification, so this stands in for it.
const STAND_IN: SeccompAction = SeccompAction::Trace(0);

/// Where the kernel writes a call.
pub type Slot = [u64; size_of::<libc::seccomp_notif>() / 8];

/// The program of a gate.
pub struct Filter(pub(crate) Vec<seccompiler::sock_filter>);

impl Filter {
    /// Holds the calls that match all of one of `groups`.
    pub fn holding<'a>(groups: impl IntoIterator<Item = &'a [Denial]>) -> io::Result<Self> {
        compile(groups, STAND_IN).map(Self::of)
    }

    /// Holds only those of them whose first argument is one of `addresses`.
    pub fn holding_at(groups: &[&[Denial]], addresses: &[Range<u64>]) -> io::Result<Self> {
        let pairs =
            (groups.iter()).flat_map(|group| addresses.iter().map(|range| (*group, Some(range))));
        compile_within(pairs, STAND_IN).map(Self::of)
    }

    fn of(mut program: Vec<seccompiler::sock_filter>) -> Self {
        let stand_in = (libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_TRACE);
        (program.iter_mut())
            .filter(|step| (step.code.into(), step.k) == stand_in)
            .for_each(|step| step.k = libc::SECCOMP_RET_USER_NOTIF);
        Self(program)
    }

    /// Puts this thread behind the gate, and returns the listener. It does not allocate.
    pub fn install(&self) -> io::Result<RawFd> {
        nix::sys::prctl::set_no_new_privs()?;
        let program = libc::sock_fprog {
            len: self.0.len().try_into().map_err(|_| Errno::E2BIG)?,
            filter: self.0.as_ptr().cast_mut().cast(),
        };
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: both crates lay an instruction out as the kernel does, which only reads them.
        let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, FLAGS, &program) };
        Ok((Errno::result(listener)?.try_into()).map_err(|_| Errno::EOVERFLOW)?)
    }
}

/// A call that waits at a gate. If a signal ends the wait, it comes again as another.
#[derive(Clone, Copy)]
pub struct Held {
    id: u64,
    /// The thread that makes it.
    pub thread: u32,
    /// Which call it is.
    pub number: c_long,
    /// Its arguments, used or not.
    pub arguments: [u64; 6],
}

impl Held {
    /// The call that the kernel has written to a slot.
    fn of(&[id, thread, number, _, a, b, c, d, e, f]: &Slot) -> Self {
        let low_half = |word: u64| u32::try_from(word & u64::from(u32::MAX)).expect("it is masked");
        Self {
            id,
            thread: low_half(thread),
            number: low_half(number).into(),
            arguments: [a, b, c, d, e, f],
        }
    }
}

/// The listener's side of a gate. Once its last copy has closed, those calls fail with `ENOSYS`.
pub struct Listener(OwnedFd);

impl From<OwnedFd> for Listener {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    fn has(&self, event: PollFlags) -> bool {
        let mut ready = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
        poll(&mut ready, PollTimeout::ZERO).is_ok()
            && (ready[0].revents()).is_some_and(|events| events.contains(event))
    }

    /// Whether every process behind the gate has ended.
    pub fn is_deserted(&self) -> bool {
        self.has(PollFlags::POLLHUP)
    }

    /// The next call that waits. Never blocks.
    pub fn next_call(&self) -> nix::Result<Option<Held>> {
        self.next_call_into(&mut Slot::default())
    }

    /// The same, by way of a slot that may outlive this process. A call is handed out only once, so
    /// one that is still in the slot and has no answer comes first.
    pub fn next_call_into(&self, slot: &mut Slot) -> nix::Result<Option<Held>> {
        // SAFETY: the kernel only reads the id.
        let waits = |id| unsafe { ioctl::is_valid(self.0.as_raw_fd(), &id) }.is_ok();
        if *slot != Slot::default() && waits(slot[0]) {
            return Ok(Some(Held::of(slot)));
        }
        *slot = Slot::default();
        if !self.has(PollFlags::POLLIN) {
            return Ok(None);
        }
        // SAFETY: the kernel writes one `seccomp_notif`, whose size and alignment a slot has.
        match unsafe { ioctl::receive(self.0.as_raw_fd(), slot.as_mut_ptr().cast()) } {
            Err(Errno::EINTR | Errno::ENOENT) => Ok(None),
            received => received.map(|_| Some(Held::of(slot))),
        }
    }

    /// Has a call return `value`, unmade.
    pub fn pretend(&self, call: &Held, value: i64) {
        self.answer(call, value, 0, 0);
    }

    /// Lets a call be made.
    pub fn allow(&self, call: &Held) {
        self.answer(call, 0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE);
    }

    /// Has a call fail.
    pub fn refuse(&self, call: &Held, errno: Errno) {
        self.answer(call, 0, -(errno as i32), 0);
    }

    fn answer(&self, call: &Held, val: i64, error: i32, flags: c_ulong) {
        let mut response = libc::seccomp_notif_resp {
            id: call.id,
            val,
            error,
            flags: flags.try_into().expect("the flags are low bits"),
        };
        // SAFETY: the kernel only reads `response`. It fails if the call no longer waits.
        let _ = unsafe { ioctl::respond(self.0.as_raw_fd(), &mut response) };
    }

    /// Gives the process of a call a copy of `file`, and says which number it has there. It is
    /// `ENOENT` if the call no longer waits.
    pub fn give(&self, call: &Held, file: impl AsFd) -> nix::Result<RawFd> {
        self.give_as(call, file, None)
    }

    /// The same, in the place of its descriptor `number` if there is one.
    pub fn give_as(
        &self,
        call: &Held,
        file: impl AsFd,
        number: Option<RawFd>,
    ) -> nix::Result<RawFd> {
        const SET_NUMBER: u32 = 1;
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: number.map_or(0, |_| SET_NUMBER),
            srcfd: file.as_fd().as_raw_fd().cast_unsigned(),
            newfd: number.unwrap_or(0).cast_unsigned(),
            newfd_flags: libc::O_CLOEXEC.cast_unsigned(),
        };
        // SAFETY: the kernel only reads `request`.
        match unsafe { ioctl::add_descriptor(self.0.as_raw_fd(), &request) } {
            Err(Errno::ESRCH | Errno::EINPROGRESS) => Err(Errno::ENOENT),
            given => given,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::FromRawFd;
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn only_the_chosen_calls_wait_and_each_ends_as_it_is_answered() {
        let chosen = Denial {
            call: libc::SYS_getpgid,
            argument: 0,
            mask: u32::MAX,
            value: 0,
        };
        let filter = Filter::holding([&[chosen][..]]).unwrap();
        let (sender, listener) = mpsc::channel();
        let caller = std::thread::spawn(move || {
            sender.send(filter.install().unwrap()).unwrap();
            let own = nix::unistd::getpid();
            [Some(own), None, None].map(|pid| nix::unistd::getpgid(pid).err())
        });
        // SAFETY: the descriptor is new, and the other thread has given it up.
        let listener = Listener::from(unsafe { OwnedFd::from_raw_fd(listener.recv().unwrap()) });
        let next = || std::iter::repeat_with(|| listener.next_call().unwrap()).flatten();
        listener.refuse(&next().next().unwrap(), Errno::EXDEV);
        // Whoever has the slot next finds the call in it, until it is answered.
        let mut slot = Slot::default();
        while listener.next_call_into(&mut slot).unwrap().is_none() {}
        let call = listener.next_call_into(&mut slot).unwrap().unwrap();
        assert_eq!(call.number, libc::SYS_getpgid);
        listener.allow(&call);
        assert!(listener.next_call_into(&mut slot).unwrap().is_none());
        assert_eq!(caller.join().unwrap(), [None, Some(Errno::EXDEV), None]);
    }
}
