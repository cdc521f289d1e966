//! Copies of memory that is being changed, and guests that are paged in from them.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bellows_compressor::snapshot::Writer;
use bellows_pager::{CopyNews, Error, Pager};
use bellows_policy::{GRACE_BYTES, Objectives, Rung};
use tempfile::NamedTempFile;

use crate::kills::take_over_with;
use crate::races::storm;
use crate::rig::*;

const M: u32 = PAGES_PER_MIB;

/// Copies a VM that came from `ancestor`. `pause` stops whatever changes it.
fn try_copy(
    pager: &mut Pager,
    vm: &Vm,
    ancestor: Option<&NamedTempFile>,
    pause: impl FnOnce() + Send,
) -> Result<NamedTempFile, Error> {
    let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (pages, ancestor) = (vm.map.len() / 4096, ancestor.map(|it| it.reopen().unwrap()));
    let mut writer = Writer::new(
        std::io::BufWriter::new(&file),
        pages.try_into().unwrap(),
        ancestor,
    )?;
    let (copy, mut pause) = (&pager.start_copy(vm.name, true)?, Some(pause));
    thread::scope(|scope| {
        copy.receive(&mut writer, |news| {
            if let Some(pause) = pause.take_if(|_| news == CopyNews::Ready) {
                scope.spawn(move || (pause(), copy.finish()));
            }
        })
    })?;
    drop(writer.finish(b"", b"")?);
    Ok(file)
}

fn restore(name: &'static str, mib: u64, snapshot: &NamedTempFile) -> Vm {
    let mut vm = Vm::new(name, mib);
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_DIRECT)
        .open(snapshot);
    vm.memory.inherit(name, file.unwrap()).unwrap();
    vm
}

/// A snapshot of 128 MiB, of which the first `text_mib` hold text.
fn snapshot_of_text(text_mib: u32) -> NamedTempFile {
    let (vm, mut pager) = (Vm::new("original", 128), spawn_pager(48));
    vm.attach(&mut pager);
    vm.fill(0..text_mib * M, Data::Text(1));
    try_copy(&mut pager, &vm, None, || ()).unwrap()
}

#[track_caller]
fn assert_same(original: &Vm, restored: &Vm, pages: u32) {
    for page in 0..pages {
        let words = |vm: &Vm| {
            vm.words(page)
                .iter()
                .map(|it| it.load(Relaxed))
                .collect::<Vec<_>>()
        };
        assert!(words(original) == words(restored), "page {page} differs");
    }
}

/// Copies a VM while threads write, scan and discard all over its first 96 MiB as fast as they can.
fn copy_under_load(pager: &mut Pager, vm: &Vm, ancestor: Option<&NamedTempFile>) -> NamedTempFile {
    let stop = &AtomicBool::new(false);
    let work = move |seed: u64| {
        let mut rng = fastrand::Rng::with_seed(seed);
        while !stop.load(Relaxed) {
            // Half go to a hot set, whose pages are copied and changed again and again.
            let span = if rng.bool() { 4 * M } else { 95 * M };
            let (page, version) = (rng.u32(..span), rng.u32(..));
            match rng.u8(..64) {
                0 => vm.discard(page..page + 3),
                1 => (page..page + 100).for_each(|page| _ = vm.words(page)[0].load(Relaxed)),
                2..10 => vm.write(page, Data::Noise(version)),
                10..14 => vm.write(page, Data::Zero),
                _ => vm.write(page, Data::Text(version)),
            }
        }
    };
    let file = thread::scope(|scope| {
        let workers = [1, 2].map(|seed| scope.spawn(move || work(seed)));
        let pause = || {
            stop.store(true, Relaxed);
            workers.into_iter().for_each(|it| it.join().unwrap());
        };
        try_copy(pager, vm, ancestor, pause).unwrap()
    });
    let status = pager.status().unwrap();
    assert!(
        status.peak_used_bytes <= 48 * MIB + GRACE_BYTES,
        "{status:#?}"
    );
    assert!(kernel_bytes(pager) <= 48 * MIB + GRACE_BYTES);
    file
}

