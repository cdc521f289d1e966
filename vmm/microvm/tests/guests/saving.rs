//! Guests that are saved, and go on in the same VMM and in another.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use bellows_microvm::{Config, Control, Disk};

use crate::rig::{Vm, code, pvh};
use crate::subject::{Subject, contents, memfd};

const GENERATION_ID: u64 = 0xd_fff0;
const COUNTER: u64 = 0x30_0000;

fn counting() -> Vec<u8> {
    pvh(code!(32: "2: inc dword ptr [0x300000]" "jmp 2b"))
}

/// Saves `from`, and gives a second VMM its state and, once that is ready, its RAM.
fn copy_with(
    from: &mut Subject,
    is_copy: bool,
    adjust: impl FnOnce(&mut Config, &File),
) -> Subject {
    let state = from.save().unwrap();
    let mut to = Subject::restored(&counting(), &state, is_copy, adjust).unwrap();
    to.wanted = from.wanted;
    to.console.clone_from(&from.console);
    to.until("answer", |it| it.vm.control.has_answered());
    assert_eq!(to.vm.ram.metadata().unwrap().blocks(), 0);
    to.write(0, &contents(&from.vm.ram));
    to
}

fn copy(from: &mut Subject, is_copy: bool) -> Subject {
    copy_with(from, is_copy, |_, _| ())
}

fn count_on(subject: &mut Subject, address: u64) {
    let before = subject.word(address);
    subject.run_until("counting", |it| it.word(address).wrapping_sub(before) > 2);
}

pub fn a_bare_guest_goes_on_in_both_vmms() {
    const BALLOON: u64 = 8 << 20;
    let (mut disk, mut rng) = (
        tempfile::NamedTempFile::new().unwrap(),
        fastrand::Rng::with_seed(1),
    );
    let mut image = vec![0; 1 << 20];
    rng.fill(&mut image);
    disk.write_all(&image).unwrap();
    let adjust = |config: &mut Config, _: &File| {
        let (path, read_only) = (disk.path().to_owned(), true);
        config.disks = vec![Disk { path, read_only }];
        config.cmdline = "fill:size=4M wait load:size=24M run:access=uniform,writes=50,seconds=1 \
                          wait load:size=4M sleep:seconds=1 verify wait"
            .to_owned();
    };
    let waits = |count| move |it: &mut Subject| it.text().matches(": waiting").count() == count;
    let kernel = std::fs::read(bellows_images::bare_image().unwrap()).unwrap();
    let mut guest = Subject::new(Vm::start_with(&kernel, adjust).unwrap());
    guest.wanted.balloon_bytes = BALLOON;
    guest.run_until("balloon", |it| {
        it.status.balloon_bytes == BALLOON && waits(1)(it)
    });
    guest.vm.serial.write_all(b"\n").unwrap();
    guest.run_until("input", |it| it.text().contains("done step=wait"));
    // The moves fall into the disk's requests and then into the writes.
    for _ in 0..8 {
        guest = copy_with(&mut guest, false, adjust);
        assert_eq!(guest.status.balloon_bytes, BALLOON);
        guest.run_until("start", |it| it.status.running);
        guest.idle(rng.u64(..8));
    }
    guest.run_until("second wait", waits(2));
    let twin = copy_with(&mut guest, true, adjust);
    for mut guest in [guest, twin] {
        guest.wanted.balloon_bytes = 0;
        guest.vm.serial.write_all(b"\n").unwrap();
        guest.run_until("deflation", |it| {
            it.status.balloon_bytes == 0 && waits(3)(it)
        });
        guest.until("statistics", |it| it.status.available_bytes > Some(0));
        guest.vm.serial.write_all(b"\n").unwrap();
        guest.until("end", |it| it.text().contains("bellows-guest: exit 0"));
        assert!(guest.text().contains(": intact"), "{}", guest.text());
    }
}

pub fn ram_stands_still_while_frozen() {
    let kernel = std::fs::read(bellows_images::bare_image().unwrap()).unwrap();
    let cmdline = "fill:size=8M run:access=uniform,writes=100,seconds=2 verify";
    let vm = Vm::start_with(&kernel, |config, _| config.cmdline = cmdline.to_owned());
    let mut guest = Subject::new(vm.unwrap());
    guest.wanted.balloon_bytes = 40 << 20;
    guest.run_until("fill", |it| it.text().contains("done step=fill"));
    guest.save().unwrap();
    let frozen = contents(&guest.vm.ram);
    guest.wanted.balloon_bytes = 4 << 20;
    guest.vm.control.press_power_button();
    guest.vm.serial.write_all(b"typed").unwrap();
    // A balloon at work would ask for statistics in this time.
    guest.idle(1100);
    guest.save().unwrap();
    assert!(!guest.status.running && contents(&guest.vm.ram) == frozen);
    guest.run_until("end", |it| it.text().contains("bellows-guest: exit 0"));
}

