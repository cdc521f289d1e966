//! The wrapping process, up to where it becomes the VMM.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use bellows_api::{DIRECT_IO, NewVm};
use bellows_drivers::{Kind, Line, Plan, Rewritten};
use bellows_process::{channel, child, huge, rights};

use super::host::Host;
use super::protocol::{self, Grant, Needs, Request};
use super::tracer::{self, Briefing};
use super::{firecracker, guard};

/// Becomes the VMM of `line`, or says why not. This process must have only one thread.
/// What fails after that, the tracer gives to `report`.
pub fn exec(
    line: &Line,
    plan: &Plan,
    vm: NewVm,
    host: Host<impl FnOnce(UnixStream) + Send + 'static>,
    report: fn(anyhow::Error),
) -> Result<Infallible> {
    if let Some(setup) = plan.firecracker.clone() {
        let command = line.rewrite(plan, -1, None)?.command;
        firecracker::start(setup, plan.forks, vm, host, report)?;
        child::prepare_for_guest_memory()?;
        return become_guarded(command, line.kind, false);
    }
    let needs = Needs {
        ram_bytes: Some(plan.ram_bytes).filter(|bytes| *bytes != vm.memory.0),
        maps_more: plan.maps_more,
        virtio_fs: plan.virtio_fs.clone(),
        agent: plan.agent,
    };
    let (link, tracer) = tracer::start(line.kind, host, report)?;
    let mut store_slot = OwnedFd::from(File::open("/dev/null")?);
    let Grant {
        ram,
        lease,
        store,
        device,
        agent,
        direct_io,
        huge_pages,
    } = Request::new(vm, store_slot.as_raw_fd(), needs).send(&link)?;
    if let Some(option) = plan.direct_io.as_ref().filter(|_| !direct_io) {
        bail!("cannot wrap this VM: {option} {DIRECT_IO}");
    }
    if let Some(store) = store {
        // The copy stays open across the exec.
        nix::unistd::dup2(store, &mut store_slot)?;
    }

    let Rewritten {
        mut command,
        ours,
        theirs,
        api_path,
    } = line.rewrite(
        plan,
        ram.as_raw_fd(),
        agent.as_ref().map(AsRawFd::as_raw_fd),
    )?;
    let mut inherited = vec![ram.as_fd(), lease.as_fd()];
    inherited.extend(theirs.iter().chain(&device).chain(&agent).map(AsFd::as_fd));
    rights::bequeath(&mut command, &inherited);

    child::allow_tracing();
    let briefing = Briefing {
        pid: std::process::id(),
        forks: plan.forks,
        ram: ram.as_raw_fd(),
        lease: lease.as_raw_fd(),
        device: device.as_ref().map(AsRawFd::as_raw_fd),
        api_path,
        maps_more: plan.maps_more,
        has_back_ends: !plan.virtio_fs.is_empty(),
    };
    let handles: Vec<_> = ours.iter().map(OwnedFd::as_fd).collect();
    channel::send(&tracer, &briefing, &handles)?;
    protocol::hear(&tracer, "the tracer")?;
    child::prepare_for_guest_memory()?;
    if huge_pages {
        huge::allow()?;
    }
    become_guarded(command, line.kind, direct_io)
}

fn become_guarded(mut command: Command, kind: Kind, direct_io: bool) -> Result<Infallible> {
    guard::install(kind, direct_io)?;
    Err(command.exec()).with_context(|| format!("cannot start {:?}", command.get_program()))
}
