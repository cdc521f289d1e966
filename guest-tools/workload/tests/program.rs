//! The `bellows-workload` program, run on the host.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use bellows_workload::{Corruption, Event, Record};

fn workload(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellows-workload"));
    command.args(args.split_whitespace());
    command
}

fn records(output: &[u8]) -> Vec<Record> {
    let records = str::from_utf8(output)
        .unwrap()
        .lines()
        .map(|line| Record::parse(line).unwrap());
    records
        .filter(|record| record.event != Event::Progress)
        .collect()
}

#[test]
fn steps_run_in_order_across_threads() {
    let output = workload(
        "--seed 9 --threads 3 fill:size=1M fill:size=1M,data=changing \
         run:access=skewed,hot=8K,writes=50,passes=3 run:access=scan,hot=1M,writes=50 \
         rewrite:data=mixed verify free fill:size=4K,data=random run:access=uniform",
    )
    .output()
    .unwrap();
    assert!(output.status.success());
    let records = records(&output.stdout);
    let kib: Vec<_> = records
        .iter()
        .map(|r| (r.held_bytes >> 10, r.processed_bytes >> 10))
        .collect();
    assert_eq!(kib[..3], [(1024, 1024), (2048, 1024), (2048, 6144)]);
    assert_eq!(kib[3..6], [(2048, 2048); 3]);
    assert_eq!(kib[6..9], [(0, 0), (4, 4), (4, 4)]);
    assert_eq!(records[9].event, Event::Intact);
}

#[test]
fn a_flipped_byte_fails_the_run_and_names_the_page() {
    let folder = tempfile::tempdir().unwrap();
    let mut child = workload("write-file:path=f,size=1M verify-file:path=f,size=1M,passes=2 wait verify-file:path=f,size=1M")
        .current_dir(&folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut events = lines.map(|line| Record::parse(&line.unwrap()).unwrap().event);
    assert!(events.any(|event| event == Event::Waiting));

    let file = File::options()
        .read(true)
        .write(true)
        .open(folder.path().join("f"))
        .unwrap();
    let (mut byte, at) = ([0], 200 * 4096 + 1234);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[!byte[0]], at).unwrap();
    child.stdin.take().unwrap().write_all(b"\n").unwrap();

    assert_eq!(
        events.last(),
        Some(Event::Corrupt(Corruption {
            page: 200,
            offset: 1234
        }))
    );
    assert_eq!(child.wait().unwrap().code(), Some(1));
}

#[test]
fn bad_input_gets_one_line_before_any_step_runs() {
    for (args, cause) in [
        ("", "no steps"),
        ("--threads 0 wait", "not 0"),
        ("--seed x wait", "\"x\""),
        ("fill:size=4K free verify", "nothing is held"),
        ("fill:size=4K run:access=scan,hot=8K", "hot set is larger"),
        ("fill:size=9999999999G", "cannot map"),
        (
            "verify-file:path=/dev/null,size=4K",
            "shorter than 4096 bytes",
        ),
    ] {
        let output = workload(args).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{args}");
        assert!(
            errors.contains(cause) && errors.lines().count() == 1,
            "{errors}"
        );
        assert!(output.stdout.is_empty(), "{args}");
    }
}