pub fn a_copy_has_every_change_up_to_the_pause() {
    for has_couriers in [false, true] {
        let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(48));
        if has_couriers {
            use_couriers(&mut pager).unwrap();
        }
        vm.attach(&mut pager);
        vm.fill(0..64 * M, Data::Text(1));
        vm.fill(64 * M..120 * M, Data::Noise(1));
        assert!(pager.status().unwrap().vms[0].spilled_bytes > 0);
        let first = copy_under_load(&mut pager, &vm, None);

        // The second generation has pages in every place, its snapshot included.
        let (child, mut its_pager) = (restore("child", 128, &first), spawn_pager(48));
        child.attach(&mut its_pager);
        let second = copy_under_load(&mut its_pager, &child, Some(&first));
        let restored = [
            restore("first", 128, &first),
            restore("second", 128, &second),
        ];
        let mut roomy = spawn_pager(512);
        restored.iter().for_each(|vm| vm.attach(&mut roomy));
        for pager in [&mut pager, &mut its_pager] {
            pager.set_objectives(Objectives::new(512 * MIB)).unwrap();
        }
        assert_same(&vm, &restored[0], 128 * M);
        assert_same(&child, &restored[1], 128 * M);
        settle(&mut its_pager);
    }
}

pub fn so_has_one_of_a_guest_that_fits() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(512));
    vm.attach(&mut pager);
    vm.fill(0..96 * M, Data::Text(1));
    let huge_bytes = pager.status().unwrap().vms[0].huge_bytes;
    let file = try_copy(&mut pager, &vm, None, || {
        vm.fill(90 * M..100 * M, Data::Text(2));
        vm.discard(M..2 * M);
    });
    let restored = restore("restored", 128, &file.unwrap());
    wait_for(&mut pager, "its huge pages are back", |it| {
        it.vms[0].huge_bytes + 2 * MIB >= huge_bytes
    });
    restored.attach(&mut pager);
    assert_same(&vm, &restored, 128 * M);
}

pub fn pins_are_waited_for() {
    let (vm, mut pager) = (Vm::new("vm", 64), spawn_pager(8));
    vm.attach(&mut pager);
    vm.fill(0..M, Data::Text(1));
    pager.set_objectives(Objectives::new(64 * MIB)).unwrap();
    let pipes = crate::pins::pin(&vm, 10..30);
    // Like a device's, this write goes past write protection.
    let contents: Vec<_> = (0..512)
        .flat_map(|at| Data::Text(2).word(10, at).to_le_bytes())
        .collect();
    let file = try_copy(&mut pager, &vm, None, || {
        vm.memory.ram().write_all_at(&contents, 10 * 4096).unwrap();
        drop(pipes);
    });
    let restored = restore("restored", 64, &file.unwrap());
    restored.attach(&mut pager);
    restored.verify(10..11, Data::Text(2));
    restored.verify(11..M, Data::Text(1));
}

pub fn a_copy_that_is_called_off_or_killed_leaves_the_guest_as_it_was() {
    let vm = Vm::new("vm", 128);
    let mut pager = take_over_with(&vm, 48, Rung::Within, None).unwrap();
    vm.fill(0..96 * M, Data::Text(1));
    let unread = pager.start_copy("vm", true).unwrap();
    assert!(pager.start_copy("vm", true).is_err());
    vm.fill(0..48 * M, Data::Text(2));
    drop(unread);
    try_copy(&mut pager, &vm, None, || ()).unwrap();
    for step in ["capture.begun 1", "capture.batch 40", "capture.finishing 1"] {
        drop(pager);
        pager = take_over_with(&vm, 48, Rung::Within, Some(step.to_owned())).unwrap();
        assert!(try_copy(&mut pager, &vm, None, || ()).is_err(), "{step}");
    }
    drop(pager);
    let mut pager = take_over_with(&vm, 48, Rung::Within, None).unwrap();
    vm.verify(0..48 * M, Data::Text(2));
    vm.fill(48 * M..96 * M, Data::Text(3));
    settle(&mut pager);
}

pub fn a_restored_guest_loses_no_byte_to_kills_and_discards() {
    let vm = restore("vm", 128, &snapshot_of_text(120));
    let mut pager = Some(take_over_with(&vm, 40, Rung::Within, None).unwrap());
    vm.discard(0..97 * M);
    vm.write(100 * M, Data::Text(2));
    storm(&vm, || {
        for first in (101 * M..120 * M).step_by(M as usize) {
            thread::scope(|scope| {
                scope.spawn(|| vm.verify(first..first + M / 2, Data::Text(1)));
                thread::sleep(std::time::Duration::from_micros(u64::from(first) % 3001));
                drop(pager.take());
                pager = Some(take_over_with(&vm, 40, Rung::Within, None).unwrap());
            });
        }
    });
    vm.verify(100 * M..100 * M + 1, Data::Text(2));
    vm.verify(100 * M + 1..120 * M, Data::Text(1));
    vm.verify(120 * M..128 * M, Data::Zero);
    settle(&mut pager.unwrap());
}

