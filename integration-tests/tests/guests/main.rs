//! Boots guests under `bellows`. Each test also holds its VM to the DRAM plus the grace throughout.

mod agent_unit;
mod banks;
mod blocks;
mod cloud_hypervisor;
mod cloud_image;
mod compat;
mod confinement;
mod devices;
mod direct;
mod disk;
mod failures;
mod firecracker;
mod host_cache;
mod huge;
mod kvm;
mod ladder;
mod lasting;
mod libvirt;
mod libvirtd;
mod lifecycle;
mod linux;
mod monitoring;
mod neighbours;
mod nomad;
mod objectives;
mod operating;
mod pins;
mod restarts;
mod restored;
mod saving;
mod selling;
mod settings;
mod sizes;
mod sizing;
mod snapshot;
mod stacks;
mod stock_balloons;
mod swap;
mod tap;
mod tenants;
mod troubles;
mod vhost;
mod vmm;
mod wrapping;

use std::process::ExitCode;

use bellows_integration_tests::Vmm::{Builtin, CloudHypervisor, Firecracker, Qemu};
use bellows_integration_tests::{Lab, Suite, Test, Vmm};

macro_rules! tests {
    ($($test:path,)*) => { &[$((stringify!($test), $test),)*] };
}

const KVM: &[Test] = tests![kvm::linux_lives_within_its_cgroup,];

const RESTORED: &[Test] =
    tests![restored::linux_holds_twice_its_dram_through_a_dead_pager_and_a_snapshot,];
const POWER_BUTTON: &[Test] = tests![lasting::linux_shuts_down_when_it_is_asked,];

const CLOUD_IMAGE: &[Test] = tests![
    cloud_image::debian_is_reached_by_ssh_and_lasts,
    cloud_image::it_boots_through_uefi_too,
];

const GROWING: &[Test] = tests![cloud_hypervisor::linux_is_given_memory_and_shares_a_folder,];
const MIGRATING: &[Test] = tests![cloud_hypervisor::a_guest_migrates_and_leaves_bellows_whole,];
const ZONES: &[Test] =
    tests![cloud_hypervisor::zones_share_one_purchase_through_reboots_and_a_new_daemon,];

const FIRECRACKER: &[Test] = tests![
    firecracker::one_that_its_api_describes_keeps_its_operators_balloon,
    firecracker::what_its_api_adds_past_the_pager_is_refused_by_name,
    firecracker::a_copy_that_would_lack_pages_is_refused,
    firecracker::a_discard_outlasts_its_pager_and_frees_its_pages,
    firecracker::it_is_paged_in_its_jail_with_its_filter_on,
];

const SETTINGS: &[Test] = tests![
    settings::without_a_cgroup_only_writes_are_tracked_and_nothing_is_swapped,
    settings::huge_shared_pages_break_neither_data_nor_limit,
    settings::a_delegated_cgroup_holds_the_blocks_through_a_restart,
    vhost::rm_ends_a_vmm_whose_fault_is_never_answered,
];

const DIRECT: &[Test] = tests![
    direct::every_byte_arrives_while_pagers_are_killed,
    direct::without_the_pin_test_reads_are_lost,
];

const PINS: &[Test] = tests![pins::a_slow_read_keeps_its_pages,];
const ADD_FD: &[Test] = tests![pins::so_does_one_of_a_disk_that_came_by_add_fd,];
const HOT_PLUG: &[Test] = tests![pins::direct_disks_are_taken_only_where_the_test_can_be_made,];

const HUGE: &[Test] = tests![huge::a_guest_has_them_whenever_it_fits,];

const FLOOR: &[Test] =
    tests![stock_balloons::the_operators_size_is_a_floor_and_a_snapshots_is_not,];

const STACKS: &[Test] = tests![
    stacks::kata,
    stacks::openstack,
    stacks::proxmox,
    stacks::kubevirt,
    stacks::incus,
    stacks::numa,
    stacks::a_back_end_is_attached_or_refused_by_name,
    stacks::a_wrapped_vm_can_have_the_agent,
    banks::memory_that_is_plugged_in_is_paged_and_counted,
];

