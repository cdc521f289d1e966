//! Traces a wrapped Firecracker until its pager has its RAM.
//!
//! Its size may come through its API, and its jailer closes all that it inherits. So the tracer asks the
//! host for the VM only once the RAM is mapped, and hands Firecracker each file then.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use bellows_api::{NewVm, Size};
use bellows_drivers::firecracker::Setup;
use bellows_process::trace::Tracee;
use bellows_process::{channel, child};

use super::host::{self, Host};
use super::protocol::{self, Needs, Request, VmmExited};

/// Forks the tracer, and returns once that follows this process.
pub fn start(
    setup: Setup,
    forks: u32,
    vm: NewVm,
    host: Host<impl FnOnce(UnixStream) + Send + 'static>,
    report: fn(anyhow::Error),
) -> Result<()> {
    let tracer = host::fork(move |wrapper| {
        let (pid, _) = channel::receive(&wrapper).ok()?;
        let seized = Tracee::seize(pid, forks).map_err(Into::into);
        protocol::conclude(&wrapper, &seized);
        let (mut tracee, mut thread) = (seized.ok()?, None);
        if let Err(error) = hand_over(&mut tracee, &setup, vm, host, &mut thread)
            && !VmmExited::caused(&error)
        {
            report(error);
            tracee.exit(1);
        }
        thread
    })?;
    child::allow_tracing();
    channel::send(&tracer, &std::process::id(), &[])?;
    protocol::hear(&tracer, "the tracer").map(drop)
}

/// The host's thread is put in `thread`, if this process has it.
fn hand_over(
    tracee: &mut Tracee,
    setup: &Setup,
    mut vm: NewVm,
    host: Host<impl FnOnce(UnixStream) + Send + 'static>,
    thread: &mut Option<JoinHandle<()>>,
) -> Result<()> {
    // Whoever waits for standard error to close may be the one who is to call the API.
    let forked = || _ = setup.daemonizes.then(host::close_stderr);
    let (ram, api) = setup.follow(tracee, forked)?;
    vm.memory = Size(ram.bytes());
    let store_slot = tracee.reserve_descriptor()?;
    let link;
    (link, *thread) = host.call()?;
    let grant = Request::new(vm, store_slot, Needs::default()).send(&link)?;
    if let Some(store) = &grant.store {
        let given = tracee.give(store.as_fd())?;
        tracee.move_descriptor(given, store_slot)?;
    }
    let lease = tracee.give(grant.lease.as_fd())?;
    tracee.lock(lease).context("cannot lock a lease")?;
    if grant.huge_pages {
        tracee.allow_huge_pages()?;
    }
    let device = grant.device.as_ref().map(AsFd::as_fd);
    let [gate, userfaultfd] = ram.replace(tracee, grant.ram.as_fd(), device)?;
    drop(grant);
    protocol::agree(&link, &[gate, api, userfaultfd]).context("cannot reach the host")?;
    protocol::hear(&link, "the host")?;
    (ram.load_snapshot(tracee)).context("cannot load the snapshot's memory")?;
    ram.await_machine(tracee)?;
    Ok(tracee.release()?)
}
