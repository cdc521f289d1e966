//! The pager's sandbox, and what reaches the disk.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use bellows_compressor::{Location, Page, PageIndex, Store, StoreFiles};
use bellows_pager::{GuestMemory, Pager};
use procfs_core::FromRead;
use procfs_core::process::{MemoryMaps, Stat, VmFlags};

use crate::rig::*;

const M: u32 = PAGES_PER_MIB;

/// A VM with 80 MiB of noise in 40 MiB.
fn spilled() -> (Vm, Pager) {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(40));
    vm.attach(&mut pager);
    vm.fill(0..80 * M, Data::Noise(1));
    assert!(settle(&mut pager).vms[0].spilled_bytes > 40 * MIB);
    (vm, pager)
}

fn descriptors(vm: &Vm) -> [OwnedFd; GuestMemory::DESCRIPTORS] {
    let descriptors = vm.memory.descriptors();
    descriptors.map(|fd| fd.try_clone_to_owned().unwrap())
}

/// The spill file, opened anew without `O_DIRECT`.
fn spill_file(pager: &Pager) -> File {
    pager_files(pager, env!("CARGO_TARGET_TMPDIR")).remove(0)
}

pub fn the_pager_is_confined_and_cannot_be_dumped() {
    let (_vm, pager) = spilled();
    let read = |file: &str| fs::read_to_string(format!("/proc/{}/{file}", pager.pid())).unwrap();
    let field = |text: &str, name: &str| {
        let value = text.lines().find_map(|line| line.strip_prefix(name));
        value.unwrap().split_whitespace().next().unwrap().to_owned()
    };
    const SYS_PTRACE_AND_SYS_NICE: u64 = 1 << 19 | 1 << 23;
    for task in fs::read_dir(format!("/proc/{}/task", pager.pid())).unwrap() {
        let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
        assert_eq!(field(&status, "Seccomp:"), "2");
        assert_eq!(field(&status, "NoNewPrivs:"), "1");
        let permitted = u64::from_str_radix(&field(&status, "CapPrm:"), 16).unwrap();
        assert_eq!(permitted & !SYS_PTRACE_AND_SYS_NICE, 0);
    }
    assert_ne!(field(&read("status"), "VmLck:"), "0");
    assert_eq!(read("coredump_filter").trim(), "00000000");
    assert!(["0", "1"].contains(&&*field(&read("limits"), "Max core file size")));
}

/// The cipher leaves parts of its key there.
pub fn the_pagers_stack_cannot_be_swapped() {
    let (_vm, pager) = spilled();
    let file = |name: &str| format!("/proc/{}/{name}", pager.pid());
    let top = Stat::from_file(file("stat")).unwrap().startstack;
    let locked: u64 = (MemoryMaps::from_file(file("smaps")).unwrap().iter())
        .filter(|map| map.extension.vm_flags.contains(VmFlags::LO))
        .filter(|map| (top - MIB..top).contains(&map.address.0))
        .map(|map| map.address.1 - map.address.0)
        .sum();
    assert!(locked >= 96 << 10, "{locked} bytes are locked");
}

pub fn the_spill_file_is_private_nameless_and_encrypted() {
    let (vm, pager) = spilled();
    let file = spill_file(&pager);
    let metadata = file.metadata().unwrap();
    assert_eq!((metadata.nlink(), metadata.mode() & 0o777), (0, 0o600));
    let plain: std::collections::HashSet<_> = (0..80 * M)
        .map(|page| Data::Noise(1).word(page, 7).to_le_bytes())
        .collect();
    let mut contents = vec![0; metadata.len().try_into().unwrap()];
    file.read_exact_at(&mut contents, 0).unwrap();
    let (slots, _) = contents.as_chunks::<4096>();
    assert!(slots.len() > 40 * M as usize);
    assert!(!slots.iter().any(|slot| plain.contains(&slot[56..64])));
    vm.verify(0..80 * M, Data::Noise(1));
}

