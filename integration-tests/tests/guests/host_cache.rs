//! The host's page cache of a VM's disks, by the kernel's count.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, PAGE, PAGE_LEN, SmallDisk, Vmm, for_each_page, mib, note, output,
    scratch, withhold_pin_test,
};
use bellows_workload::Event;
use memmap2::MmapOptions;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde_json::json;

use crate::disk::{self, whole_page};
use crate::vmm::{Stock, wrap};
use crate::wrapping::await_exit;

const LIMIT: u64 = 64 * MIB;
const SIZE: u64 = 3 * LIMIT;

fn cached_bytes(path: &Path) -> Result<u64> {
    let map = MmapOptions::new().map_raw_read_only(&File::open(path)?)?;
    let mut pages = vec![0; map.len().div_ceil(PAGE_LEN)];
    // SAFETY: `pages` has a byte for each page of the mapping.
    let code = unsafe { libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr()) };
    nix::errno::Errno::result(code)?;
    Ok(pages.iter().filter(|&page| page & 1 == 1).count() as u64 * PAGE)
}

/// Makes an image that starts with `data`, is sparse after it, and is not cached.
fn make_image(path: &Path, data: &[u8], size: u64) -> Result<()> {
    let file = File::create(path)?;
    file.write_all_at(data, 0)?;
    file.set_len(size)?;
    file.sync_all()?;
    let advice = PosixFadviseAdvice::POSIX_FADV_DONTNEED;
    Ok(posix_fadvise(&file, 0, 0, advice)?)
}

/// Checks that `work` goes through the cache, which stays within the limit and is empty afterwards.
fn expect_small_cache(host: &Host, image: &Path, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let done = AtomicBool::new(false);
    let sample = || {
        let mut peak = 0;
        while !done.load(Ordering::Relaxed) {
            peak = cached_bytes(image)?.max(peak);
            thread::sleep(Duration::from_millis(5));
        }
        anyhow::Ok(peak)
    };
    let peak = thread::scope(|scope| {
        let sampler = scope.spawn(sample);
        let outcome = work();
        done.store(true, Ordering::Relaxed);
        outcome.and(sampler.join().expect("it does not panic"))
    })?;
    note!("the cache peaked at {}", mib(peak));
    ensure!((1..LIMIT).contains(&peak), "it peaked at {}", mib(peak));
    host.wait_for("the cache to go", || Ok(cached_bytes(image)? == 0))
}

fn is_open_directly(pid: u32, path: &Path) -> Result<bool> {
    let mut fds = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let fd = fds.find(|fd| fs::read_link(fd.path()).is_ok_and(|target| target == path));
    let fd = fd.context("the VMM does not have the disk")?.file_name();
    let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{}", fd.display()))?;
    let flags = info.lines().find_map(|line| line.strip_prefix("flags:"));
    Ok(i32::from_str_radix(flags.context("no flags")?.trim(), 8)? & libc::O_DIRECT != 0)
}

