//! What a tracee that stands still can be made to do.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use libc::{c_long, c_ulong};
use nix::sys::ptrace;

use crate::arch::{self, Call};
use crate::gate::{self, Filter};
use crate::rights;
use crate::trace::{TraceError, Tracee, argument, int};

impl Tracee {
    /// Has it map the file that it has just mapped privately again, shared, in the same place. Its
    /// descriptor is then swapped for one that can only write: that still punches holes, but another
    /// process that is handed it cannot map it.
    pub fn share_mapping(&mut self) -> nix::Result<()> {
        let Call {
            arguments: [_, length, protection, _, file, offset],
            result: address,
            ..
        } = arch::call(&ptrace::getregs(self.pid)?);
        let (address, flags) = (address.cast_unsigned(), libc::MAP_SHARED | libc::MAP_FIXED);
        let mapping = [address, length, protection, argument(flags), file, offset];
        self.make(libc::SYS_mmap, mapping)??;
        let path = self.put(format!("/proc/self/fd/{file}\0").as_bytes())?;
        let opening = [argument(libc::AT_FDCWD), path, argument(libc::O_WRONLY)];
        let write_only = self.make(libc::SYS_openat, opening)??;
        self.move_descriptor(int(write_only)?, int(file.cast_signed())?)
    }

    /// Has its descriptor `from` take the place of `to`.
    pub fn move_descriptor(&mut self, from: RawFd, to: RawFd) -> nix::Result<()> {
        self.make(libc::SYS_dup3, [from, to, libc::O_CLOEXEC].map(argument))??;
        self.close(from)
    }

    /// Has it close a descriptor.
    pub fn close(&mut self, fd: RawFd) -> nix::Result<()> {
        self.make(libc::SYS_close, [argument(fd)])?.map(drop)
    }

    /// Puts all threads of its process behind a gate, and returns the only listener. It is `EBUSY`
    /// if the process is behind one already.
    pub fn install_gate(&mut self, filter: &Filter) -> Result<OwnedFd, TraceError> {
        let all_threads = libc::SECCOMP_FILTER_FLAG_TSYNC | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
        self.install(filter, all_threads)
    }