const QEMU_ONLY: &[Test] = tests![
    banks::two_nodes_share_one_purchase_with_no_daemon,
    banks::the_first_backend_of_a_line_can_be_unplugged,
    banks::a_size_need_not_be_whole,
    banks::a_backend_comes_and_goes_or_is_refused_by_name,
    stock_balloons::one_without_deflate_on_oom_costs_no_allocation_and_migrates,
    stock_balloons::the_agent_drops_the_cache_in_its_place,
    agent_unit::an_older_unit_gets_to_start_the_agent_again,
    agent_unit::it_outwaits_a_port_that_comes_late,
    huge::so_does_a_wrapped_one,
    wrapping::a_direct_restore_is_whole,
    wrapping::its_monitor_cannot_hand_its_ram_to_another_process,
    operating::saving_a_vm_leaves_its_ratio_as_it_was,
    troubles::a_vm_outlives_a_monitor_that_fails_or_hangs,
    troubles::a_guest_that_has_printed_is_no_boot_loop_to_the_next_daemon,
];

const LINUX: &[Test] = tests![
    linux::redis_keeps_its_digest_after_postgres_displaces_it,
    linux::the_balloon_reclaims_incompressible_page_cache,
    linux::a_compressed_guest_reboots,
    linux::the_demo_succeeds,
    linux::each_format_keeps_a_guest_intact,
    host_cache::what_linux_writes_and_reads_passes_through_a_small_cache,
    devices::a_disk_path_may_have_a_comma_and_a_space,
    devices::two_vcpus_use_memory_above_4_gib,
    devices::a_tap_carries_pings_while_the_guest_is_paged,
];

const AGENT: &[Test] = tests![linux::the_agent_drops_incompressible_page_cache,];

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
    lasting::a_stopped_vm_holds_no_dram_and_starts_through_admission,
    lasting::a_guest_that_resets_boots_again_under_a_new_daemon,
    host_cache::a_disk_is_direct_where_that_suits_it_and_is_safe,
];

const DAEMON_LINUX: &[Test] =
    tests![tenants::each_gets_what_it_bought_and_together_they_hold_thrice_the_host,];

const DAEMON_BARE: &[Test] = tests![
    lasting::autostart_brings_back_only_what_was_not_stopped_on_purpose,
    lasting::a_daemon_that_dies_while_it_starts_a_vm_leaves_it_whole_or_down,
    objectives::a_vm_follows_its_dram_down_and_up,
    objectives::keep_unused_compresses_and_never_faults,
    objectives::min_uncompressed_raises_a_fault_and_the_balloon,
    objectives::the_ring_is_fair_and_keeps_to_its_budget,
    sizing::advice_is_the_hot_set_and_the_rest_compressed,
    sizing::the_host_takes_cold_dram_and_returns_it,
    operating::usage_covers_sharers_a_killed_daemon_and_a_reused_name,
    operating::why_names_the_cause_and_an_ended_vm_holds_nothing,
    operating::why_says_what_blocks_a_vm,
    blocks::vms_in_one_block_share_its_limit,
    blocks::the_implicit_block_shrinks_when_dram_is_sold,
    failures::a_pager_that_keeps_crashing_leaves_its_vm_paused,
    restarts::a_daemon_killed_in_mid_request_leaves_no_stray_vm,
    restarts::running_vms_move_to_a_new_pager_program,
    neighbours::a_guest_that_thrashes_and_lies_changes_nothing_next_door,
    neighbours::a_spill_disk_that_fails_pauses_only_the_vm_that_needs_it,
    selling::a_vm_pauses_resumes_and_leaves_nothing,
    selling::a_refused_vm_changes_nothing,
    selling::a_large_guest_is_charged_its_tables_and_no_guest_the_whole_daemon,
    selling::racing_buyers_get_exactly_16384_blocks,
    troubles::a_vm_that_the_pager_refuses_waits_alone,
    troubles::an_upgrade_passes_over_a_vm_that_is_deleted,
    troubles::running_out_of_descriptors_is_the_hosts_failure,
    failures::a_hole_that_another_process_fills_stops_the_vm,
    monitoring::every_query_of_the_dashboard_has_data,
    monitoring::the_alert_rules_pass_their_tests,
];

const SAVED_LINUX: &[Test] = tests![saving::linux::redis_keeps_its_digest_and_a_clone_is_its_own,];

const SAVED_ON_KVM: &[Test] = tests![saving::linux::its_disk_and_its_vcpus_go_on_after_a_move,];

