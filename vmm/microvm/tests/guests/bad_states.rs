//! States that are damaged, or meant for another machine.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bellows_microvm::{Config, Disk, Saved, Wanted};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::rig::Vm;
use crate::subject::{Subject, memfd};

const HEADER_BYTES: usize = 20;

fn disk_of(bytes: u64) -> NamedTempFile {
    let disk = NamedTempFile::new().unwrap();
    disk.as_file().set_len(bytes).unwrap();
    disk
}

fn plug(config: &mut Config, path: &Path) {
    let (path, read_only) = (path.to_owned(), false);
    config.disks = vec![Disk { path, read_only }];
}

/// The state of a bare guest that has started its balloon and its disk.
fn good_state(disk: &Path) -> Vec<u8> {
    let kernel = std::fs::read(bellows_images::bare_image().unwrap()).unwrap();
    let vm = Vm::start_with(&kernel, |config, _| {
        plug(config, disk);
        config.cmdline = "load:size=1M wait".to_owned();
    });
    let mut guest = Subject::new(vm.unwrap());
    guest.run_until("wait", |it| it.text().contains(": waiting"));
    guest.save().unwrap()
}

/// Changes the body, and makes the header match it.
fn edited(state: &[u8], edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    let mut body = serde_json::from_slice(&state[HEADER_BYTES..]).unwrap();
    edit(&mut body);
    let body = serde_json::to_vec(&body).unwrap();
    let words = [body.len().try_into().unwrap(), crc32fast::hash(&body)];
    [
        &state[..12],
        words.map(u32::to_le_bytes).as_flattened(),
        &body,
    ]
    .concat()
}

/// Flips a bit of a CPUID leaf, whose bytes are its function, index, flags and four registers.
fn flip_cpuid(body: &mut Value, function: u8, byte: usize, bit: u8) {
    let mut leaves = body["vcpus"][1]["cpuid"].as_array_mut().unwrap().iter_mut();
    let leaf = leaves
        .find(|leaf| leaf[0] == function && leaf[3] == 0)
        .unwrap();
    leaf[byte] = json!(leaf[byte].as_u64().unwrap() ^ 1 << bit);
}

pub fn a_state_that_does_not_fit_is_refused_before_ready() {
    let (disk, larger) = (disk_of(1 << 20), disk_of(2 << 20));
    let good = good_state(disk.path());
    assert!(!String::from_utf8_lossy(&good[HEADER_BYTES..]).contains('/'));
    let refused = |state: File, adjust: &dyn Fn(&mut Config, &File), expected: &str| {
        let (state, is_copy) = (state.into(), false);
        let started = Vm::launch(&[], Some(Saved { state, is_copy }), |config, ram| {
            plug(config, disk.path());
            adjust(config, ram);
        });
        let words = started.err().expect(expected).to_string();
        assert!(
            words.starts_with("exit status: 1: cannot restore"),
            "{words}"
        );
        assert!(words.contains(expected), "{expected}: {words}");
        assert_eq!(words.lines().count(), 1, "{words}");
    };
    let machine =
        |adjust: &dyn Fn(&mut Config, &File), expected| refused(memfd(&good), adjust, expected);
    machine(&|it, _| it.cpus = 1, "2 vCPUs, and this VM has 1");
    machine(
        &|_, ram| ram.set_len(32 << 20).unwrap(),
        "67108864 bytes of RAM",
    );
    machine(&|it, _| it.disks.clear(), "1 disks, and this VM has 0");
    machine(&|it, _| plug(it, larger.path()), "disk0 had 1048576 bytes");
    machine(&|it, _| it.disks[0].read_only = true, "disk0 was writable");

    let file = |state: &[u8], expected| refused(memfd(state), &|_, _| (), expected);
    let with_byte = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    file(&[], "cut short");
    file(&good[..good.len() - 1], "cut short");
    file(&[&good[..], b" "].concat(), "damaged");
    file(&with_byte(0, b'x'), "damaged");
    file(&with_byte(1000, b'x'), "damaged");
    file(&with_byte(8, 2), "has version 2");
    let huge = memfd(&good);
    huge.set_len(1 << 40).unwrap();
    refused(huge, &|_, _| (), "the limit is 16 MiB");

    file(&edited(&good, |it| flip_cpuid(it, 0, 16, 0)), "vendor");
    file(&edited(&good, |it| flip_cpuid(it, 1, 20, 5)), "lacks: vmx");
    for (place, value, expected) in [
        ("/shape/has_card", json!(true), "1 network cards"),
        ("/vcpus", json!([]), "it has 0 vCPUs"),
        ("/vcpus/0/tsc_khz", json!(0), "TSC ran at 0 kHz"),
        (
            "/vcpus/0/mp_state",
            json!([99, 0, 0, 0]),
            "KVM_SET_MP_STATE",
        ),
        (
            "/vcpus/0/msrs/0",
            json!([0x11, 4096]),
            "MSR 0x11 is no part",
        ),
        (
            "/vcpus/0/msrs/0",
            json!([0x2ff, 0xffff]),
            "0xffff for MSR 0x2ff",
        ),
        (
            "/devices/ports/serial/in_buffer",
            json!(vec![0; 65]),
            "65 bytes",
        ),
        ("/devices/virtio", json!([]), "0 virtio devices"),
        (
            "/devices/virtio/3/live_queues/0/0/used",
            json!(1u64 << 40),
            "block device",
        ),
    ] {
        file(
            &edited(&good, |it| *it.pointer_mut(place).unwrap() = value),
            expected,
        );
    }
}

/// Walks down to any part of the state, and changes that.
fn mutate(value: &mut Value, rng: &mut fastrand::Rng) {
    match value {
        Value::Object(fields) => {
            let index = rng.usize(..fields.len());
            mutate(fields.values_mut().nth(index).unwrap(), rng);
        }
        Value::Array(items) if items.is_empty() => items.push(json!(1)),
        Value::Array(items) => {
            let index = rng.usize(..items.len());
            match rng.u8(..12) {
                0 => items.truncate(index),
                1 => items.push(items[index].clone()),
                _ => mutate(&mut items[index], rng),
            }
        }
        Value::Bool(flag) => *flag = !*flag,
        _ => *value = json!(rng.u64(..) >> [0, 32, 48, 56, 56, 56, 62][rng.usize(..7)]),
    }
}

pub fn mutated_states_are_refused_or_run_and_never_panic() {
    let disk = disk_of(1 << 20);
    let good = good_state(disk.path());
    let (mut refused, mut ran) = (0, 0);
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let part = ["/vcpus/0", "/devices/virtio/0", "/devices/virtio/3", ""][rng.usize(..4)];
        let state = edited(&good, |it| mutate(it.pointer_mut(part).unwrap(), &mut rng));
        let guest = Subject::restored(&[], &state, true, |it, _| plug(it, disk.path()));
        refused += usize::from(guest.is_err());
        let outcome = guest.and_then(|Subject { mut vm, .. }| {
            vm.control.poll(Wanted::default())?;
            assert_eq!(vm.ram.metadata().unwrap().blocks(), 0, "seed {seed}");
            ran += 1;
            vm.steer(true, |it| it.running || it.reboots > 0 || it.powered_off)
        });
        if let Err(words) = outcome.map_err(|error| error.to_string()) {
            let is_orderly = words.starts_with("exit status: 1:") && !words.contains("panicked");
            assert!(is_orderly, "seed {seed}: {words}");
        }
    }
    assert!(refused > 20 && ran > 20, "{refused} refused, {ran} ran");
}