pub fn two_vcpus_lose_and_repeat_no_instruction() {
    // The first starts the second, and prints a count that it keeps in the port's scratch register.
    let first = pvh(code!(32:
        "mov dword ptr [0xfee000f0], 0x1ff" "mov dword ptr [0xfee00310], 0x1000000"
        "mov dword ptr [0xfee00300], 0x4500" "mov dword ptr [0xfee00300], 0x4620"
        "2: mov dx, 0x3ff" "in al, dx" "inc al" "out dx, al" "mov dx, 0x3f8" "out dx, al" "jmp 2b"
    ));
    // It counts in a register and in memory, and powers off if they differ.
    let second = code!(16:
        "xor eax, eax" "2: inc eax" "inc dword ptr [0x7000]" "cmp eax, [0x7000]" "je 2b"
    );
    let mut guest = Subject::new(Vm::start(&first));
    guest.write(0x2_0000, second);
    for _ in 0..8 {
        let printed = guest.console.len();
        count_on(&mut guest, 0x7000);
        guest.until("output", |it| it.console.len() > printed);
        guest = copy(&mut guest, false);
    }
    let wrong = (guest.console.windows(2)).position(|pair| pair[0].wrapping_add(1) != pair[1]);
    assert_eq!(wrong, None);
}

pub fn a_port_read_under_way_is_not_lost() {
    // Sends bytes to itself through the serial port's loopback, and powers off if one is missing.
    let kernel = pvh(code!(32:
        "mov dx, 0x3fc" "mov al, 0x10" "out dx, al" "mov dx, 0x3f8"
        "2: inc dword ptr [0x300000]" "mov al, 7" "out dx, al" "in al, dx" "cmp al, 7" "je 2b"
    ));
    let small = |_: &mut Config, ram: &File| ram.set_len(4 << 20).unwrap();
    let mut guest = Subject::new(Vm::start_with(&kernel, small).unwrap());
    for _ in 0..30 {
        count_on(&mut guest, COUNTER);
        guest = copy_with(&mut guest, false, small);
    }
}

pub fn registers_and_time_go_on() {
    // Sets registers, and then keeps copying them to memory.
    let kernel = pvh(code!(32:
        "mov eax, 0x600" "mov cr4, eax"
        "mov dword ptr [0x300100], 11" "movups xmm3, [0x300100]"
        "mov eax, 22" "mov dr2, eax"
        "xor edx, edx" "mov ecx, 0x175" "mov eax, 33" "wrmsr"
        "mov ecx, 0x4b564d01" "mov eax, 0x301001" "wrmsr"
        "mov dx, 0xcf8" "mov eax, 44" "out dx, eax"
        "2: movups [0x300010], xmm3"
        "mov eax, dr2" "mov [0x300020], eax"
        "mov ecx, 0x175" "rdmsr" "mov [0x300030], eax"
        "mov dx, 0xcf8" "in eax, dx" "mov [0x300040], eax"
        "mov ecx, 0x2ff" "rdmsr" "mov [0x300050], eax"
        "rdtsc" "mov [0x300060], eax" "mov [0x300064], edx"
        "inc dword ptr [0x300000]" "jmp 2b"
    ));
    // The TSC, and the nanoseconds that KVM last put in kvmclock's record.
    let clocks = |it: &Subject| [0x30_0060, 0x30_1010].map(|at| u64::from_le_bytes(it.read(at)));
    let mut guest = Subject::new(Vm::start(&kernel));
    count_on(&mut guest, COUNTER);
    guest.idle(1200);
    let mut twin = copy(&mut guest, false);
    let [tsc, _] = clocks(&twin);
    twin.write(0x30_0010, &[0; 0x50]);
    count_on(&mut twin, COUNTER);
    twin.save().unwrap();
    let values = [1, 2, 3, 4, 5].map(|index| twin.word(COUNTER + index * 0x10));
    assert_eq!(values, [11, 22, 33, 44, 0x806]);
    let [later_tsc, ns] = clocks(&twin);
    assert!(
        later_tsc > tsc && ns > 1_200_000_000,
        "{tsc} {later_tsc} {ns}"
    );
}

