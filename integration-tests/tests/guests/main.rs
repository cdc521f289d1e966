//! Boots Linux under `bellows`. Each test also holds its VM to the DRAM plus the grace throughout.

mod devices;
mod disk;
mod failures;
mod kvm;
mod ladder;
mod lifecycle;
mod swap;
mod tap;

use std::process::ExitCode;

use bellows_integration_tests::{MIB, Suite, Vmm};

const MEMORY: u64 = 1024 * MIB;
const DRAM: u64 = 256 * MIB;

macro_rules! tests {
    ($($test:path,)*) => { &[$((stringify!($test), $test),)*] };
}

fn main() -> ExitCode {
    Suite::default()
        .in_lab(
            &[Vmm::Builtin, Vmm::CloudHypervisor],
            tests![kvm::linux_lives_within_its_cgroup,],
        )
        .direct(
            &[Vmm::Qemu],
            tests![
                ladder::a_guest_that_fits_has_nothing_compressed,
                ladder::compressible_data_is_compressed_no_more_than_needed,
                ladder::the_balloon_reclaims_incompressible_page_cache,
                ladder::incompressible_memory_spills_without_a_balloon,
                ladder::a_hot_set_that_is_only_read_survives_a_scan,
                ladder::redis_keeps_its_digest_after_postgres_displaces_it,
                devices::a_disk_path_may_have_a_comma_and_a_space,
                devices::two_vcpus_use_memory_above_4_gib,
                devices::a_tap_carries_pings_while_the_guest_is_paged,
                lifecycle::a_compressed_guest_reboots,
                lifecycle::ctrl_c_leaves_nothing_behind,
                lifecycle::the_demo_succeeds,
                failures::a_killed_vmm_is_one_line_and_a_failure,
                failures::a_damaged_arena_stops_the_vm,
                failures::a_killed_pager_is_replaced,
            ],
        )
        .run()
}
