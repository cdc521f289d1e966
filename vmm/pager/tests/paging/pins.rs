//! Pages that the kernel holds, and pages that appear from outside.

use std::fs::File;
use std::io::{IoSlice, PipeReader, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bellows_pager::{Error, Pager};
use bellows_policy::{GRACE_BYTES, Objectives};
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, vmsplice};

use crate::rig::*;

const M: u32 = PAGES_PER_MIB;

/// Has pipes hold `pages` for as long as they are open.
pub fn pin(vm: &Vm, pages: Range<u32>) -> Vec<PipeReader> {
    let pipe_for = |first: u32| {
        let (reader, writer) = std::io::pipe().unwrap();
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(1 << 20)).unwrap();
        let len = (pages.end - first).min(M) as usize * 4096;
        // SAFETY: the pages lie in the mapping, and only the kernel reads them.
        let bytes = unsafe { std::slice::from_raw_parts(vm.words(first).as_ptr().cast(), len) };
        let spliced = vmsplice(&writer, &[IoSlice::new(bytes)], SpliceFFlags::empty());
        assert_eq!(spliced, Ok(len));
        reader
    };
    pages.clone().step_by(M as usize).map(pipe_for).collect()
}

pub fn await_pinned(pager: &mut Pager, pages: u32) {
    wait_for(pager, "the pins are counted", |status| {
        let pinned = status.vms.iter().map(|vm| vm.pinned_bytes).sum::<u64>();
        pinned == u64::from(pages) * 4096
    });
}

pub fn a_pinned_page_stays_until_it_is_let_go() {
    // Text leaves for the store, and noise for the spill file.
    for data in [Data::Text(1), Data::Noise(1)] {
        let (other, vm) = (Vm::new("other", 64), Vm::new("vm", 256));
        // With no DRAM to spare, the first touches get small pages.
        let mut pager = spawn_pager(8);
        other.attach(&mut pager);
        vm.attach(&mut pager);
        other.fill(0..M, data);
        vm.fill(0..M, data);
        pager.set_objectives(Objectives::new(40 * MIB)).unwrap();
        let mut pipes = pin(&vm, 10..30);
        vm.fill(M..100 * M, data);
        await_pinned(&mut pager, 20);
        assert_eq!(pager.status().unwrap().vms[0].pinned_bytes, 0);
        assert_eq!((vm.resident(10..30), vm.resident(0..M)), (20, 20));

        // The pipe has the guest's own page, and not one that was punched.
        vm.write(10, Data::Text(2));
        let mut word = [0; 8];
        pipes[0].read_exact(&mut word).unwrap();
        assert_eq!(u64::from_le_bytes(word), Data::Text(2).word(10, 0));
        drop(pipes);
        await_pinned(&mut pager, 0);
        vm.fill(100 * M..160 * M, data);
        assert_eq!(vm.resident(11..30), 0);
        vm.verify(11..M, data);
        settle(&mut pager);
    }
}

pub fn nor_is_one_recalled_from_a_scan() {
    let (vm, mut pager) = (Vm::new("vm", 256), spawn_pager(64));
    vm.attach(&mut pager);
    vm.fill(0..170 * M, Data::Text(1));
    settle(&mut pager);
    vm.verify(0..20 * M, Data::Text(1));
    let _pipes = pin(&vm, 20 * M..21 * M);
    vm.verify(21 * M..170 * M, Data::Text(1));
    assert_eq!(vm.resident(20 * M..21 * M), M as usize);
    vm.verify(20 * M..21 * M, Data::Text(1));
    settle(&mut pager);
}

pub fn pins_that_fill_the_purchase_block_the_guest_and_lose_nothing() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(64));
    vm.attach(&mut pager);
    vm.fill(0..44 * M, Data::Text(1));
    let pipes = pin(&vm, 0..44 * M);
    pager.set_objectives(Objectives::new(34 * MIB)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            // The pins grow until they have the grace too.
            for first in (44 * M..64 * M).step_by(M as usize) {
                vm.fill(first..first + M, Data::Text(1));
                std::mem::forget(pin(&vm, first..first + M));
            }
        });
        let status = wait_for(&mut pager, "it is blocked", |status| {
            status.vms[0].blocked.is_some()
        });
        let usage = &status.vms[0];
        assert!(
            usage.blocked.as_ref().unwrap().contains("pinned"),
            "{usage:?}"
        );
        assert!(usage.pinned_bytes >= 44 * MIB, "{usage:?}");
        let limit = 34 * MIB + status.overdraft_bytes + GRACE_BYTES;
        assert!(vm.memory.kernel_bytes().unwrap() <= limit);
        drop(pipes);
    });
    vm.verify(0..64 * M, Data::Text(1));
    let status = settle(&mut pager);
    assert!(status.vms[0].blocked.is_none() && status.used_bytes <= 34 * MIB + GRACE_BYTES);
}