    /// Puts this thread behind a gate at which no signal but a fatal one ends the wait of a call that
    /// the listener has taken.
    pub fn install_firm_gate(&mut self, filter: &Filter) -> Result<OwnedFd, TraceError> {
        self.install(filter, libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
    }

    fn install(&mut self, filter: &Filter, flags: c_ulong) -> Result<OwnedFd, TraceError> {
        let steps = filter.0.iter().map(|step| {
            let jumps = u64::from(step.jt) << 16 | u64::from(step.jf) << 24;
            u64::from(step.code) | jumps | u64::from(step.k) << 32
        });
        // A `sock_fprog`, and behind it the steps that it points to.
        let program = self.scratch(8 * (2 + steps.len()))?;
        let words = [steps.len() as u64, program + 16].into_iter().chain(steps);
        self.put(&words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>())?;
        self.make(libc::SYS_prctl, [argument(libc::PR_SET_NO_NEW_PRIVS), 1])??;
        let mode = libc::SECCOMP_SET_MODE_FILTER.into();
        let arguments = [mode, gate::FLAGS | flags, program];
        let remote = int(self.make(libc::SYS_seccomp, arguments)??)?;
        let listener = self.copy_descriptor(remote);
        self.close(remote)?;
        listener
    }

    fn scratch(&self, bytes: usize) -> nix::Result<u64> {
        Ok(arch::scratch(&ptrace::getregs(self.pid)?, bytes))
    }

    /// Copies bytes to its stack, and returns their address.
    fn put(&self, bytes: &[u8]) -> nix::Result<u64> {
        let address = self.scratch(bytes.len())?;
        for (at, part) in (address..).step_by(8).zip(bytes.chunks(8)) {
            let word = std::array::from_fn(|index| part.get(index).copied().unwrap_or(0));
            ptrace::write(
                self.pid,
                at as ptrace::AddressType,
                c_long::from_ne_bytes(word),
            )?;
        }
        Ok(address)
    }

    /// Has it take [the lock](crate::lock) on its descriptor `file`.
    pub fn lock(&mut self, file: RawFd) -> nix::Result<()> {
        let whole_file: [c_long; size_of::<libc::flock>() / 8] = [libc::F_WRLCK.into(), 0, 0, 0];
        let address = self.put(whole_file.map(c_long::to_ne_bytes).as_flattened())?;
        let arguments = [argument(file), argument(libc::F_SETLK), address];
        self.make(libc::SYS_fcntl, arguments)?.map(drop)
    }

    /// Gives it a copy of `file`, and says which number that has there. It needs no path, no privilege
    /// and nothing that it has inherited.
    pub fn give(&mut self, file: BorrowedFd<'_>) -> io::Result<RawFd> {
        let kind = argument(libc::SOCK_DGRAM | libc::SOCK_CLOEXEC);
        let pair = self.scratch(8)?;
        self.make(
            libc::SYS_socketpair,
            [argument(libc::AF_UNIX), kind, 0, pair],
        )??;
        let [sender, receiver] = self.peek(pair)?;
        let ours = self.copy_descriptor(sender).map_err(io::Error::other)?;
        rights::send(ours, &[], &[file])?;
        // A `msghdr` with no buffers, and behind it a `cmsghdr` with room for one descriptor.
        let control = self.scratch(80)? + 56;
        let words = [0, 0, 0, 0, control, 24, 0, 0, 0, u64::MAX];
        let header = self.put(words.map(u64::to_ne_bytes).as_flattened())?;
        let flags = argument(libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT);
        self.make(libc::SYS_recvmsg, [argument(receiver), header, flags])??;
        self.close(sender).and(self.close(receiver))?;
        match self.peek(control + 16)? {
            [number @ (0..), _] => Ok(number),
            _ => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }

    /// The two integers at an address of its own.
    fn peek(&self, address: u64) -> nix::Result<[i32; 2]> {
        let word = ptrace::read(self.pid, address as ptrace::AddressType)?.to_ne_bytes();
        Ok([0, 1].map(|half| i32::from_ne_bytes(word.as_chunks().0[half])))
    }

    /// Has it open a descriptor that is good for nothing but its number.
    pub fn reserve_descriptor(&mut self) -> nix::Result<RawFd> {
        int(self.make(libc::SYS_eventfd2, [0, argument(libc::EFD_CLOEXEC)])??)
    }

    /// Has it map `bytes` of its descriptor `file` shared, in the place of what it has at `address`
    /// if there is one.
    pub fn map(
        &mut self,
        address: Option<u64>,
        bytes: u64,
        file: RawFd,
        offset: u64,
    ) -> nix::Result<()> {
        let access = argument(libc::PROT_READ | libc::PROT_WRITE);
        let flags = argument(libc::MAP_SHARED | address.map_or(0, |_| libc::MAP_FIXED));
        let mapping = [
            address.unwrap_or(0),
            bytes,
            access,
            flags,
            argument(file),
            offset,
        ];
        self.make(libc::SYS_mmap, mapping)?.map(drop)
    }

    /// Has it read up to `bytes` of its descriptor `file` to `address`, and says how many it did.
    pub fn read_file(
        &mut self,
        file: RawFd,
        offset: u64,
        address: u64,
        bytes: u64,
    ) -> nix::Result<u64> {
        let read = self.make(libc::SYS_pread64, [argument(file), address, bytes, offset])?;
        read.map(i64::cast_unsigned)
    }

    /// Has it do as [`crate::huge::allow`] does.
    pub fn allow_huge_pages(&mut self) -> nix::Result<()> {
        let option = argument(libc::PR_SET_THP_DISABLE);
        match self.make(libc::SYS_prctl, [option, 1, crate::huge::EXCEPT_ADVISED])? {
            Ok(_) => Ok(()),
            Err(_) => self.make(libc::SYS_prctl, [option, 0])?.map(drop),
        }
    }
}
