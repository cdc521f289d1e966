//! Holds Cloud Hypervisor between mapping guest RAM and first touching it.
//!
//! It maps RAM, loads the kernel and starts the vCPUs in one go, and does so again with a new
//! mapping at every guest reboot. Until that mapping is registered, its pages would be neither
//! counted nor protected. So a seccomp filter of ours stops the thread at the ioctl that hands the
//! mapping to KVM, and lets it go on once the pager has it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use bellows_process::Denial;
use bellows_process::gate::{Filter, Held, Listener};
use nix::errno::Errno;

/// KVM's request for a new guest. Neither linux-raw-sys nor kvm-ioctls exports these.
pub const KVM_CREATE_VM: u32 = 0xae01;
/// Its two requests that give a guest memory.
pub const KVM_SET_MEMORY: [u32; 2] = [0x4020_ae46, 0x40a0_ae49];
const HELD: [u32; 3] = [KVM_CREATE_VM, KVM_SET_MEMORY[0], KVM_SET_MEMORY[1]];
/// It asks for this at each save, and fails on a KVM that has no such thing. There the gate answers.
const KVM_GET_NESTED_STATE: u32 = 0xc080_aebe;

pub struct Gate {
    listener: Listener,
    /// A KVM VM has been created and has not been given memory yet.
    armed: bool,
    /// The calls that wait at the gate.
    held: Vec<Held>,
    mappings: u64,
}

impl Gate {
    /// Has `command` run under the filter. Its listener will have the number of the file returned,
    /// which must stay open until the command has been spawned.
    pub fn install(command: &mut Command) -> io::Result<File> {
        let placeholder = File::open("/dev/null")?;
        let slot = placeholder.as_raw_fd();
        let unanswered = bellows_microvm::lacks_nested_state().then_some(KVM_GET_NESTED_STATE);
        let ioctls = HELD.into_iter().chain(unanswered).map(|request| Denial {
            call: libc::SYS_ioctl,
            argument: 1,
            mask: u32::MAX,
            value: request,
        });
        let ioctls: Vec<_> = ioctls.collect();
        let filter = Filter::holding(ioctls.chunks(1))?;
        let hook = move || {
            let listener = filter.install()?;
            // SAFETY: `slot` is this child's copy of the placeholder, which nothing uses.
            Errno::result(unsafe { libc::dup2(listener, slot) })?;
            Ok(())
        };
        // SAFETY: the hook only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(hook) };
        Ok(placeholder)
    }

    pub fn new(listener: OwnedFd) -> Self {
        Self {
            listener: listener.into(),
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
        while let Some(call) = self.listener.next_call()? {
            let request = call.arguments[1] & u64::from(u32::MAX);
            if request == u64::from(KVM_GET_NESTED_STATE) {
                self.listener.pretend(&call, 0);
                continue;
            } else if request == u64::from(KVM_CREATE_VM) {
                self.armed = true;
            } else if std::mem::take(&mut self.armed) {
                self.mappings += 1;
            }
            self.held.push(call);
        }
        if served >= self.mappings {
            (self.held.drain(..)).for_each(|call| self.listener.allow(&call));
        }
        Ok(self.mappings)
    }
}
