//! The driver for a VMM that `bellows wrap` starts: it launches nothing, and hands over the RAM.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellows_api::VmSpec;
use bellows_drivers::{Driver, Process, Vmm, Wiring, join, wrapped_name};
use bellows_process::lock;
use bellows_process::trace::open_device;
use rustix::fs::{MemfdFlags, memfd_create};

use super::protocol::{self, Grant, Request, VmmExited};

/// A wrapper that has sent its request.
pub struct Wrapped<'a> {
    /// The way to it.
    pub link: &'a UnixStream,
    /// What it sent.
    pub request: &'a Request,
}

impl Driver for Wrapped<'_> {
    fn name(&self) -> &'static str {
        wrapped_name(self.request.vm.vmm)
    }

    fn program(&self) -> PathBuf {
        self.name().into()
    }

    fn wrapper(&self) -> Option<&UnixStream> {
        Some(self.link)
    }

    fn ram_bytes(&self, spec: &VmSpec) -> u64 {
        self.request.needs.ram_bytes.unwrap_or(spec.memory_bytes)
    }

    fn maps_more(&self) -> bool {
        self.request.needs.maps_more
    }

    /// Its monitor can add a disk at any time.
    fn direct_io(&self, _: &VmSpec, pin_test: Result<()>) -> Result<bool> {
        if let Some(device) = self.request.needs.virtio_fs.first() {
            return pin_test.map(|()| true).with_context(|| {
                format!("cannot attach to the back end of {device}; run the daemon as root")
            });
        }
        Ok(self.request.asks_for_direct_io && pin_test.is_ok())
    }

    fn store_number(&self, _: RawFd) -> RawFd {
        self.request.store_fd
    }

    fn start(&self, _: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm> {
        let nameless = memfd_create("vm-lease", MemfdFlags::CLOEXEC)?;
        let (lease, store) = match wiring.adoption {
            Some([lease, store]) => (lease, Some(store)),
            None => (nameless.as_fd(), None),
        };
        let device = open_device();
        let grant = Grant {
            ram: wiring.ram,
            lease,
            store,
            device: device.as_ref().map(AsFd::as_fd),
            agent: self.request.needs.agent.then(|| wiring.agent.as_fd()),
            direct_io: wiring.direct_io,
            huge_pages: self.request.asks_for_huge_pages && bellows_pager::huge_pages().is_ok(),
        };
        grant.send(self.link)?;
        let mut handles = protocol::await_mapping(self.link, protocol::MAPPING_TIMEOUT)?;
        let gate = handles.pop_if(|_| self.maps_more());
        let userfaultfd = handles.pop().context("the VMM has no userfaultfd")?;
        let holder = lock::holder(lease).context("cannot see the VMM from this namespace")?;
        let (pid, pidfd) = holder.context(VmmExited)?;
        let copies = handles.iter().map(OwnedFd::try_clone);
        let copies = copies.collect::<io::Result<_>>()?;
        let monitor = join(self.name(), copies);
        handles.extend(gate);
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
