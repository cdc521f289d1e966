//! Processes that die, and stored pages that are damaged.

use std::os::unix::fs::FileExt;

use anyhow::{Result, bail, ensure};
use bellows_integration_tests::{Ending, Host, MIB, PAGE_LEN, for_each_page, note};
use bellows_workload::{Event, Record};
use nix::sys::signal::Signal;

use crate::sizes::{MEMORY, SMALL_DRAM};

fn expect_one_error(ending: &Ending, cause: &str) -> Result<()> {
    let [line] = ending.errors.as_slice() else {
        bail!("expected one line of error, not {:?}", ending.errors);
    };
    note!("{line}");
    ensure!(line.contains(cause), "{line:?} does not mention {cause:?}");
    ensure!(ending.status.state == "failed");
    ensure!(
        ending
            .status
            .reason
            .as_ref()
            .is_some_and(|reason| reason.contains(cause))
    );
    Ok(())
}

pub fn a_killed_vmm_is_one_line_and_a_failure(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, SMALL_DRAM)
        .boot_bare("fill:size=128M wait run:seconds=3600")?;
    vm.send("")?;
    let status = vm.await_status("paging", |status| status.compressed_page_accesses > 1000)?;
    vm.kill(status.vmm_pid)?;
    expect_one_error(&vm.finish(1)?, "the VMM")
}

pub fn a_damaged_arena_stops_the_vm(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, SMALL_DRAM)
        .boot_bare("fill:size=128M wait verify")?;
    vm.settle()?;
    let arena = vm.files()?.arena;
    for_each_page::<PAGE_LEN>(&arena, |offset, bytes| {
        bytes[2000] ^= 1;
        Ok(arena.write_all_at(&bytes[2000..=2000], offset + 2000)?)
    })?;
    // The guest may already have touched a damaged page, which closes the console.
    let _ = vm.send("");
    let ending = vm.finish(1)?;
    for record in ending.console.iter().filter_map(|line| Record::parse(line)) {
        ensure!(
            !matches!(record.event, Event::Corrupt(_) | Event::Intact),
            "{record:?}"
        );
    }
    expect_one_error(&ending, "damaged")
}

pub fn a_killed_pager_is_replaced(host: &Host) -> Result<()> {
    const KILLS: u64 = 3;
    let rewrites = "wait run:access=uniform,writes=50,seconds=1 ".repeat(KILLS.try_into()?);
    // Mixed data has pages that are resident, compressed and spilled.
    let mut vm = host
        .vm(MEMORY, SMALL_DRAM)
        .kernel_parameter("bellows.balloon=off")
        .boot_bare(&format!("fill:size=128M,data=mixed {rewrites} wait verify"))?;
    for kill in 1..=KILLS {
        let before = vm.status()?;
        ensure!(before.compressed_bytes > 0 && before.spilled_bytes > 0);
        vm.send("")?;
        vm.await_status("paging", |now| {
            now.promoted_pages > before.promoted_pages + 100
        })?;
        vm.kill(before.pager_pid)?;
        vm.await_status("a new pager", |now| {
            now.pager_restarts == kill && now.pager_pid != before.pager_pid
        })?;
        vm.await_event(Event::Waiting)?;
    }
    vm.settle()?;
    let Ending { status, errors, .. } = vm.finish_bare()?;
    ensure!(status.pager_restarts == KILLS);
    ensure!(status.pager_death.as_deref() == Some("the pager was killed"));
    let told = errors
        .iter()
        .filter(|line| line.ends_with("the pager was killed"));
    ensure!(told.count() as u64 == KILLS, "{errors:?}");
    Ok(())
}

pub fn a_pager_that_keeps_crashing_leaves_its_vm_paused(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, SMALL_DRAM)
        .boot_bare("fill:size=128M wait run:access=uniform,writes=50,seconds=5 verify")?;
    vm.send("")?;
    let mut status = vm.status()?;
    while status.state != "paused" {
        ensure!(
            status.pager_restarts < 20,
            "the VM is still {}",
            status.state
        );
        let victim = status.pager_pid;
        vm.signal(victim, Signal::SIGABRT)?;
        status = vm.await_status("a new pager", |now| now.pager_pid != victim)?;
    }
    let reason = status.reason.unwrap_or_default();
    note!("{reason}");
    ensure!(reason.contains("pagers in a row") && reason.contains("SIGABRT"));
    // It goes on once a pager lasts.
    vm.await_intact()?;
    vm.finish(0).map(drop)
}

pub fn a_hole_that_another_process_fills_stops_the_vm(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(128 * MIB, SMALL_DRAM)
        .boot_bare("fill:size=80M wait")?;
    vm.settle()?;
    // SAFETY: the bytes are only read, and none is relied on.
    let map = unsafe { memmap2::Mmap::map(&vm.files()?.ram)? };
    std::hint::black_box(map[..usize::try_from(8 * MIB)?].to_vec());
    expect_one_error(&vm.finish(1)?, "something other than its VMM")
}
