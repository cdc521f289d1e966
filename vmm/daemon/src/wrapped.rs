//! VMs that join through `bellows wrap`, and leave when their VMM ends.

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellows_api::Refusal;
use bellows_runtime::wrap::{self, Request, Wrapped};
use bellows_runtime::{Wording, purchase};

use crate::admission::check;
use crate::daemon::Daemon;

/// A VMM that has just ended keeps its name and its DRAM for a moment. Its successor waits for them.
const SUCCESSION: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(50);

impl Daemon {
    /// Takes wrappers from `listener` for the rest of the process's life.
    pub fn welcome_wrapped(self: &Arc<Self>, listener: UnixListener) -> Result<()> {
        listener.set_nonblocking(false)?;
        let (daemon, thread) = (Arc::clone(self), || {
            thread::Builder::new().name("wrap".into())
        });
        thread().spawn(move || {
            loop {
                let daemon = Arc::clone(&daemon);
                let served = listener.accept().and_then(|(link, _)| {
                    thread().spawn(move || wrap::conclude(&link, &daemon.join(&link)))
                });
                if let Err(error) = served {
                    tracing::warn!(%error, "cannot take a wrapped VM");
                    thread::sleep(RETRY);
                }
            }
        })?;
        Ok(())
    }

    fn join(&self, link: &UnixStream) -> Result<()> {
        let request = &Request::receive(link)?;
        let vm = &request.vm;
        // A wrapper may be less trusted than the API's clients. It can buy DRAM, and no more.
        let files = [&vm.kernel, &vm.initrd, &vm.firmware, &vm.cloud_init];
        let names_a_file = files.iter().any(|it| it.is_some()) || !vm.disks.is_empty();
        ensure!(
            vm.dram.is_some() && vm.block.is_none() && !names_a_file,
            "a wrapped VM buys DRAM of its own, and names no block or file"
        );
        if let Some((bytes, dram)) = request.ram_bytes().zip(vm.dram) {
            purchase(bytes, dram, None, Wording::Fields)?;
        }
        let deadline = Instant::now() + SUCCESSION;
        loop {
            let (spec, source) = check(vm)?;
            match self.add_vm(spec, &source, &Wrapped { link, request }, None) {
                // Only admission refuses so, which is before the wrapper has been sent anything.
                Err(Refusal::Conflict(..)) if Instant::now() < deadline => thread::sleep(RETRY),
                Err(refusal) => {
                    tracing::info!(vm = vm.name, detail = %refusal, "refused a wrapped VM");
                    return Err(refusal.into());
                }
                Ok(_) => return Ok(()),
            }
        }
    }

    /// Nobody would come to delete these: whoever started them knows nothing of the daemon.
    pub fn delete_ended_wrapped(&self) {
        let next = || {
            let books = self.books.lock();
            let mut vms = books.vms.iter();
            let ended = vms.find(|(_, vm)| vm.is_wrapped() && vm.announced.has_ended());
            ended.map(|(name, _)| name.clone())
        };
        // One that cannot be deleted now is tried again at the next look.
        while next().is_some_and(|name| self.delete_vm(&name).is_ok()) {}
    }
}
