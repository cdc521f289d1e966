//! The `bellows` command, which is also the pager and the built-in VMM when run under their names.

use std::process::ExitCode;

fn main() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    match name.to_str() {
        Some(bellows_pager::PROCESS_NAME) => {
            // Only a build for the tests has fail points.
            let _points = fail::has_failpoints().then(fail::FailScenario::setup);
            bellows_pager::main()
        }
        Some(bellows_microvm::PROCESS_NAME) => bellows_microvm::main(),
        _ => bellows::cli::main(),
    }
}