const SAVED: &[Test] = tests![
    saving::kills::a_migration_leaves_one_vm_whatever_dies_at_any_step,
    saving::kills::a_snapshot_leaves_the_old_file_or_the_new,
    saving::kills::a_suspended_vm_never_goes_back_in_time,
    saving::restoring::a_guest_that_writes_is_restored_whole_in_less_dram,
    saving::restoring::a_restored_vm_outlives_its_pager_its_daemon_and_its_file,
    saving::restoring::clones_share_their_snapshot_and_diverge,
    saving::suspending::a_suspended_vm_holds_no_dram_and_goes_on,
    saving::moving::a_guest_that_writes_moves_there_and_back,
];

/// These take the same course on every VMM.
const SAVED_ONCE: &[Test] = tests![
    saving::moving::a_commit_with_no_answer_leaves_the_source_paused,
    saving::moving::only_a_trusted_daemon_with_room_gets_the_vm,
    saving::moving::an_arrival_is_decided_once,
    saving::moving::a_drain_moves_what_it_can_and_suspends_the_rest,
    saving::refusals::a_file_that_is_unsound_or_stale_is_refused_with_the_cause,
    saving::refusals::a_snapshot_replaces_nothing_that_a_vm_needs,
    saving::refusals::clones_come_all_or_not_at_all,
    saving::refusals::a_transfer_shows_its_progress_and_has_its_vm_to_itself,
    saving::suspending::a_changed_disk_or_image_needs_force_or_fresh,
];

const CONFINED: &[Test] =
    tests![confinement::a_domain_is_paged_under_apparmor_and_nothing_is_swapped,];

const MANAGED: &[Test] = tests![
    libvirt::a_numa_domain_is_given_a_dimm_saved_and_migrated,
    libvirt::a_domain_lives_its_whole_life_within_its_dram,
    libvirt::a_domain_shares_a_folder_while_it_is_paged,
    nomad::vms_are_placed_by_the_dram_that_they_buy,
];

const COPIED: &[Test] = tests![wrapping::a_copy_of_a_compressed_vm_is_whole,];

const WRAPPED: &[Test] = tests![
    wrapping::it_joins_a_daemon_and_leaves_when_it_ends,
    wrapping::the_process_is_the_vmm_and_keeps_to_its_dram,
    wrapping::a_vmm_that_fails_does_so_in_its_own_words,
    host_cache::a_wrapped_vms_cache_stays_small,
];

const RELEASED_VM: &[Test] = tests![compat::a_released_daemons_vms_are_adopted_and_upgraded,];
const RELEASED_WRAP: &[Test] = tests![compat::so_is_one_that_the_release_wrapped,];
const RELEASED_NAMES: &[Test] = tests![
    compat::the_released_api_is_kept,
    compat::the_released_commands_and_flags_are_kept,
    compat::the_released_rust_items_are_kept,
];

/// The tests that are slowest under emulation.
const SLOW_UNDER_QEMU: [&str; 15] = [
    "lasting::linux_shuts_down_when_it_is_asked",
    "lasting::a_guest_that_resets_boots_again_under_a_new_daemon",
    "lasting::a_stopped_vm_holds_no_dram_and_starts_through_admission",
    "stock_balloons::the_agent_drops_the_cache_in_its_place",
    "stock_balloons::one_without_deflate_on_oom_costs_no_allocation_and_migrates",
    "libvirt::a_domain_shares_a_folder_while_it_is_paged",
    "libvirt::a_numa_domain_is_given_a_dimm_saved_and_migrated",
    "linux::the_agent_drops_incompressible_page_cache",
    "linux::redis_keeps_its_digest_after_postgres_displaces_it",
    "linux::the_balloon_reclaims_incompressible_page_cache",
    "linux::each_format_keeps_a_guest_intact",
    "tenants::each_gets_what_it_bought_and_together_they_hold_thrice_the_host",
    "ladder::memory_above_4_gib_is_paged",
    "lifecycle::a_compressed_guest_reboots",
    "lifecycle::the_demo_succeeds",
];

/// The tests of snapshots that boot Linux, or wait for a daemon to give up.
const SLOW_SAVING: [&str; 2] = [
    "saving::linux::redis_keeps_its_digest_and_a_clone_is_its_own",
    "saving::moving::a_commit_with_no_answer_leaves_the_source_paused",
];