/// The checksum is made to fit, so only the seal can tell.
pub fn a_forged_spilled_page_is_never_installed() {
    let (vm, pager) = spilled();
    let file = spill_file(&pager);
    drop(pager);
    let [_, table, arena, ..] = descriptors(&vm).map(File::from);
    let mut store = Store::open(StoreFiles { table, arena }).unwrap();
    let page = vm.first_away();
    let Location::Spilled(slot) = store.location(PageIndex(page)) else {
        panic!("page {page} is not spilled");
    };
    let (mut forged, offset): (Page, _) = ([0; 4096], u64::from(slot.0) * 4096);
    file.read_exact_at(&mut forged, offset).unwrap();
    forged[100] ^= 1;
    file.write_all_at(&forged, offset).unwrap();
    store.put_spilled(PageIndex(page), slot, &forged);
    drop(store);

    let (vm, mut pager): (&Vm, _) = (Box::leak(Box::new(vm)), spawn_pager(40));
    vm.attach(&mut pager);
    let reader = thread::spawn(move || vm.words(page)[0].load(Relaxed));
    let status = wait_for(&mut pager, "it fails", |s| s.vms[0].failure.is_some());
    let failure = status.vms[0].failure.as_ref().unwrap();
    assert!(
        failure.contains("not the one that was written"),
        "{failure}"
    );
    assert!(vm.resident(page..page + 1) == 0 && !reader.is_finished());
}

pub fn the_spill_file_keeps_to_its_quota_and_reuses_its_space() {
    let (mut vm, mut pager) = (Vm::new("vm", 256), spawn_pager(40));
    vm.options.spill_quota_bytes = Some(48 * MIB);
    vm.attach(&mut pager);
    let file = spill_file(&pager);
    for version in 1..=4 {
        vm.fill(0..72 * M, Data::Noise(version));
    }
    thread::scope(|scope| {
        scope.spawn(|| vm.fill(72 * M..120 * M, Data::Noise(4)));
        let status = wait_for(&mut pager, "it is blocked", |s| s.vms[0].blocked.is_some());
        assert!(status.vms[0].blocked.as_ref().unwrap().contains("quota"));
        assert_eq!(file.metadata().unwrap().len(), 48 * MIB);
        let objectives = bellows_policy::Objectives::new(160 * MIB);
        pager.set_objectives(objectives).unwrap();
    });
    vm.verify(0..120 * M, Data::Noise(4));
    wait_for(&mut pager, "the file is empty", |_| {
        file.metadata().unwrap().len() == 0
    });
    settle(&mut pager);
}

/// The fixture has one spilled page and its key. It is never regenerated.
pub fn notes_and_a_spill_file_of_version_1_open() {
    let mut vm = Vm::new("vm", 1);
    let [ram, _, _, notes, spill, _] = descriptors(&vm);
    // These go with a store of version 2.
    let [table, arena] = [4096, 226 * MIB + 8192].map(|len| {
        let file = rustix::fs::memfd_create("store", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, len).unwrap();
        file
    });
    let files = [table, notes, spill].map(File::from);
    let (mut writer, key) = std::os::unix::net::UnixStream::pair().unwrap();
    for line in include_str!("fixtures/version-1.txt").lines() {
        let [name, offset, hex] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}");
        };
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let bytes: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
        match ["table", "notes", "spill"]
            .iter()
            .position(|known| *known == name)
        {
            Some(index) => reopen(&files[index])
                .write_all_at(&bytes, offset.parse().unwrap())
                .unwrap(),
            None => std::io::Write::write_all(&mut writer, &bytes).unwrap(),
        }
    }
    let [table, notes, spill] = files.map(OwnedFd::from);
    vm.memory = GuestMemory::adopt([ram, table, arena, notes, spill, key.into()]).unwrap();
    let mut pager = spawn_pager(40);
    vm.attach(&mut pager);
    vm.verify(9..10, Data::Noise(1));
}

fn reopen(file: &File) -> File {
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
    File::options().write(true).open(path).unwrap()
}

pub fn a_format_that_is_too_new_is_refused_untouched() {
    for index in [1, 3] {
        let vm = Vm::new("vm", 1);
        let file = File::from(descriptors(&vm).into_iter().nth(index).unwrap());
        file.write_all_at(&[99], 8).unwrap();
        let contents = || {
            let mut bytes = [0; 4096];
            file.read_exact_at(&mut bytes, 0).unwrap();
            bytes
        };
        let before = contents();
        let by_daemon = GuestMemory::adopt(descriptors(&vm)).err().unwrap();
        let by_pager = vm.try_attach(&mut spawn_pager(40)).unwrap_err();
        for refusal in [by_daemon, by_pager].map(|error| error.to_string()) {
            assert!(refusal.contains("format version 99"), "{refusal}");
        }
        assert!(contents() == before);
    }
}
