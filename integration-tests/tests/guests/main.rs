//! Boots guests under `bellows`. Each test also holds its VM to the DRAM plus the grace throughout.

mod blocks;
mod devices;
mod disk;
mod failures;
mod kvm;
mod ladder;
mod libvirt;
mod lifecycle;
mod linux;
mod monitoring;
mod neighbours;
mod nomad;
mod objectives;
mod restarts;
mod selling;
mod settings;
mod sizing;
mod swap;
mod tap;
mod tenants;
mod vmm;
mod wrapping;

use std::fs;
use std::process::ExitCode;

use bellows_integration_tests::Vmm::{Builtin, CloudHypervisor, Qemu};
use bellows_integration_tests::{MIB, Suite, Test, Vmm};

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
    linux::each_format_keeps_a_guest_intact,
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
    restarts::vms_run_on_without_the_daemon_and_are_adopted,
    lifecycle::a_guest_reboots_while_inflated,
];

const DAEMON_LINUX: &[Test] =
    tests![tenants::each_gets_what_it_bought_and_together_they_hold_thrice_the_host,];

const DAEMON_BARE: &[Test] = tests![
    objectives::a_vm_follows_its_dram_down_and_up,
    objectives::keep_unused_compresses_and_never_faults,
    objectives::min_uncompressed_raises_a_fault_and_the_balloon,
    objectives::the_ring_is_fair_and_keeps_to_its_budget,
    sizing::advice_is_the_hot_set_and_the_rest_compressed,
    sizing::the_host_takes_cold_dram_and_returns_it,
    blocks::vms_in_one_block_share_its_limit,
    blocks::the_implicit_block_shrinks_when_dram_is_sold,
    failures::a_pager_that_keeps_crashing_leaves_its_vm_paused,
    restarts::a_daemon_killed_in_mid_request_leaves_no_stray_vm,
    restarts::running_vms_move_to_a_new_pager_program,
    neighbours::a_guest_that_thrashes_and_lies_changes_nothing_next_door,
    neighbours::a_spill_disk_that_fails_pauses_only_the_vm_that_needs_it,
    selling::a_vm_pauses_resumes_and_leaves_nothing,
    selling::a_refused_vm_changes_nothing,
    selling::racing_buyers_get_exactly_16384_blocks,
    monitoring::every_query_of_the_dashboard_has_data,
    monitoring::the_alert_rules_pass_their_tests,
];

const MANAGED: &[Test] = tests![
    libvirt::a_domain_lives_its_whole_life_within_its_dram,
    nomad::vms_are_placed_by_the_dram_that_they_buy,
];

const COPIED: &[Test] = tests![wrapping::a_copy_of_a_compressed_vm_is_whole,];

const WRAPPED: &[Test] = tests![
    wrapping::it_joins_a_daemon_and_leaves_when_it_ends,
    wrapping::the_process_is_the_vmm_and_keeps_to_its_dram,
    wrapping::a_vmm_that_fails_does_so_in_its_own_words,
    wrapping::a_disk_with_o_direct_cannot_be_added_later,
];

/// The bare guest's tests that are slowest under emulation.
const SLOW_UNDER_QEMU: [&str; 5] = [
    "ladder::memory_above_4_gib_is_paged",
    "ladder::compressible_data_is_compressed_no_more_than_needed",
    "ladder::a_hot_set_that_is_only_read_survives_a_scan",
    "lifecycle::a_compressed_guest_reboots",
    "lifecycle::the_demo_succeeds",
];

/// Whether a test is slow, and another kernel or VMM runs the same body on this machine.
fn is_repeat(name: &str) -> bool {
    let Some((place, test)) = name.split_once("::") else {
        return false;
    };
    // Only Debian 12 has both kernels. There the settings run on 6.1, and Linux on 6.12.
    let has_both = fs::read_to_string("/etc/debian_version").is_ok_and(|v| v.starts_with("12."));
    match place {
        "lab-6.1" => has_both && !test.contains("::settings::"),
        "lab-6.12" => has_both && test.contains("::settings::"),
        "qemu" => Vmm::for_bare() != Qemu && SLOW_UNDER_QEMU.contains(&test),
        _ => false,
    }
}

/// The longest tests come first, so that none is left to run alone at the end.
fn main() -> ExitCode {
    Suite::leaving_out(is_repeat)
        .in_lab(&[Builtin, CloudHypervisor], KVM)
        .direct(&[Builtin, CloudHypervisor], KVM)
        .direct(&[Qemu, Builtin, CloudHypervisor], LINUX)
        .in_lab(&[Builtin], SETTINGS)
        .direct(&[Vmm::for_linux()], DAEMON_LINUX)
        .direct(&[Qemu], MANAGED)
        .in_lab(&[CloudHypervisor], COPIED)
        .direct(&[Qemu, CloudHypervisor], COPIED)
        .direct(&[Qemu, CloudHypervisor], WRAPPED)
        .direct(&[Vmm::for_bare()], DAEMON_BARE)
        .direct(&[Qemu, Builtin, CloudHypervisor], BARE)
        .run()
}
