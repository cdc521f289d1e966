//! The driver for a VMM that `bellows wrap` starts: it launches nothing, and hands over the RAM.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellows_process::lock;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{Driver, Vmm, VmmChoice, Wiring, cloud_hypervisor, exactly, qemu};
use crate::process::{self, Process};
use crate::spec::VmSpec;
use crate::vm::Vault;
use crate::wrap::protocol::{self, Grant, Request};

/// A wrapper that has sent its request.
pub struct Wrapped<'a> {
    pub link: &'a UnixStream,
    pub request: &'a Request,
}

impl Driver for Wrapped<'_> {
    fn name(&self) -> &'static str {
        match self.request.vm.vmm {
            Some(VmmChoice::CloudHypervisor) => cloud_hypervisor::NAME,
            _ => qemu::NAME,
        }
    }

    fn program(&self) -> PathBuf {
        self.name().into()
    }

    fn wrapper(&self) -> Option<&UnixStream> {
        Some(self.link)
    }

    /// Its monitor can add a disk at any time.
    fn direct_io(&self, _: &VmSpec, pin_test: Result<()>) -> Result<bool> {
        Ok(self.request.asks_for_direct_io && pin_test.is_ok())
    }

    fn number_of(&self, _: &Vault) -> RawFd {
        self.request.vault_fd
    }

    fn launch(&self, spec: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm> {
        let nameless = memfd_create("vm-lease", MFdFlags::MFD_CLOEXEC)?;
        let (lease, vault) = match wiring.vault.map(Vault::descriptors) {
            Some([lease, vault]) => (lease, Some(vault)),
            None => (nameless.as_fd(), None),
        };
        let device = process::open_device();
        let grant = Grant {
            ram: wiring.ram,
            lease,
            vault,
            device: device.as_ref().map(AsFd::as_fd),
            direct_io: wiring.direct_io,
        };
        grant.send(self.link)?;
        let mut handles = protocol::await_mapping(self.link, protocol::MAPPING_TIMEOUT)?;
        let userfaultfd = handles.pop().context("the VMM has no userfaultfd")?;
        let holder = lock::holder(lease).context("cannot see the VMM from this namespace")?;
        let (pid, pidfd) = holder.context(protocol::VMM_EXITED)?;
        let copies = handles.iter().map(OwnedFd::try_clone);
        let copies = copies.collect::<io::Result<_>>()?;
        let monitor = match self.name() {
            qemu::NAME => qemu::join(spec.memory_bytes, exactly(copies)?),
            _ => cloud_hypervisor::join(spec.memory_bytes, exactly(copies)?),
        };
        // Its standard error stays where it was.
        let (silence, _) = io::pipe()?;
        Ok(Vmm {
            monitor: monitor?,
            process: Process::adopt(pid, pidfd, silence.into())?,
            userfaultfd,
            handles,
        })
    }
}
