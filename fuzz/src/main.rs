//! Runs the target that `BELLOWS_FUZZ_TARGET` names under libFuzzer.

#![no_main]

use std::sync::LazyLock;

use bellows_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("BELLOWS_FUZZ_TARGET").unwrap_or_default();
    let target = TARGETS.iter().find(|(name, _)| *name == wanted);
    *target.unwrap_or_else(|| panic!("there is no fuzz target named {wanted:?}"))
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET.1(input));
