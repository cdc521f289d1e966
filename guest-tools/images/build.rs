//! Compiles the programs that run in guests, so that the library can embed them.
//!
//! This calls `rustc` itself: a nested Cargo would inherit the outer build's profile, flags and
//! wrappers, and guest programs must be static and optimised whatever those are.

use std::env;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let (workload, bare) = (Path::new("../workload/src"), Path::new("../bare/src"));
    let agent = Path::new("../agent/src");
    for source in [workload, bare, agent] {
        println!("cargo::rerun-if-changed={}", source.display());
    }

    let libraries =
        [(workload, "bellows_workload"), (agent, "bellows_guest")].map(|(source, name)| {
            let rlib = out.join(format!("lib{name}.rlib"));
            run(rustc(&source.join("lib.rs"), &rlib).args([
                "--crate-type=rlib",
                "--crate-name",
                name,
            ]));
            format!("--extern={name}={}", rlib.display())
        });
    let program = |source: &Path, name: &str| {
        let mut command = rustc(source, &out.join(name));
        command
            .args(["-Clto=fat", "-Cstrip=symbols", "-Crelocation-model=static"])
            .args(&libraries);
        command
    };
    run(&mut program(
        &workload.join("bin/bellows-workload/main.rs"),
        "bellows-workload",
    ));
    run(&mut program(
        &agent.join("bin/bellows-guest/main.rs"),
        "bellows-guest",
    ));
    let read = |name| fs::read(out.join(name)).expect("it has just been built");
    let programs = ["bellows-workload", "bellows-guest"].map(read);
    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(programs);
    println!("cargo::rustc-env=PROGRAMS_KEY={key}");
    run(program(&bare.join("lib.rs"), "bellows-bare")
        .args([
            "--cfg=bootable",
            "-Clink-args=-nostdlib -Wl,--build-id=none,-z,norelro",
        ])
        .arg(format!(
            "-Clink-arg=-T{}",
            bare.join("boot/layout.ld").display()
        )));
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
