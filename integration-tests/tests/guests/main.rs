//! Boots guests under `bellows`. Each test also holds its VM to the DRAM plus the grace throughout.

mod devices;
mod disk;
mod failures;
mod kvm;
mod ladder;
mod lifecycle;
mod linux;
mod settings;
mod swap;
mod tap;

use std::process::ExitCode;

use bellows_integration_tests::Vmm::{Builtin, CloudHypervisor, Qemu};
use bellows_integration_tests::{MIB, Suite, Test};

const MEMORY: u64 = 1024 * MIB;
const DRAM: u64 = 256 * MIB;
const SMALL_DRAM: u64 = 64 * MIB;

macro_rules! tests {
    ($($test:path,)*) => { &[$((stringify!($test), $test),)*] };
}

const KVM: &[Test] = tests![kvm::linux_lives_within_its_cgroup,];

const SETTINGS: &[Test] = tests![
    settings::without_a_cgroup_only_writes_are_tracked_and_nothing_is_swapped,
    settings::huge_shared_pages_break_neither_data_nor_limit,
];

const LINUX: &[Test] = tests![
    linux::redis_keeps_its_digest_after_postgres_displaces_it,
    linux::the_balloon_reclaims_incompressible_page_cache,
    linux::a_compressed_guest_reboots,
    linux::the_demo_succeeds,
    devices::a_disk_path_may_have_a_comma_and_a_space,
    devices::two_vcpus_use_memory_above_4_gib,
    devices::a_tap_carries_pings_while_the_guest_is_paged,
];

const BARE: &[Test] = tests![
    ladder::memory_above_4_gib_is_paged,
    ladder::a_guest_that_fits_has_nothing_compressed,
    ladder::compressible_data_is_compressed_no_more_than_needed,
    ladder::the_balloon_answers_a_fault_and_deflates_after_it,
    ladder::incompressible_memory_spills_without_a_balloon,
    ladder::a_hot_set_that_is_only_read_survives_a_scan,
    lifecycle::a_compressed_guest_reboots,
    lifecycle::a_failing_spill_file_pauses_the_vm_until_it_works,
    lifecycle::ctrl_c_leaves_nothing_behind,
    lifecycle::the_demo_succeeds,
    failures::a_killed_vmm_is_one_line_and_a_failure,
    failures::a_damaged_arena_stops_the_vm,
    failures::a_killed_pager_is_replaced,
];

/// The longest tests come first, so that none is left to run alone at the end.
fn main() -> ExitCode {
    Suite::default()
        .in_lab(&[Builtin, CloudHypervisor], KVM)
        .direct(&[Builtin, CloudHypervisor], KVM)
        .direct(&[Qemu, Builtin, CloudHypervisor], LINUX)
        .in_lab(&[Builtin], SETTINGS)
        .direct(&[Qemu, Builtin, CloudHypervisor], BARE)
        .run()
}
