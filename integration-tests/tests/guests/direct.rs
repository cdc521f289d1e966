//! Linux reads and writes slow disks directly, while the rest of its memory churns.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Host, MIB, SlowDisk, Vm, VmBuilder, is_full_run, mib, note};

const MEMORY: u64 = 512 * MIB;
const DRAM: u64 = MEMORY / 4;
/// Longer than the churn takes to push out every page that is not touched.
const DELAY: Duration = Duration::from_secs(2);
const CHURN: &str = "bellows-workload fill:size=256M wait run:writes=100,seconds=3600";

/// The first disk pins pages only because it is on FUSE.
const DISKS: [(&str, &str); 4] = [
    ("/dev/vda", "cache=writeback"),
    ("/dev/vdb", "cache=none,aio=threads"),
    ("/dev/vdc", "cache=none,aio=native"),
    ("/dev/vdd", "cache=none,aio=io_uring"),
];

/// Boots a guest that churns, and has it use all of [`DISKS`] at once for `seconds`.
fn start(mut builder: VmBuilder, seconds: u64) -> Result<(Vec<SlowDisk>, Vm)> {
    let disks = DISKS
        .iter()
        .map(|_| SlowDisk::mount(vec![0; MIB.try_into()?]));
    let disks = disks.collect::<Result<Vec<_>>>()?;
    for (disk, (_, options)) in disks.iter().zip(DISKS) {
        builder = builder.flag("--disk", format!("{},{options}", disk.path().display()));
    }
    let mut vm = builder.boot()?;
    vm.extend_timeout(Duration::from_secs(seconds));
    disks.iter().for_each(|disk| disk.delay_reads(DELAY));
    vm.shell(&format!(
        "(echo | {CHURN} >/tmp/churn &); until grep -qs waiting /tmp/churn; do sleep 1; done"
    ))?;
    let paths = DISKS.map(|(path, _)| path).join(" ");
    vm.send(&format!("bellows-workload direct {seconds} {paths}"))?;
    Ok((disks, vm))
}

pub fn every_byte_arrives_while_pagers_are_killed(host: &Host) -> Result<()> {
    host.require_pin_test()?;
    let seconds = if is_full_run() { 600 } else { 15 };
    let (_disks, mut vm) = start(host.vm(MEMORY, DRAM), seconds)?;
    let end = Instant::now() + Duration::from_secs(seconds);
    let (mut rng, mut most_pinned) = (fastrand::Rng::with_seed(12), 0);
    while Instant::now() < end {
        let kill_at = Instant::now() + Duration::from_millis(rng.u64(300..6000));
        while Instant::now() < kill_at {
            most_pinned = most_pinned.max(vm.status()?.pinned_bytes);
            thread::sleep(Duration::from_millis(100));
        }
        let victim = vm.status()?.pager_pid;
        vm.kill(victim)?;
        vm.await_status("a new pager", |now| now.pager_pid != victim)?;
    }
    vm.await_success()?.lines().for_each(|line| note!("{line}"));
    // The churn checks its own pages, and would have ended at a wrong one.
    vm.shell("killall bellows-workload && ! grep corrupt /tmp/churn")?;
    let status = vm.power_off()?.status;
    note!(
        "{} kills; up to {} pinned",
        status.pager_restarts,
        mib(most_pinned)
    );
    ensure!(status.pager_restarts > 0 && status.compressed_page_accesses > 0);
    Ok(())
}

/// Shows that the test above would notice.
pub fn without_the_pin_test_reads_are_lost(host: &Host) -> Result<()> {
    host.require_pin_test()?;
    let builder = host.vm(MEMORY, DRAM).env("FAILPOINTS", "pins.skip=return");
    // Each of the workload's threads ends at its first wrong read.
    let (_disks, mut vm) = start(builder, 300)?;
    let failure = vm
        .await_success()
        .err()
        .context("no read was lost")?
        .to_string();
    for (path, options) in DISKS {
        let is_lost = failure.contains(&format!("path={path} wrong"));
        ensure!(is_lost, "no read was lost with {options}: {failure}");
    }
    vm.power_off().map(drop)
}
