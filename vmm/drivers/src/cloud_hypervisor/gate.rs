//! Holds Cloud Hypervisor between mapping guest RAM and first touching it.
//!
//! It maps RAM, loads the kernel and starts the vCPUs in one go, and does so again with a new
//! mapping at every guest reboot. Until that mapping is registered, its pages would be neither
//! counted nor protected. So a seccomp filter of ours stops the thread at the ioctl that hands the
//! mapping to KVM, and lets it go on once the pager has it.
#![expect(
    clippy::cast_possible_truncation,
    reason = "BPF and ioctls take 32 bits or fewer"
)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use linux_raw_sys::ptrace::AUDIT_ARCH_X86_64;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

// Neither linux-raw-sys nor kvm-ioctls exports KVM's requests.
const KVM_CREATE_VM: u32 = 0xae01;
const KVM_SET_USER_MEMORY_REGION: u32 = 0x4020_ae46;
const KVM_SET_USER_MEMORY_REGION2: u32 = 0x40a0_ae49;

nix::ioctl_readwrite!(receive_notification, b'!', 0, libc::seccomp_notif);
nix::ioctl_readwrite!(send_response, b'!', 1, libc::seccomp_notif_resp);

/// seccompiler has no action for user notification, so the program is spelled out.
const FILTER: [libc::sock_filter; 10] = {
    const fn op(code: u32, k: u32, jt: u8, jf: u8) -> libc::sock_filter {
        libc::sock_filter {
            code: code as u16,
            jt,
            jf,
            k,
        }
    }
    const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    const EQUALS: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    const RETURN: u32 = libc::BPF_RET | libc::BPF_K;
    use std::mem::offset_of;
    [
        op(LOAD, offset_of!(libc::seccomp_data, arch) as u32, 0, 0),
        op(EQUALS, AUDIT_ARCH_X86_64, 0, 6),
        op(LOAD, offset_of!(libc::seccomp_data, nr) as u32, 0, 0),
        op(EQUALS, libc::SYS_ioctl as u32, 0, 4),
        op(LOAD, offset_of!(libc::seccomp_data, args) as u32 + 8, 0, 0),
        op(EQUALS, KVM_CREATE_VM, 3, 0),
        op(EQUALS, KVM_SET_USER_MEMORY_REGION, 2, 0),
        op(EQUALS, KVM_SET_USER_MEMORY_REGION2, 1, 0),
        op(RETURN, libc::SECCOMP_RET_ALLOW, 0, 0),
        op(RETURN, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
    ]
};

pub struct Gate {
    listener: OwnedFd,
    /// A KVM VM has been created and has not been given memory yet.
    armed: bool,
    /// The calls that wait at the gate.
    held: Vec<u64>,
    mappings: u64,
}

impl Gate {
    /// Has `command` run under the filter. Its listener will have the number of the file returned,
    /// which must stay open until the command has been spawned.
    pub fn install(command: &mut Command) -> io::Result<File> {
        let placeholder = File::open("/dev/null")?;
        let slot = placeholder.as_raw_fd();
        let hook = move || {
            nix::sys::prctl::set_no_new_privs()?;
            let mut filter = FILTER;
            let program = libc::sock_fprog {
                len: filter.len() as u16,
                filter: filter.as_mut_ptr(),
            };
            // Without SPEC_ALLOW some hosts would turn on a costly mitigation for the whole VMM.
            let flags =
                libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
            // SAFETY: the kernel only reads `program` and `filter`, which outlive the call.
            let listener = Errno::result(unsafe {
                libc::syscall(
                    libc::SYS_seccomp,
                    libc::SECCOMP_SET_MODE_FILTER,
                    flags,
                    &program,
                )
            })?;
            // SAFETY: `slot` is this child's copy of the placeholder, which nothing uses.
            Errno::result(unsafe { libc::dup2(listener as i32, slot) })?;
            Ok(())
        };
        // SAFETY: the hook only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(hook) };
        Ok(placeholder)
    }

    pub fn new(listener: OwnedFd) -> Self {
        Self {
            listener,
            armed: false,
            held: Vec::new(),
            mappings: 0,
        }
    }

    /// The gate of a VMM that has booted, and may be in the middle of doing so again.
    pub fn adopt(listener: OwnedFd) -> Self {
        Self {
            armed: true,
            mappings: 1,
            ..Self::new(listener)
        }
    }

    /// Lets the VMM through if the pager has its `served` first mappings, and returns how many
    /// times it has mapped RAM. Never blocks.
    pub fn poll(&mut self, served: u64) -> nix::Result<u64> {
        while let Some(call) = self.next_call()? {
            if call.data.args[1] as u32 == KVM_CREATE_VM {
                self.armed = true;
            } else if std::mem::take(&mut self.armed) {
                self.mappings += 1;
            }
            self.held.push(call.id);
        }
        if served >= self.mappings {
            for id in self.held.drain(..) {
                let mut response = libc::seccomp_notif_resp {
                    id,
                    val: 0,
                    error: 0,
                    flags: libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
                };
                // SAFETY: the kernel only reads `response`. It fails if a signal ended the call,
                // which then comes again.
                let _ = unsafe { send_response(self.listener.as_raw_fd(), &mut response) };
            }
        }
        Ok(self.mappings)
    }

    fn next_call(&self) -> nix::Result<Option<libc::seccomp_notif>> {
        let mut ready = [PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)];
        let received = poll(&mut ready, PollTimeout::ZERO).and_then(|_| {
            if !(ready[0].revents()).is_some_and(|events| events.contains(PollFlags::POLLIN)) {
                return Ok(None);
            }
            // SAFETY: the structure is plain integers, and the kernel wants it zeroed.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: the kernel writes one `seccomp_notif`, whose size is part of the request.
            unsafe { receive_notification(self.listener.as_raw_fd(), &mut call) }
                .map(|_| Some(call))
        });
        match received {
            Err(Errno::EINTR | Errno::ENOENT) => Ok(None),
            other => other,
        }
    }
}
