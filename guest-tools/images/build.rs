//! Compiles the programs that run in guests, so that the library can embed them.
//!
//! This calls `rustc` itself: a nested Cargo would inherit the outer build's profile, flags and
//! wrappers, and guest programs must be static and optimised whatever those are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    static_program("workload");
}

/// Builds `guest-tools/<folder>`, a library and a binary without dependencies, into
/// `$OUT_DIR/bellows-<folder>`.
fn static_program(folder: &str) {
    let source = Path::new("..").join(folder).join("src");
    println!("cargo::rerun-if-changed={}", source.display());
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let (library, program) = (format!("bellows_{folder}"), format!("bellows-{folder}"));
    let rlib = out.join(format!("lib{library}.rlib"));

    run(rustc(&source.join("lib.rs"), &rlib).args(["--crate-type=rlib", "--crate-name", &library]));
    run(rustc(
        &source.join("bin").join(&program).join("main.rs"),
        &out.join(&program),
    )
    .args(["-Clto=fat", "-Cstrip=symbols", "-Crelocation-model=static"])
    .arg(format!("--extern={library}={}", rlib.display())));
}

fn rustc(source: &Path, output: &Path) -> Command {
    let mut command = Command::new(env::var_os("RUSTC").expect("Cargo sets RUSTC"));
    command
        .args([
            "--edition=2024",
            "--cap-lints=allow",
            "-Copt-level=3",
            "-Ccodegen-units=1",
        ])
        .args(["-Cpanic=abort", "-Ctarget-feature=+crt-static"])
        // Vector instructions are slower than scalar ones under emulation.
        .args(["-Cno-vectorize-loops", "-Cno-vectorize-slp"])
        .arg(source)
        .arg("-o")
        .arg(output);
    command
}

fn run(command: &mut Command) {
    let status = command.status().expect("rustc starts");
    assert!(status.success(), "{command:?} ended with {status}");
}
