//! The `bellows` command, which is also the pager when run under the pager's name.

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::env::args_os()
        .next()
        .is_some_and(|name| name == bellows_pager::PROCESS_NAME)
    {
        return bellows_pager::main();
    }
    bellows::cli::main()
}