/// Whether a test is left to `make test-full`: it needs the release or the cloud image built, is emulated twice, is slow
/// under emulation, or repeats under QEMU what the built-in VMM runs on this machine.
fn is_slow(name: &str) -> bool {
    match name.split_once("::") {
        Some((_, test)) if test.starts_with("compat::") || test.starts_with("cloud_image::") => {
            true
        }
        Some((_, test)) if SLOW_SAVING.contains(&test) => true,
        Some(("qemu", test)) if test.starts_with("saving::kills::") => Vmm::for_bare() != Qemu,
        Some(("qemu", test)) => {
            SLOW_UNDER_QEMU.contains(&test)
                || STACKS.iter().any(|(slow, _)| *slow == test)
                || Vmm::for_bare() != Qemu && test.starts_with("ladder::")
        }
        _ => name.starts_with("lab-"),
    }
}

/// The longest tests come first, so that none is left to run alone at the end.
fn main() -> ExitCode {
    let name = std::env::args().next().unwrap_or_default();
    if name.ends_with(vhost::STAND_IN) {
        return vhost::stand_in().expect("the lab has vhost");
    }
    Suite::leaving_out(is_slow)
        .direct(&[Qemu], DIRECT)
        .in_newest_lab(Ok, &[CloudHypervisor, Firecracker], RESTORED)
        .in_newest_lab(Ok, &[Builtin, CloudHypervisor, Firecracker], SAVED_ON_KVM)
        .in_newest_lab(Ok, &[CloudHypervisor], MIGRATING)
        .in_lab(&[Builtin, CloudHypervisor, Firecracker], KVM)
        .direct(&[Builtin, CloudHypervisor, Firecracker], KVM)
        .in_newest_lab(Lab::with_virtiofsd, &[CloudHypervisor], GROWING)
        .direct(&[CloudHypervisor], GROWING)
        .direct(&[Qemu], CLOUD_IMAGE)
        .in_lab(&[Builtin, CloudHypervisor, Firecracker], POWER_BUTTON)
        .direct(&[Qemu, Builtin, CloudHypervisor, Firecracker], POWER_BUTTON)
        .direct(&[Qemu, Builtin, CloudHypervisor, Firecracker], LINUX)
        .direct(&[Qemu, Builtin, CloudHypervisor], AGENT)
        .in_lab_with(Lab::with_libvirt, &[Qemu], CONFINED)
        .in_lab(&[Builtin], SETTINGS)
        .in_lab(&[Qemu, Builtin, CloudHypervisor], PINS)
        .in_lab(&[Qemu], FLOOR)
        .in_lab(&[Qemu], ADD_FD)
        .in_lab(&[CloudHypervisor], HOT_PLUG)
        .direct(&[Vmm::for_linux()], DAEMON_LINUX)
        .direct(&[Qemu], SAVED_LINUX)
        .direct(&[Builtin, CloudHypervisor, Firecracker], SAVED_ON_KVM)
        .direct(&[Qemu, Builtin, CloudHypervisor, Firecracker], SAVED)
        .direct(&[Vmm::for_bare()], SAVED_ONCE)
        .direct(&[Qemu], STACKS)
        .direct(&[Qemu], MANAGED)
        .direct(&[CloudHypervisor], MIGRATING)
        .direct(&[CloudHypervisor], ZONES)
        .direct(&[Firecracker], FIRECRACKER)
        .direct(&[Qemu, CloudHypervisor, Firecracker], COPIED)
        .direct(&[Qemu, CloudHypervisor, Firecracker], WRAPPED)
        .direct(&[Qemu, Builtin, CloudHypervisor], PINS)
        .direct(&[Qemu], ADD_FD)
        .direct(&[Qemu, CloudHypervisor], HOT_PLUG)
        .direct(&[Qemu, Builtin, CloudHypervisor], RELEASED_VM)
        .direct(&[Qemu, CloudHypervisor], RELEASED_WRAP)
        .direct(&[Vmm::for_bare()], RELEASED_NAMES)
        .direct(&[Qemu], FLOOR)
        .direct(&[Qemu], QEMU_ONLY)
        .direct(&[Qemu, Builtin], HUGE)
        .direct(&[Vmm::for_bare()], DAEMON_BARE)
        .direct(&[Qemu, Builtin, CloudHypervisor, Firecracker], BARE)
        .run()
}
