//! What decides that a test does not run.

use std::{env, fmt};

/// The error of a test that cannot run on this machine. It is reported as ignored, with the reason.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

/// Whether this is `make test-full`.
pub fn is_full_run() -> bool {
    env::var_os("BELLOWS_TEST_FULL").is_some_and(|value| value == "1")
}