pub fn the_working_set_comes_unasked_and_nothing_else_does() {
    let (mut vm, mut pager) = (restore("vm", 128, &snapshot_of_text(96)), spawn_pager(256));
    vm.options.installs_working_set = true;
    vm.attach(&mut pager);
    wait_for(&mut pager, "it has come", |it| {
        it.vms[0].resident_bytes > 4 * MIB
    });
    let usage = settle(&mut pager).vms.remove(0);
    assert_eq!(vm.resident(95 * M..96 * M), M as usize);
    assert!(usage.resident_bytes < 48 * MIB, "{usage:#?}");
    assert_eq!(usage.resident_bytes + usage.snapshot_bytes, 96 * MIB);
}

pub fn clones_hold_their_snapshot_once_even_after_reading_all_of_it() {
    let snapshot = snapshot_of_text(96);
    let file_bytes = snapshot.as_file().metadata().unwrap().len();
    let clones = ["a", "b", "c", "d"].map(|name| restore(name, 128, &snapshot));
    // It has room for the snapshot twice, and not for once each.
    let dram_mib = 2 * file_bytes / MIB + 24;
    let mut pager = spawn_pager(dram_mib);
    clones.iter().for_each(|vm| vm.attach(&mut pager));
    let is_read =
        |it: &bellows_pager::BlockStatus| it.vms[0].shared_bytes * 4 + 40_000 >= file_bytes;
    wait_for(&mut pager, "the snapshot is read", is_read);
    for (vm, version) in clones.iter().zip(2..) {
        vm.fill(0..M, Data::Text(version));
        vm.verify(M..96 * M, Data::Text(1));
    }
    let status = settle(&mut pager);
    let private: u64 = status
        .vms
        .iter()
        .map(|vm| vm.compressed_bytes + vm.spilled_bytes)
        .sum();
    assert!(
        private < file_bytes / 2 && status.rung == Rung::Within,
        "{status:#?}"
    );
    assert!(kernel_bytes(&pager) <= dram_mib * MIB);
    (clones.iter().zip(2..)).for_each(|(vm, version)| vm.verify(0..M, Data::Text(version)));
    clones.iter().for_each(|vm| pager.detach(vm.name).unwrap());
    assert!(pager_files(&pager, "bellows-snapshot").is_empty());
}

pub fn a_clone_gets_only_what_it_touches_but_for_a_run() {
    let snapshot = snapshot_of_text(32);
    let clones = ["a", "b"].map(|name| restore(name, 128, &snapshot));
    let mut pager = spawn_pager(256);
    clones.iter().for_each(|vm| vm.attach(&mut pager));
    settle(&mut pager);
    for first in (0..8 * M).step_by(4) {
        clones[0].verify(first..first + 2, Data::Text(1));
    }
    assert_eq!(clones[0].resident(0..32 * M), 4 * M as usize);
    clones[1].verify(0..8 * M, Data::Text(1));
    let faults: u64 = settle(&mut pager).vms[1].fault_latency.buckets.iter().sum();
    assert!(faults < u64::from(M), "{faults}");
    assert!(clones[1].resident(0..32 * M) <= 8 * M as usize + 64);
}

pub fn a_snapshot_that_is_changed_or_cut_under_its_guest_gives_no_wrong_byte() {
    let snapshot = snapshot_of_text(96);
    let whole = std::fs::read(&snapshot).unwrap();
    let [waits, fails] =
        ["waits", "fails"].map(|name| &*Box::leak(Box::new(restore(name, 128, &snapshot))));
    // With no DRAM to spare, nothing is read ahead.
    let mut objectives = Objectives::new(64 * MIB);
    objectives.keep_unused_bytes = 60 * MIB;
    let [mut first, mut second] = [waits, fails].map(|vm| {
        let mut pager = spawn_pager(64);
        pager.set_objectives(objectives).unwrap();
        vm.attach(&mut pager);
        pager
    });
    snapshot.as_file().set_len(100).unwrap();
    let reader = thread::spawn(|| waits.verify(0..M, Data::Text(1)));
    let status = wait_for(&mut first, "it is blocked", |it| {
        it.vms[0].blocked.is_some()
    });
    assert!(
        status.vms[0]
            .blocked
            .as_ref()
            .unwrap()
            .contains("cut short")
    );
    snapshot.as_file().write_all_at(&whole, 0).unwrap();
    reader.join().unwrap();

    snapshot
        .as_file()
        .write_all_at(&vec![1; whole.len() / 2], 12)
        .unwrap();
    let reader = thread::spawn(|| fails.words(0)[0].load(Relaxed));
    let status = wait_for(&mut second, "it fails", |it| it.vms[0].failure.is_some());
    assert!(status.vms[0].failure.as_ref().unwrap().contains("snapshot"));
    assert!(!reader.is_finished());
}
