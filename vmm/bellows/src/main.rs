//! The `bellows` command, which is also the pager and the built-in VMM when run under their names.

use std::process::ExitCode;

fn main() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    match name.to_str() {
        Some(bellows_pager::PROCESS_NAME) => {
            let _points = fail_points();
            bellows_pager::main()
        }
        Some(bellows_microvm::PROCESS_NAME) => bellows_microvm::main(),
        _ => {
            let _points = fail_points();
            bellows::cli::main()
        }
    }
}

/// Only a build for the tests has any.
fn fail_points() -> Option<fail::FailScenario<'static>> {
    fail::has_failpoints().then(fail::FailScenario::setup)
}
