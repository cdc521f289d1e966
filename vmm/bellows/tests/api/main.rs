//! `bellows serve`, as its operator and its clients meet it. Only those in `guests` start a VM.

mod billing;
mod check;
mod docs;
mod guests;
mod host;
mod network;
mod requests;
#[path = "../skipping/mod.rs"]
mod skipping;
mod spellings;
mod startup;
mod state;
mod wrap;

use std::process::Command;

use libtest_mimic::Arguments;

macro_rules! trials {
    ($obstacle:expr; $($test:path),* $(,)?) => {{
        let obstacle: Option<&String> = $obstacle;
        [$(skipping::trial(stringify!($test), $test, obstacle.map(String::as_str))),*]
    }};
}

fn main() -> std::process::ExitCode {
    let disk = host::obstacle();
    let missing = |program: &str| {
        let output = Command::new(program).arg("--version").output();
        disk.clone().or(output
            .err()
            .map(|error| format!("cannot run {program}: {error}")))
    };
    let (curl, promtool) = (missing("curl"), missing("promtool"));
    let qemu = missing("qemu-system-x86_64");
    let guest = qemu.clone().or_else(guests::obstacle);
    let mut trials = Vec::new();
    trials.extend(trials![None;
        startup::file_errors_name_the_line_and_key,
        network::unsafe_listeners_are_refused,
        check::a_line_gets_every_change_and_every_refusal,
        check::a_domain_is_told_what_to_edit,
        check::a_domains_variables_are_read_as_the_emulator_reads_them,
        check::a_back_end_is_known_by_its_name,
    ]);
    trials.extend(trials![disk.as_ref();
        startup::flags_override_the_file,
        startup::the_socket_and_state_are_private,
        startup::signals_end_streams_and_remove_the_socket,
        state::version_1_opens_whole,
        state::what_is_too_new_damaged_or_oversold_is_refused_untouched,
        state::blocks_outlive_a_kill_and_a_change_that_cannot_be_stored_is_refused,
        state::vms_that_have_ended_take_nothing_and_keep_their_terms,
        state::each_change_syncs_its_folder,
        billing::labels_are_set_removed_kept_and_stay_text,
        billing::labels_past_a_limit_are_refused_everywhere,
        billing::a_stored_day_gives_the_same_figures_in_each_form,
        billing::a_day_that_is_too_new_or_damaged_is_refused_untouched,
        billing::an_older_directory_is_metered_from_its_first_daemon_on,
        requests::a_block_lives_and_is_announced,
        requests::bad_requests_name_the_field_and_change_nothing,
        requests::names_cannot_escape_a_path_or_break_a_metric,
        requests::concurrent_admission_is_exact,
        requests::bodies_and_heads_are_bounded,
        requests::the_schema_is_whole,
        wrap::its_socket_only_sells_dram,
        wrap::rm_frees_the_dram_of_a_stalled_wrapper,
        wrap::refusals_are_one_line_and_questions_pass,
        wrap::labels_reach_the_daemon,
        wrap::a_refusal_waits_for_libvirt_to_connect,
        network::every_route_needs_the_token,
        network::tls_carries_the_api,
    ]);
    trials.extend(trials![qemu.as_ref();
        spellings::qemu_makes_the_same_machine_of_a_rewritten_line,
        spellings::added_devices_fit_beside_the_lines_own,
    ]);
    trials.extend(trials![curl.as_ref(); docs::the_examples_without_a_guest_work]);
    trials.extend(trials![guest.as_ref();
        guests::the_console_goes_both_ways_and_closes,
        guests::a_client_that_hangs_up_leaves_the_books_right,
    ]);
    trials.extend(trials![guest.as_ref().or(curl.as_ref()); docs::the_examples_with_a_guest_work]);
    trials.extend(
        trials![guest.as_ref().or(promtool.as_ref()); guests::promtool_accepts_the_metrics],
    );
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
