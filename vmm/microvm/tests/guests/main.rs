//! The VMM's process against tiny guests, which run on any `/dev/kvm`.

mod bad_states;
mod rig;
mod saving;
mod subject;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::ExitCode;
use std::time::Duration;

use bellows_microvm::{Config, Disk, Net};
use libtest_mimic::{Arguments, Completion, Trial};
use rig::{Vm, code, elf, pvh};

macro_rules! named {
    ($($test:path),* $(,)?) => { [$((stringify!($test), $test as fn())),*] };
}

fn main() -> ExitCode {
    if std::env::args_os().next().unwrap() == bellows_microvm::PROCESS_NAME {
        return bellows_microvm::main();
    }
    let obstacle = Vm::start_with(&[], |_, _| ()).err().map(|e| e.to_string());
    if let Some(reason) = &obstacle {
        let is_the_hosts = ["/dev/kvm", "userfaultfd is denied"].map(|it| reason.contains(it));
        assert!(is_the_hosts.contains(&true), "{reason}");
    }
    let trials = named![
        ram_is_untouched_until_the_guest_runs_and_kept_until_it_quits,
        an_elf_kernel_without_pvh_starts_in_long_mode,
        ram_beyond_3_gib_continues_at_4_gib,
        each_kind_of_reset_reboots_on_empty_ram,
        a_paused_guest_stands_still,
        control_is_answered_while_a_vcpu_is_stuck,
        stray_port_and_mmio_accesses_are_harmless,
        what_cannot_boot_is_refused_in_one_line,
        saving::a_bare_guest_goes_on_in_both_vmms,
        saving::ram_stands_still_while_frozen,
        saving::two_vcpus_lose_and_repeat_no_instruction,
        saving::a_port_read_under_way_is_not_lost,
        saving::registers_and_time_go_on,
        saving::only_a_copy_gets_a_new_generation_id,
        saving::a_restored_guest_reboots_into_its_kernel,
        saving::a_save_that_cannot_be_made_says_why,
        saving::resuming_calls_off_a_save_that_waits_for_a_stuck_vcpu,
        saving::a_new_handle_ignores_the_old_ones_save,
        bad_states::a_state_that_does_not_fit_is_refused_before_ready,
        bad_states::mutated_states_are_refused_or_run_and_never_panic,
    ]
    .map(|(name, test)| {
        let skip = obstacle.clone().map(Completion::ignored_with);
        Trial::ignorable_test(name, move || {
            Ok(skip.unwrap_or_else(|| {
                test();
                Completion::Completed
            }))
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn word_at(vm: &Vm, offset: u64) -> u64 {
    let mut bytes = [0; 8];
    vm.ram.read_exact_at(&mut bytes, offset).unwrap();
    u64::from_le_bytes(bytes)
}

fn ram_is_untouched_until_the_guest_runs_and_kept_until_it_quits() {
    // Prints the start of the command line.
    let mut vm = Vm::start(&pvh(code!(32:
        "mov esi, [ebx + 24]" "mov ecx, 5" "mov dx, 0x3f8" "rep outsb"
    )));
    vm.steer(false, |_| true).unwrap();
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(vm.ram.metadata().unwrap().blocks(), 0);
    vm.run_to_power_off().unwrap();
    assert_eq!(&vm.read_serial(), b"hello");
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", vm.child.id())).unwrap();
    assert_eq!(read("comm"), "bellows-vmm\n");
    assert!(read("status").contains("Seccomp:\t2"));
    assert_eq!(read("maps").matches("/memfd:ram").count(), 1);
    assert_ne!(vm.ram.metadata().unwrap().blocks(), 0);
    vm.control.quit();
    assert!(vm.child.wait().unwrap().success());
}

fn an_elf_kernel_without_pvh_starts_in_long_mode() {
    let mut vm = Vm::start(&elf(code!(64:
        "mov r8d, [rsi + 0x228]" "mov rsi, r8" "mov ecx, 5" "mov dx, 0x3f8" "rep outsb"
    )));
    vm.run_to_power_off().unwrap();
    assert_eq!(&vm.read_serial(), b"hello");
}

fn ram_beyond_3_gib_continues_at_4_gib() {
    // Points the page at 2 MiB to 4 GiB, and writes there.
    let kernel = elf(code!(64:
        "mov rbx, cr3" "mov rax, 0x100000083" "mov [rbx + 0x2008], rax" "mov cr3, rbx"
        "mov qword ptr [0x200000], 77"
    ));
    let mut vm = Vm::start_with(&kernel, |_, ram| ram.set_len(4 << 30).unwrap()).unwrap();
    vm.run_to_power_off().unwrap();
    assert_eq!(word_at(&vm, 3 << 30), 77);
}

fn each_kind_of_reset_reboots_on_empty_ram() {
    // Prints a byte of memory, and then sets it.
    let prologue = code!(32:
        "mov al, [0x300000]" "mov dx, 0x3f8" "out dx, al" "mov byte ptr [0x300000], 1" "jmp 9f"
    );
    for reset in [
        code!(32: "mov dx, 0x600" "mov al, 1" "out dx, al"),
        code!(32: "mov al, 0xfe" "out 0x64, al"),
        code!(32: "ud2"),
    ] {
        let mut vm = Vm::start(&pvh(&[prologue, reset].concat()));
        vm.steer(true, |status| status.reboots >= 3).unwrap();
        assert_eq!(vm.read_serial(), [0; 3]);
    }
}

fn a_paused_guest_stands_still() {
    let mut vm = Vm::start(&pvh(code!(32: "2: inc dword ptr [0x300000]" "jmp 2b")));
    let mut count = 0;
    for _ in 0..3 {
        vm.steer(true, |status| status.running).unwrap();
        let moved = (0..30_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            word_at(&vm, 0x30_0000) != count
        });
        assert!(moved);
        vm.steer(false, |status| !status.running).unwrap();
        count = word_at(&vm, 0x30_0000);
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(word_at(&vm, 0x30_0000), count);
    }
}

fn control_is_answered_while_a_vcpu_is_stuck() {
    // Nobody reads the serial port, so the vCPU ends up waiting in a write.
    let mut vm = Vm::start(&pvh(code!(32: "mov dx, 0x3f8" "2: out dx, al" "jmp 2b")));
    vm.steer(true, |status| status.running).unwrap();
    std::thread::sleep(Duration::from_millis(300));
    vm.steer(false, |_| true).unwrap();
    vm.control.quit();
    assert!(vm.child.wait().unwrap().success());
}

fn stray_port_and_mmio_accesses_are_harmless() {
    let mut vm = Vm::start(&pvh(code!(32:
        "xor edx, edx"
        "2: in al, dx" "in eax, dx" "mov eax, -1" "out dx, al" "out dx, eax"
        "inc edx" "cmp edx, 0x1000" "jne 2b"
        "mov esi, 0xcffffff0"
        "3: mov al, [esi]" "mov eax, [esi]" "mov dword ptr [esi], -1" "mov word ptr [esi], si"
        "inc esi" "cmp esi, 0xd0003010" "jne 3b"
    )));
    assert_eq!(vm.run_to_power_off().unwrap().reboots, 0);
}

fn what_cannot_boot_is_refused_in_one_line() {
    let refused = |kernel: &[u8], adjust: &dyn Fn(&mut Config), expected: &str| {
        let started = Vm::start_with(kernel, |config, _| adjust(config));
        let error = started.and_then(|mut vm| vm.run_to_power_off());
        let words = format!("{:#}", error.unwrap_err());
        assert!(words.contains(expected), "{words}");
        assert_eq!(words.lines().count(), 1, "{words}");
    };
    let good = pvh(code!(32:));
    let disks = |config: &mut Config, count| {
        let disk = |_| Disk {
            path: config.kernel.clone(),
            read_only: false,
        };
        config.disks = (0..count).map(disk).collect();
    };
    let large_initrd = |config: &mut Config| {
        let path = config.initrd.insert(config.kernel.with_file_name("initrd"));
        File::create(path).unwrap().set_len(64 << 20).unwrap();
    };
    let missing_tap = |config: &mut Config| {
        let (tap, mac) = ("bellows-absent".to_owned(), [2; 6]);
        config.net = Some(Net { tap, mac });
    };
    refused(b"text", &|_| (), "neither a bzImage nor an ELF file");
    refused(&good[..good.len() - 1], &|_| (), "cut short");
    refused(&good[..70], &|_| (), "damaged");
    refused(&good, &|it| it.kernel.push("absent"), "cannot use kernel");
    refused(&good, &large_initrd, "it takes 64 MiB");
    refused(&good, &|it| it.cmdline = "x".repeat(2048), "2048 bytes");
    refused(&good, &|it| it.cpus = 256, "not 256");
    refused(&good, &|it| disks(it, 16), "up to 15 disks, not 16");
    refused(&good, &|it| disks(it, 2), "locked");
    refused(&good, &missing_tap, "bellows-absent");
}