pub fn only_a_copy_gets_a_new_generation_id() {
    const PENDING: u64 = 0x30_0004;
    // Sends interrupt 1 to vector 0x40, and keeps noting whether that is pending.
    let kernel = pvh(code!(32:
        "mov dword ptr [0xfee000f0], 0x1ff"
        "mov dword ptr [0xfec00000], 0x12" "mov dword ptr [0xfec00010], 0x40"
        "2: mov eax, [0xfee00220]" "mov [0x300004], eax" "inc dword ptr [0x300000]" "jmp 2b"
    ));
    let seen = |mut guest: Subject| {
        count_on(&mut guest, COUNTER);
        (guest.read::<16>(GENERATION_ID), guest.word(PENDING))
    };
    let mut guest = Subject::new(Vm::start(&kernel));
    count_on(&mut guest, COUNTER);
    let (moved, copied) = (copy(&mut guest, false), copy(&mut guest, true));
    // A copy that is moved before it has run is still a copy.
    let both = copy(&mut copy(&mut guest, true), false);
    let other = Subject::new(Vm::start(&kernel));
    let [guest, moved, copied, both, other] = [guest, moved, copied, both, other].map(seen);
    assert_eq!(moved, guest);
    assert_eq!([guest.1, copied.1, both.1, other.1], [0, 1, 1, 0]);
    let ids = std::collections::BTreeSet::from([guest.0, copied.0, both.0, other.0, [0; 16]]);
    assert_eq!(ids.len(), 5);
}

pub fn a_restored_guest_reboots_into_its_kernel() {
    let kernel = pvh(code!(32:
        "2: inc dword ptr [0x300008]" "cmp byte ptr [0x300004], 0" "je 2b" "ud2"
    ));
    let mut guest = Subject::new(Vm::start(&kernel));
    count_on(&mut guest, 0x30_0008);
    let mut twin = copy(&mut guest, false);
    twin.write(0x30_0004, &[1]);
    count_on(&mut twin, COUNTER);
    twin.until("reboot", |it| it.status.reboots == 1);
    assert_ne!(twin.read::<16>(GENERATION_ID), guest.read(GENERATION_ID));
    count_on(&mut copy(&mut twin, false), COUNTER);
}

pub fn a_save_that_cannot_be_made_says_why() {
    let cause = |guest: &mut Subject| guest.save().unwrap_err().to_string();
    let mut guest = Subject::new(Vm::start(&pvh(code!(32:))));
    assert_eq!(cause(&mut guest), "the guest has not been booted yet");
    guest.run_until("power-off", |it| it.status.powered_off);
    assert_eq!(cause(&mut guest), "the guest has powered off");

    // This one spends nearly all its time between boots.
    let mut guest = Subject::new(Vm::start(&pvh(code!(32: "ud2"))));
    let refusal = (0..200).find_map(|_| {
        let reboots = guest.status.reboots;
        guest.run_until("reboot", |it| it.status.reboots > reboots);
        guest.save().err()
    });
    assert_eq!(refusal.unwrap().to_string(), "the guest is rebooting");

    let mut guest = Subject::new(Vm::start(&counting()));
    count_on(&mut guest, COUNTER);
    let error = guest.vm.control.save(memfd(b"old").as_fd()).unwrap_err();
    assert!(error.to_string().contains("holds 3 bytes"), "{error}");
    let file = tempfile::NamedTempFile::new().unwrap();
    let read_only = File::open(file.path()).unwrap();
    guest.wanted.running = false;
    guest.vm.control.save(read_only.as_fd()).unwrap();
    guest.until("outcome", |it| it.vm.control.saved().is_some());
    let error = guest.vm.control.saved().unwrap().unwrap_err();
    assert!(
        error.to_string().contains("cannot write the state"),
        "{error}"
    );
    count_on(&mut guest, COUNTER);
}

pub fn resuming_calls_off_a_save_that_waits_for_a_stuck_vcpu() {
    // Nobody reads the serial port, so the vCPU ends up waiting in a write.
    let mut vm = Vm::start(&pvh(code!(32: "mov dx, 0x3f8" "2: out dx, al" "jmp 2b")));
    vm.steer(true, |status| status.running).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(500));
    vm.control.save(memfd(&[]).as_fd()).unwrap();
    let running = bellows_microvm::Wanted {
        running: true,
        balloon_bytes: 0,
    };
    let outcome = (0..30_000).find_map(|_| {
        vm.control.poll(running).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1));
        vm.control.saved()
    });
    assert!(
        outcome
            .unwrap()
            .unwrap_err()
            .to_string()
            .contains("resumed")
    );
}

pub fn a_new_handle_ignores_the_old_ones_save() {
    let mut guest = Subject::new(Vm::start(&counting()));
    count_on(&mut guest, COUNTER);
    let file = tempfile::NamedTempFile::new().unwrap();
    let doomed = File::open(file.path()).unwrap();
    guest.vm.control.save(doomed.as_fd()).unwrap();
    guest.vm.control = Control::new(guest.vm.control.as_fd().try_clone_to_owned().unwrap());
    assert!(guest.vm.control.saved().is_none());
    count_on(&mut copy(&mut guest, false), COUNTER);

    // This one has heard nothing when it is asked to save.
    guest.idle(50);
    guest.vm.control.listen().unwrap();
    guest.vm.control = Control::new(guest.vm.control.as_fd().try_clone_to_owned().unwrap());
    count_on(&mut copy(&mut guest, false), COUNTER);
}