pub fn a_disk_is_direct_where_that_suits_it_and_is_safe(host: &Host) -> Result<()> {
    const PAGES: u64 = 1024;
    host.require_pin_test()?;
    let (ext4, tmpfs) = (
        SmallDisk::mount(32 * MIB)?,
        tempfile::tempdir_in("/dev/shm")?,
    );
    let [plain, asked, odd] = ["plain", "asked", "odd"].map(|name| ext4.path().join(name));
    let in_memory = tmpfs.path().join("disk");
    make_image(&plain, &disk::pages(PAGES), PAGES * PAGE)?;
    make_image(&asked, &[], MIB)?;
    make_image(&odd, &[], MIB + 512)?;
    make_image(&in_memory, &disk::pages(PAGES / 2), 8 * MIB)?;
    let check = |can_test_pins: bool| {
        if !can_test_pins {
            withhold_pin_test()?;
        }
        let is_direct = match host.vmm() {
            Vmm::Builtin => true,
            Vmm::Firecracker => false,
            _ => can_test_pins,
        };
        let daemon = Daemon::start(host, 256 * MIB, "")?;
        let mut create = daemon.command("create");
        create.args("vm --memory 64M --dram 64M --vmm".split(' '));
        create.args([host.vmm().name(), "--cmdline", "load:size=4M wait"]);
        create.arg("--kernel").arg(bellows_images::bare_image()?);
        let with_option = format!("{},cache=writeback", asked.display());
        for disk in [&plain, Path::new(&with_option), &odd, &in_memory] {
            create.arg("--disk").arg(disk);
        }
        output(&mut create)?;
        let mut vm = daemon.attach("vm", Guest::Bare)?;
        vm.await_event(Event::Waiting)?;

        let pid = vm.status()?.vmm_pid.context("there is no VMM")?;
        for disk in [&plain, &asked, &odd, &in_memory] {
            let expected = is_direct && *disk == plain;
            ensure!(is_open_directly(pid, disk)? == expected, "{disk:?}");
        }
        let mut whole = std::collections::HashSet::new();
        for_each_page(&vm.files()?.ram, |_, bytes| {
            whole.extend(whole_page(bytes));
            Ok(())
        })?;
        ensure!(whole.len() as u64 == PAGES);
        if can_test_pins && is_direct {
            // What is on tmpfs cannot be dropped, and so is all that is left to report.
            let held = cached_bytes(&in_memory)?;
            ensure!(held > 0 && cached_bytes(&plain)? == 0);
            vm.await_status("the cache's size", |it| it.host_cache_bytes == held)?;
        }
        daemon.api().delete("/v1/vms/vm")?;
        drop(vm);
        daemon.finish()
    };
    check(true)?;
    // This thread keeps its capabilities, to unmount the disk.
    thread::scope(|scope| scope.spawn(|| check(false)).join()).expect("it does not panic")
}

/// QEMU gets its disk late, and as a descriptor. Most of the image is a hole, which is cached too.
pub fn a_wrapped_vms_cache_stays_small(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let is_qemu = host.vmm() == Vmm::Qemu;
    let stock = Stock::new(host, &format!("wait load:size={}M wait", SIZE / MIB))?;
    let stock = match host.vmm() {
        Vmm::Qemu => stock.with("-M pc -S"),
        Vmm::Firecracker => stock.configure("drives", json!([
            {"drive_id": "a", "path_on_host": "disk", "is_root_device": false, "is_read_only": true}
        ]))?,
        _ => stock.with("--disk path=disk,image_type=raw,readonly=on"),
    };
    let image = stock.path("disk");
    make_image(&image, &disk::pages(SIZE / PAGE / 4), SIZE)?;
    let (mut child, terminal) = stock.spawn(wrap(daemon.command("wrap"), "vm"))?;
    let mut vm = daemon.follow("vm", terminal, Guest::Bare)?;
    if is_qemu {
        stock.add_fd(1, &File::options().read(true).write(true).open(&image)?)?;
        let node = json!({"driver": "file", "node-name": "disk", "filename": "/dev/fdset/1"});
        stock.qmp("blockdev-add", node)?;
        let device = json!({"driver": "virtio-blk-pci", "drive": "disk"});
        stock.qmp("device_add", device)?;
        stock.set_running(true)?;
    }
    vm.await_event(Event::Waiting)?;
    expect_small_cache(host, &image, || vm.advance())?;
    daemon.api().delete("/v1/vms/vm")?;
    await_exit(host, &mut child)?;
    drop(vm);
    daemon.finish()
}

pub fn what_linux_writes_and_reads_passes_through_a_small_cache(host: &Host) -> Result<()> {
    let dir = scratch()?;
    let image = dir.path().join("disk");
    make_image(&image, &[], SIZE)?;
    let option = format!("{},cache=writeback", image.display());
    let mut vm = host.vm(2 * SIZE, 3 * SIZE).flag("--disk", option).boot()?;
    let file = format!("path=/dev/vda,size={}M", SIZE / MIB);
    for step in ["write-file", "verify-file"] {
        vm.send(&format!("bellows-workload --seed 7 {step}:{file}"))?;
        expect_small_cache(host, &image, || vm.await_intact())?;
    }
    vm.power_off()?;
    disk::expect_written(&image, 7, SIZE)
}