/// Each read is in flight while a survey evicts whatever pages it likes, however hot.
pub fn direct_reads_are_whole_while_their_pages_are_evicted() {
    const READ: u32 = 16 * M;
    let path = format!(
        "{}/direct-{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let versions = [Data::Text(1), Data::Text(2)];
    let words = versions.into_iter().flat_map(|data| {
        (0..READ).flat_map(move |page| (0..512).map(move |index| data.word(page, index)))
    });
    std::fs::write(&path, bytemuck::cast_slice(&words.collect::<Vec<_>>())).unwrap();
    let disk = File::options()
        .read(true)
        .custom_flags(libc::O_DIRECT)
        .open(&path);
    std::fs::remove_file(path).unwrap();
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(64));
    vm.attach(&mut pager);
    let (disk, done) = (disk.unwrap(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let len = READ as usize * 4096;
            for version in (0..2).cycle().take(10) {
                // SAFETY: the pages lie in the mapping, and no other thread touches them.
                let bytes = unsafe { std::slice::from_raw_parts_mut(vm.map.as_mut_ptr(), len) };
                disk.read_exact_at(bytes, (version * len) as u64).unwrap();
                vm.verify(0..READ, versions[version]);
            }
            done.store(true, Relaxed);
        });
        while !done.load(Relaxed) {
            pager.start_survey("vm").unwrap();
            thread::sleep(std::time::Duration::from_millis(5));
        }
    });
    assert!(settle(&mut pager).vms[0].promoted_pages > 0);
}

pub fn the_test_keeps_a_numa_policy() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(40));
    vm.attach(&mut pager);
    let (address, len, nodes) = (vm.map.as_ptr(), vm.map.len(), u64::MAX >> 1);
    // SAFETY: the kernel only reads the mask, and a policy changes no contents.
    let bound = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            address,
            len,
            libc::MPOL_BIND,
            &nodes,
            64_usize,
            0,
        )
    };
    assert_eq!(bound, 0);
    vm.fill(0..80 * M, Data::Text(1));
    for page in (0..80 * M).step_by(M as usize) {
        const MPOL_F_ADDR: usize = 2;
        let (mut policy, address, none) = (0, vm.words(page).as_ptr(), 0_usize);
        // SAFETY: the kernel writes one integer.
        unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &mut policy,
                none,
                none,
                address,
                MPOL_F_ADDR,
            )
        };
        assert_eq!(policy, libc::MPOL_BIND);
    }
}

pub fn a_pager_without_the_test_takes_no_vm_with_direct_io() {
    let (mut vm, mut pager) = (Vm::new("vm", 64), spawn_unprivileged_pager(40));
    vm.options.direct_io = true;
    let refusal = vm.try_attach(&mut pager).unwrap_err();
    assert!(
        matches!(&refusal, Error::NoPinTest(why) if why.contains("CAP_SYS_NICE")),
        "{refusal}"
    );
}

pub fn a_hole_that_is_filled_from_outside_fails_the_vm() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(40));
    vm.attach(&mut pager);
    vm.fill(0..80 * M, Data::Text(1));
    // A page that never had contents loses none.
    let fill = |page: u32| vm.memory.ram().write_all_at(&[0], u64::from(page) * 4096);
    fill(100 * M).unwrap();
    assert_eq!(settle(&mut pager).vms[0].failure, None);

    let page = vm.first_away();
    fill(page).unwrap();
    let status = wait_for(&mut pager, "it fails", |it| it.vms[0].failure.is_some());
    let failure = status.vms[0].failure.as_ref().unwrap();
    assert!(
        failure.ends_with(&format!("evicted page {page}")),
        "{failure}"
    );
}
