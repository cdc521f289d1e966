//! Tests that this machine may be unable to run.

use libtest_mimic::{Completion, Trial};

/// Runs `test`, unless there is an obstacle, which is then given as the reason for skipping it.
pub fn trial(name: &str, test: fn(), obstacle: Option<&str>) -> Trial {
    let obstacle = obstacle.map(str::to_owned);
    Trial::ignorable_test(name, move || {
        Ok(match obstacle {
            Some(reason) => Completion::ignored_with(reason),
            None => {
                test();
                Completion::Completed
            }
        })
    })
}
