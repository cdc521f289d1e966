//! The pager against the real kernel interface, with threads in place of vCPUs.

mod back_ends;
mod huge;
mod kernel;
mod kills;
mod ladder;
mod pins;
mod races;
mod rig;
mod secrecy;
mod size;
mod snapshots;

use std::process::ExitCode;
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Trial};

macro_rules! tests {
    ($($test:path),* $(,)?) => { [$((stringify!($test), $test as fn())),*] };
}

fn main() -> ExitCode {
    if std::env::args_os()
        .next()
        .is_some_and(|name| name == bellows_pager::PROCESS_NAME)
    {
        let _failures = fail::FailScenario::setup();
        kills::arm();
        return bellows_pager::main();
    }
    // This process is the VMM, and is set up as one.
    let has_huge_pages = bellows_pager::huge_pages().is_ok();
    nix::sys::prctl::set_thp_disable(true).unwrap();
    if has_huge_pages {
        bellows_process::huge::allow().unwrap();
    }
    // A failed assertion can leave threads waiting for pages for ever, so it ends the process.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    std::thread::spawn(|| {
        std::thread::sleep(Duration::from_secs(900));
        panic!("the paging tests hang");
    });
    let tests = tests![
        ladder::what_fits_is_left_alone,
        ladder::compresses_no_more_than_needed,
        ladder::noise_that_fits_in_the_grace_spills_when_its_time_is_up,
        ladder::noise_spills_and_comes_back,
        ladder::rewritten_noise_is_compressed_after_all,
        ladder::what_follows_a_stream_of_noise_is_compressed,
        ladder::a_read_only_hot_set_outlasts_a_scan,
        ladder::a_written_hot_set_outlasts_a_scan_under_write_tracking,
        ladder::a_full_spill_file_blocks_until_there_is_room,
        ladder::a_spill_error_is_forgotten_once_nothing_needs_the_file,
        ladder::a_lowered_purchase_is_followed,
        ladder::keep_unused_is_met_as_far_as_it_can_be_and_raises_no_fault,
        ladder::what_stays_cold_is_made_denser_until_the_guest_fits,
        ladder::what_stays_away_ends_in_bales_through_a_kill_at_each_step,
        ladder::strides_are_prefetched_and_random_faults_are_not,
        ladder::a_scan_that_only_reads_leaves_the_store_as_it_is,
        ladder::a_page_that_changes_while_its_old_copy_is_kept_leaves_with_its_new_bytes,
        ladder::lz4_pages_are_recoded_once_the_store_is_large,
        ladder::vms_of_one_block_share_its_dram,
        ladder::a_damaged_page_is_never_installed,
        races::discarded_pages_read_as_zeros,
        races::an_empty_promise_to_discard_stays_on_the_books,
        races::no_write_is_lost_to_eviction_or_discards,
        races::nor_when_couriers_install,
        races::no_write_or_discard_is_lost_to_a_scan,
        races::nor_to_a_scan_that_is_offloaded,
        races::a_page_lent_between_its_punch_and_its_event_reads_as_zeros,
        back_ends::a_back_end_reads_no_hole_and_loses_no_write,
        kills::kills_at_random_instants_lose_no_byte,
        kills::a_kill_at_each_step_loses_no_byte,
        kills::a_guest_waits_for_the_next_pager_and_never_reads_zeros,
        kills::a_store_takes_one_pager_at_a_time,
        kills::a_take_over_that_loses_its_supervisor_ends_within_the_dram_that_is_left,
        pins::a_pinned_page_stays_until_it_is_let_go,
        pins::nor_is_one_recalled_from_a_scan,
        pins::pins_that_fill_the_purchase_block_the_guest_and_lose_nothing,
        pins::direct_reads_are_whole_while_their_pages_are_evicted,
        pins::the_test_keeps_a_numa_policy,
        pins::a_pager_without_the_test_takes_no_vm_with_direct_io,
        pins::a_hole_that_is_filled_from_outside_fails_the_vm,
        kernel::a_long_spell_of_eagain_is_slept_through,
        kernel::copies_that_do_part_or_nothing_are_completed,
        kernel::a_balloon_and_a_storm_of_faults_both_make_progress,
        kernel::a_copy_of_all_memory_is_whole_and_within_the_limit,
        kernel::no_fault_waits_for_the_disk_of_another,
        huge::what_fits_is_on_huge_pages_from_its_first_touch,
        huge::bloat_is_given_back_before_anything_is_compressed,
        huge::a_hot_set_that_was_evicted_is_joined_again_at_the_limit,
        huge::one_hot_page_does_not_keep_its_frame_in_ram,
        huge::a_frame_with_a_pinned_page_stays_whole_until_it_is_let_go,
        huge::what_a_discard_leaves_of_a_frame_is_evicted_whole,
        huge::a_back_end_finds_only_small_pages,
        huge::a_pager_that_cannot_split_takes_no_vm_that_may_have_them,
        huge::a_kill_at_each_step_of_filling_splitting_and_joining_loses_no_byte,
        size::metadata_comes_and_goes_with_the_memory_that_is_touched,
        size::a_guest_whose_metadata_outgrows_its_dram_waits_for_more,
        size::a_kill_while_a_stretch_comes_or_goes_loses_no_byte,
        size::a_new_pager_serves_faults_before_it_has_its_books,
        snapshots::a_copy_has_every_change_up_to_the_pause,
        snapshots::so_has_one_of_a_guest_that_fits,
        snapshots::pins_are_waited_for,
        snapshots::a_copy_that_is_called_off_or_killed_leaves_the_guest_as_it_was,
        snapshots::a_restored_guest_loses_no_byte_to_kills_and_discards,
        snapshots::the_working_set_comes_unasked_and_nothing_else_does,
        snapshots::clones_hold_their_snapshot_once_even_after_reading_all_of_it,
        snapshots::a_clone_gets_only_what_it_touches_but_for_a_run,
        snapshots::a_snapshot_that_is_changed_or_cut_under_its_guest_gives_no_wrong_byte,
        secrecy::the_pager_is_confined_and_cannot_be_dumped,
        secrecy::the_pagers_stack_cannot_be_swapped,
        secrecy::the_spill_file_is_private_nameless_and_encrypted,
        secrecy::a_forged_spilled_page_is_never_installed,
        secrecy::the_spill_file_keeps_to_its_quota_and_reuses_its_space,
        secrecy::notes_and_a_spill_file_of_version_1_open,
        secrecy::a_format_that_is_too_new_is_refused_untouched,
    ];
    let trials = tests.into_iter().map(|(name, test)| {
        Trial::ignorable_test(name, move || {
            if let Err(cause) = rig::userfaultfd() {
                return Ok(Completion::ignored_with(format!(
                    "userfaultfd is denied: {cause}"
                )));
            }
            if !nix::unistd::geteuid().is_root() {
                return Ok(Completion::ignored_with(
                    "only root may look at a pager's files",
                ));
            }
            let reads_unseen = nix::sys::sysinfo::sysinfo()?.swap_total() > 0;
            if name.contains("read_only") && reads_unseen {
                return Ok(Completion::ignored_with(
                    "read tracking needs a host without swap",
                ));
            }
            if (name.starts_with("pins::") || name.contains("::pins_"))
                && let Err(why) = rig::spawn_pager(0).pin_test()
            {
                return Ok(Completion::ignored_with(why));
            }
            if name.starts_with("huge::")
                && let Some(why) = huge::obstacle()
            {
                return Ok(Completion::ignored_with(why));
            }
            test();
            Ok(Completion::Completed)
        })
    });
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
