//! The command line's refusals, and what it leaves behind. No test here boots a guest: QEMU's part
//! is played by a shell script.

mod skipping;

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use libtest_mimic::Arguments;
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::skipping::trial;

const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows");
/// A VMM that never answers. It stops itself, so it has no child to outlive it.
const SILENT_VMM: &str = "kill -STOP $$";

macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        [$((stringify!($test), $test as fn())),*]
    };
}

fn main() -> std::process::ExitCode {
    let anywhere = trials![
        bad_values_get_one_line,
        bad_files_get_one_line,
        an_absent_cloud_hypervisor_is_named,
        what_cannot_boot_as_it_is_given_is_refused_with_the_way_that_can,
        an_absent_vmm_is_named_with_its_package,
        a_refusal_is_reported_too,
        the_report_never_replaces_a_disk,
        doctor_fails_without_a_vmm,
        analyze_gives_each_format_or_one_line,
        cost_has_the_papers_break_even,
    ];
    let with_launch = trials![
        a_dead_vmm_is_quoted,
        paths_reach_the_vmm_as_text,
        the_socket_is_private_and_read_only,
        a_socket_path_in_use_is_left_alone,
        signals_leave_nothing_behind,
        sigkill_leaves_no_process,
        the_terminal_is_raw_and_then_restored,
    ];
    let obstacle = launch_obstacle();
    let anywhere = anywhere.map(|(name, test)| trial(name, test, None));
    let with_launch = with_launch.map(|(name, test)| trial(name, test, obstacle.as_deref()));
    let trials = anywhere.into_iter().chain(with_launch).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// What this host denies, if anything. Any other failure of `doctor` is for the tests to find.
fn launch_obstacle() -> Option<String> {
    let output = Command::new(BELLOWS).arg("doctor").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let is_denial = |line: &&str| {
        line.contains("is denied") || line.contains("CAP_SYS_PTRACE") || line.contains(" spill ")
    };
    text.lines()
        .filter(|line| line.starts_with("FAIL"))
        .find(is_denial)
        .map(str::to_owned)
}

/// A folder with an awkward name that holds a stand-in VMM and kernel.
struct Scene(TempDir);

impl Scene {
    fn new(vmm_script: &str) -> Self {
        let scene = Self(tempfile::Builder::new().prefix("a b,c=").tempdir().unwrap());
        fs::write(scene.path("kernel"), "not a kernel").unwrap();
        // Another process writes the script. Were it open for writing here while another test
        // forks, running it could fail with ETXTBSY.
        let mut shell = Command::new("/bin/sh");
        shell.args([
            "-c",
            r#"printf '#!/bin/sh\n%s\n' "$1" > "$2""#,
            "sh",
            vmm_script,
        ]);
        assert!(shell.arg(scene.path("vmm")).status().unwrap().success());
        fs::set_permissions(scene.path("vmm"), Permissions::from_mode(0o755)).unwrap();
        scene
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn bellows(&self, args: &[&str]) -> Command {
        let mut command = Command::new(BELLOWS);
        command
            .args(args)
            .current_dir(&self.0)
            .env("BELLOWS_QEMU", self.path("vmm"));
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// `bellows run` with good values for whichever required flags `args` lacks.
    fn run(&self, args: &[&str]) -> Command {
        let mut command = self.bellows(&["run"]);
        for (flag, value) in [
            ("--memory", "1G"),
            ("--dram", "256M"),
            ("--kernel", "kernel"),
            ("--vmm", "qemu"),
        ] {
            if !args.contains(&flag) {
                command.args([flag, value]);
            }
        }
        command.args(args);
        command
    }

    fn start(&self, stdin: impl Into<Stdio>) -> Running {
        let mut command = self.run(&["--socket", "api", "--report", "report"]);
        let running = Running(command.stdin(stdin).spawn().unwrap());
        wait_until("the socket listens", || {
            UnixStream::connect(self.path("api")).is_ok()
        });
        running
    }

    fn request(&self, line: &str) -> (u16, Value) {
        let mut stream = UnixStream::connect(self.path("api")).unwrap();
        stream
            .set_read_timeout(Some(Duration::from_secs(30)))
            .unwrap();
        write!(
            stream,
            "{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        )
        .unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (
            head.split(' ').nth(1).unwrap().parse().unwrap(),
            body.parse().unwrap(),
        )
    }

    fn children(&self) -> [u64; 2] {
        let (_, status) = self.request("GET /v1/vms/vm");
        ["vmm_pid", "pager_pid"].map(|field| status[field].as_u64().unwrap())
    }

    fn report(&self) -> Value {
        fs::read_to_string(self.path("report"))
            .unwrap()
            .parse()
            .unwrap()
    }

    fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }
}

/// A `bellows run` that does not outlive a failing test.
struct Running(Child);

impl Running {
    fn end_with(&mut self, signal: Signal) -> Option<i32> {
        kill(Pid::from_raw(self.0.id().cast_signed()), signal).unwrap();
        wait_until("bellows exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn is_alive(pid: u64) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
fn assert_refused(command: &mut Command, words: &[&str]) {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(
        matches!(status.code(), Some(1 | 2)),
        "{command:?}: {status}: {stderr}"
    );
    assert_eq!(
        (stdout.len(), stderr.lines().count()),
        (0, 1),
        "{command:?}: {stderr}"
    );
    assert!(stderr.starts_with("bellows: error: "), "{stderr}");
    for word in words {
        assert!(stderr.contains(word), "{word:?} is not in {stderr:?}");
    }
}

fn bad_values_get_one_line() {
    let scene = Scene::new("exit 0");
    for (flag, value, words) in [
        ("--memory", "lots", &["--memory", "lots", "512M"][..]),
        ("--memory", "1024", &["ambiguous", "1024M"]),
        ("--memory", "-1G", &["-1G", "not a size"]),
        ("--memory", "1M", &["1 MiB", "minimum of 64 MiB"]),
        ("--memory", "900T", &["900 TiB", "maximum"]),
        ("--dram", "1M", &["--dram 1 MiB", "minimum of"]),
        ("--dram", "1\nG\n\nx", &["--dram", "not a size"]),
        ("--min-uncompressed", "300M", &["300 MiB", "256 MiB"]),
        ("--cpus", "0", &["vCPUs", "not 0"]),
        ("--name", "../x", &["../x", "letters"]),
        ("--net", "vdpa=x", &["tap=NAME"]),
        ("--vmm", "xen", &["xen", "qemu"]),
        ("--cmdline", &"x".repeat(3000), &["3000", "2047"]),
    ] {
        assert_refused(&mut scene.run(&[flag, value]), words);
    }
    assert_refused(&mut scene.bellows(&["run", "--memory", "1G"]), &["--dram"]);
    assert_refused(&mut scene.bellows(&["demo", "--dram", "1M"]), &["minimum"]);
}

fn bad_files_get_one_line() {
    let scene = Scene::new("exit 0");
    nix::unistd::mkfifo(&scene.path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for (flag, value, words) in [
        (
            "--kernel",
            "no such, kernel",
            &["no such, kernel", "No such file"][..],
        ),
        ("--kernel", "fifo", &["fifo", "not a file"]),
        ("--initrd", ".", &["initrd", "not a file"]),
        ("--disk", "absent.img", &["absent.img", "No such file"]),
        ("--disk", "kernel,cache=unsafe", &["cache=unsafe", "none"]),
        (
            "--disk",
            "kernel,vhost_user=on",
            &["vhost_user=on", "lose data"],
        ),
        ("--disk", "kernel,format=vmdk", &["vmdk", "qcow2", "raw"]),
        ("--spill-dir", "absent", &["absent"]),
        (
            "--report",
            "absent/report",
            &["absent/report", "No such file"],
        ),
        ("--report", ".", &["directory"]),
    ] {
        assert_refused(&mut scene.run(&[flag, value]), words);
    }
    let direct = ["--vmm", "builtin", "--disk", "kernel,cache=directsync"];
    assert_refused(&mut scene.run(&direct), &["built-in", "use QEMU"]);
    assert_eq!(scene.files(), ["fifo", "kernel", "vmm"]);
}

fn what_cannot_boot_as_it_is_given_is_refused_with_the_way_that_can() {
    let scene = Scene::new("exit 0");
    fs::write(scene.path("image"), b"QFI\xfb\0\0\0\x03").unwrap();
    fs::write(scene.path("ovmf"), [&[0; 40][..], b"_FVH"].concat()).unwrap();
    fs::write(scene.path("loader"), b"\x7fELF \\EFI\\BOOT\\BOOTX64.EFI").unwrap();
    for (line, words) in [
        ("--disk image", "add ,format=qcow2"),
        ("--disk kernel,format=qcow2", "no qcow2 image"),
        ("--kernel ovmf", "give it as --firmware"),
        (
            "--firmware uefi --disk image,format=qcow2",
            "takes no kernel",
        ),
        ("--cloud-init kernel", "#cloud-config"),
        ("--net tap=a --net tap=a", "two network cards"),
        ("--net user,mac=1", "no address"),
        (
            "--vmm builtin --kernel loader",
            "use QEMU or Cloud Hypervisor",
        ),
        (
            "--vmm builtin --net tap=a --net tap=b",
            "Cloud Hypervisor or Firecracker",
        ),
        (
            "--vmm firecracker --disk image,format=qcow2",
            "Firecracker has no qcow2",
        ),
        (
            "--vmm cloud-hypervisor --net user",
            "no user networking; use QEMU",
        ),
    ] {
        assert_refused(
            &mut scene.run(&line.split(' ').collect::<Vec<_>>()),
            &[words],
        );
    }
}

fn an_absent_cloud_hypervisor_is_named() {
    let scene = Scene::new("exit 0");
    let mut absent = scene.run(&["--vmm", "cloud-hypervisor"]);
    assert_refused(
        absent.env("BELLOWS_CLOUD_HYPERVISOR", "/no/such/vmm"),
        &["/no/such/vmm", "install Cloud Hypervisor"],
    );
}

fn an_absent_vmm_is_named_with_its_package() {
    let scene = Scene::new("exit 0");
    let mut command = scene.run(&[]);
    command
        .env_remove("BELLOWS_QEMU")
        .env("PATH", scene.0.path());
    assert_refused(&mut command, &["qemu-system-x86_64", "PATH", "install"]);
}

fn a_refusal_is_reported_too() {
    let scene = Scene::new("exit 0");
    assert_refused(
        &mut scene.run(&["--kernel", "absent", "--report", "report"]),
        &["absent"],
    );
    let report = scene.report();
    assert_eq!(report["state"], "failed");
    assert!(report["reason"].as_str().unwrap().contains("absent"));
}

fn the_report_never_replaces_a_disk() {
    let scene = Scene::new("exit 0");
    fs::write(scene.path("disk"), "data").unwrap();
    assert_refused(
        &mut scene.run(&["--disk", "disk", "--report", "./disk"]),
        &["disk"],
    );
    assert_eq!(fs::read(scene.path("disk")).unwrap(), b"data");
}

fn analyze_gives_each_format_or_one_line() {
    let analyze = |path: &Path| {
        Command::new(BELLOWS)
            .args(["analyze", "--json"])
            .arg(path)
            .output()
            .unwrap()
    };
    let dir = TempDir::new().unwrap();
    let image = dir.path().join("guest, 1.raw");
    let rows: String = (0..102_400).map(|row| format!("row {row:>11}\n")).collect();
    fs::write(&image, &rows).unwrap();
    let analysis: Value = serde_json::from_slice(&analyze(&image).stdout).unwrap();
    let [lz4, zstd, auto] = ["lz4", "zstd", "auto"]
        .map(|name| analysis["formats"][name]["dram_bytes"].as_u64().unwrap());
    assert!(
        rows.len() as u64 > lz4 && lz4 > zstd && zstd > auto,
        "{analysis}"
    );
    for path in [dir.path(), &dir.path().join("absent")] {
        let output = analyze(path);
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && errors.lines().count() == 1,
            "{errors}"
        );
        assert!(errors.contains("cannot analyze"), "{errors}");
    }
}

fn cost_has_the_papers_break_even() {
    let scene = Scene::new("exit 0");
    let cost = |flags: &[&str]| {
        let mut command = scene.bellows(&["cost", "--json", "--paper"]);
        serde_json::from_slice::<Value>(&command.args(flags).output().unwrap().stdout).unwrap()
    };
    let near =
        |figure: &Value, expected: f64| (figure.as_f64().unwrap() / expected - 1.0).abs() < 0.005;
    // 25.1 cores are 3.14 CPUs, which draw 361 W. Eight idle DIMMs and their link draw 32.75 W.
    let Value::Object(mut paper) = cost(&[]) else {
        panic!()
    };
    let (money, carbon) = (paper["money"].take(), paper["carbon_kg"].take());
    assert!(near(&money["compression"]["upfront"], 1569.0), "{money}");
    assert!(near(&money["compression"]["yearly"], 379.4), "{money}");
    assert!(near(&money["dram"]["yearly"], 34.43), "{money}");
    assert!(near(&money["break_even_years"], 8.5), "{money}");
    assert!(near(&carbon["dram"]["upfront"], 517.1), "{carbon}");
    assert!(cost(&["--dram-price", "3"])["money"]["break_even_years"].is_null());
    assert_eq!(paper["prices"]["currency"], "USD");
    let euros = "cost --paper --currency eur --dram-price 4.5 --cpu-price 700 --kwh-price 0.3";
    let euros: Vec<_> = euros.split(' ').collect();
    let text = String::from_utf8(scene.bellows(&euros).output().unwrap().stdout).unwrap();
    let prices = "Prices in EUR: 4.5 for a GB of DRAM, 700 for a CPU of 8 cores, 0.3 for a kWh.";
    assert!(
        text.contains("cost in EUR over 5 years") && text.contains(prices),
        "{text}"
    );
    // The default for a kWh is in dollars.
    assert_refused(&mut scene.bellows(&euros[..8]), &["--kwh-price"]);
    let mut negative = scene.bellows(&["cost", "--kwh-price=-1"]);
    assert_refused(&mut negative, &["--kwh-price", "plain number"]);
}

fn doctor_fails_without_a_vmm() {
    let scene = Scene::new("exit 0");
    let output = scene
        .bellows(&["doctor"])
        .env("BELLOWS_QEMU", "absent")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    // With hardware KVM the built-in VMM is enough.
    let needed = !text.contains("ok    KVM");
    assert!(!needed || output.status.code() == Some(1));
    let subjects: Vec<_> = text
        .lines()
        .filter_map(|line| line.split_whitespace().nth(1))
        .collect();
    assert_eq!(
        subjects,
        [
            "kernel",
            "ptrace",
            "userfaultfd",
            "KVM",
            "swap",
            "tracking",
            "pinned",
            "huge",
            "spill",
            "QEMU",
            "Cloud",
            "Firecracker"
        ]
    );
    let qemu = text.lines().nth(9).unwrap();
    assert!(
        qemu.starts_with(if needed { "FAIL" } else { "warn" }) && qemu.contains("install"),
        "{qemu}"
    );
}

fn a_dead_vmm_is_quoted() {
    for (script, words) in [
        (
            "echo no luck >&2; echo at all >&2; exit 3",
            &["status 3", "no luck; at all"][..],
        ),
        ("kill -KILL $$", &["SIGKILL"]),
        ("exit 0", &["exited with status 0"]),
    ] {
        let scene = Scene::new(script);
        assert_refused(
            &mut scene.run(&["--report", "report", "--socket", "api"]),
            words,
        );
        assert_eq!(scene.report()["state"], "failed");
        assert_eq!(scene.files(), ["kernel", "report", "vmm"]);
    }
}

fn paths_reach_the_vmm_as_text() {
    let scene = Scene::new(r#"printf '%s\n' "$@" > args; ls -l /proc/$$/fd > fds"#);
    fs::write(scene.path("d,cache=none"), "data").unwrap();
    assert_refused(
        &mut scene.run(&["--disk", "d,cache=none,readonly=on"]),
        &["exited"],
    );
    let args = fs::read_to_string(scene.path("args")).unwrap();
    let after = |flag| {
        args.lines()
            .skip_while(|line| *line != flag)
            .nth(1)
            .unwrap()
    };
    let real = |name| scene.path(name).canonicalize().unwrap();
    assert_eq!(Path::new(after("-kernel")), real("kernel"));
    let file = real("d,cache=none").to_str().unwrap().replace(',', ",,");
    assert!(
        after("-drive").ends_with(&format!("readonly=on,file={file}")),
        "{args}"
    );
    assert!(
        after("-drive").contains("format=raw,cache=writeback"),
        "{args}"
    );

    let fds = fs::read_to_string(scene.path("fds")).unwrap();
    assert_eq!(fds.matches("[userfaultfd]").count(), 1, "{fds}");
    assert_eq!(
        fds.matches("memfd:").count(),
        1,
        "only RAM is inherited: {fds}"
    );
    assert!(!fds.contains("/dev/userfaultfd"), "{fds}");
}

fn the_socket_is_private_and_read_only() {
    let scene = Scene::new(SILENT_VMM);
    // As an earlier run that was killed would have left it.
    drop(UnixListener::bind(scene.path("api")).unwrap());
    let _running = scene.start(Stdio::null());
    assert_eq!(
        scene.path("api").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let (code, list) = scene.request("GET /v1/vms");
    assert_eq!((code, list.as_array().unwrap().len()), (200, 1));
    let (code, vm) = scene.request("GET /v1/vms/vm");
    assert_eq!(
        (code, &vm["state"], &vm["vmm"]),
        (200, &"starting".into(), &"qemu".into())
    );
    assert_eq!(vm["dram_bytes"], 256 << 20);
    assert_eq!(scene.request("GET /v1/vms/other").0, 404);
    assert_eq!(scene.request("DELETE /v1/vms/vm").0, 405);
}

fn a_socket_path_in_use_is_left_alone() {
    let scene = Scene::new("exit 0");
    let _listener = UnixListener::bind(scene.path("api")).unwrap();
    assert_refused(&mut scene.run(&["--socket", "api"]), &["listening"]);
    assert_refused(&mut scene.run(&["--socket", "kernel"]), &["not a socket"]);
    assert_eq!(scene.files(), ["api", "kernel", "vmm"]);
}

fn signals_leave_nothing_behind() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let scene = Scene::new(SILENT_VMM);
        let mut running = scene.start(Stdio::null());
        let children = scene.children();
        assert_eq!(children.map(is_alive), [true, true]);
        assert_eq!(running.end_with(signal), Some(128 + signal as i32));
        assert_eq!(children.map(is_alive), [false, false]);
        assert_eq!(scene.files(), ["kernel", "report", "vmm"]);
        assert_eq!(scene.report()["state"], "stopped");
    }
}

fn sigkill_leaves_no_process() {
    let scene = Scene::new(SILENT_VMM);
    let mut running = scene.start(Stdio::null());
    let children = scene.children();
    running.end_with(Signal::SIGKILL);
    wait_until("the VMM and the pager are gone", || {
        !children.into_iter().any(is_alive)
    });
}

fn the_terminal_is_raw_and_then_restored() {
    let scene = Scene::new(SILENT_VMM);
    let pty = nix::pty::openpty(None, None).unwrap();
    let flags = || tcgetattr(&pty.slave).unwrap().local_flags;
    let before = flags();
    let mut running = scene.start(pty.slave.try_clone().unwrap());
    wait_until("the terminal is raw", || {
        !flags().intersects(LocalFlags::ICANON | LocalFlags::ECHO)
    });
    assert!(flags().contains(LocalFlags::ISIG));
    running.end_with(Signal::SIGINT);
    assert_eq!(flags(), before);
}
