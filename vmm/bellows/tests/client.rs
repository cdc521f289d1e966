//! The commands that talk to a daemon: against `bellows serve`, and against a stand-in for answers
//! that it never gives.

mod skipping;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use libtest_mimic::Arguments;
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::skipping::trial;

const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows");

macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        [$((stringify!($test), $test as fn())),*]
    };
}

fn main() -> std::process::ExitCode {
    let anywhere = trials![
        mistakes_get_one_line,
        blocks_are_bought_changed_and_deleted,
        json_passes_through_and_controls_do_not,
        a_closed_stdout_is_quiet,
        top_outlives_its_daemon_and_restores_the_terminal,
    ];
    let with_guests = trials![
        a_vm_goes_from_create_to_rm,
        set_never_changes_a_neighbour,
        the_console_restores_the_terminal,
    ];
    let doctor = Command::new(BELLOWS).arg("doctor").output().unwrap();
    let findings = String::from_utf8(doctor.stdout).unwrap();
    let obstacle = findings.lines().find(|line| line.starts_with("FAIL"));
    let anywhere = anywhere.map(|(name, test)| trial(name, test, None));
    let with_guests = with_guests.map(|(name, test)| trial(name, test, obstacle));
    let trials = anywhere.into_iter().chain(with_guests).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A child that does not outlive its test.
struct Running(Child);

impl Running {
    fn terminate(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            kill(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM).unwrap();
        }
    }

    fn wait(&mut self) -> ExitStatus {
        wait_until("the command ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.terminate();
        self.wait();
    }
}

/// A folder with a socket in it, and whatever listens there.
struct Host {
    daemon: Option<Running>,
    dir: TempDir,
}

impl Host {
    fn empty() -> Self {
        // Spill files need a disk.
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        Self { daemon: None, dir }
    }

    fn serving() -> Self {
        let mut host = Self::empty();
        let socket = host.dir.path().join("api");
        let mut serve = Command::new(BELLOWS);
        serve
            .args(["serve", "--stop-vms-on-exit", "--dram", "1G", "--socket"])
            .arg(&socket);
        serve.arg("--state-dir").arg(host.dir.path().join("state"));
        host.daemon = Some(Running(serve.stderr(Stdio::null()).spawn().unwrap()));
        wait_until("the daemon listens", || {
            UnixStream::connect(&socket).is_ok()
        });
        host
    }

    /// Answers each path with a status and a body, and any other with 404.
    fn pretending(answers: Vec<(&'static str, u16, String)>) -> Self {
        let host = Self::empty();
        let listener = UnixListener::bind(host.dir.path().join("api")).unwrap();
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let path = head[0].split(' ').nth(1).unwrap();
                let answer = answers.iter().find(|answer| answer.0 == path);
                let (status, body) = answer.map_or((404, ""), |answer| (answer.1, &answer.2));
                let length = body.len();
                let head = format!("HTTP/1.1 {status} \r\nContent-Length: {length}\r\n\r\n");
                (&stream).write_all((head + body).as_bytes()).unwrap();
            }
        });
        host
    }

    /// Arguments are split at spaces, and a `+` stands for a space within one.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(BELLOWS);
        command.args(line.split(' ').map(|word| word.replace('+', " ")));
        command.current_dir(&self.dir).env("BELLOWS_SOCKET", "api");
        command.env("TERM", "xterm").env("NO_COLOR", "1");
        command.stdin(Stdio::null());
        command
    }

    fn ok(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        assert!(output.stderr.is_empty(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn json(&self, line: &str) -> Value {
        self.ok(&format!("{line} --json")).parse().unwrap()
    }

    fn refuses(&self, line: &str, cause: &str) {
        let output = self.command(line).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "{line}: {text}"
        );
        assert!(text.contains(cause), "{line}: {text}");
        assert_eq!(text.matches(char::is_control).count(), 1, "{text:?}");
        assert!(output.stdout.is_empty(), "{line}");
    }

    /// Boots the bare guest, by a relative path. It ends after one line of input.
    fn create(&self, flags: &str) -> Value {
        let image = bellows_images::bare_image().unwrap();
        fs::copy(image, self.dir.path().join("bare")).unwrap();
        self.json(&format!(
            "create {flags} --memory 128M --kernel bare --cmdline fill:size=8M+wait+verify"
        ))
    }
}

/// A command on a terminal of its own.
struct Session {
    command: Running,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Session {
    fn start(host: &Host, line: &str) -> Self {
        let size = Winsize {
            ws_row: 24,
            ws_col: 100,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        let pty = openpty(&size, None).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        let mut command = host.command(line);
        command.stdin(end()).stdout(end()).stderr(end());
        let session = Self {
            command: Running(command.spawn().unwrap()),
            keyboard: pty.master.into(),
            screen: Arc::default(),
        };
        let mut terminal = session.keyboard.try_clone().unwrap();
        let screen = Arc::clone(&session.screen);
        thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = terminal.read(&mut chunk) {
                screen.lock().unwrap().extend(&chunk[..length]);
            }
        });
        session
    }

    fn expect(&self, text: &str) {
        wait_until(&format!("{text:?} shows"), || {
            String::from_utf8_lossy(&self.screen.lock().unwrap()).contains(text)
        });
    }

    fn is_raw(&self) -> bool {
        let flags = tcgetattr(&self.keyboard).unwrap().local_flags;
        !flags.contains(LocalFlags::ICANON)
    }

    /// Ends the command with a key or else a signal, and checks what it leaves.
    fn end(&mut self, key: Option<u8>) {
        assert!(self.is_raw());
        match key {
            Some(key) => self.keyboard.write_all(&[key]).unwrap(),
            None => self.command.terminate(),
        }
        let expected = key.map_or(128 + Signal::SIGTERM as i32, |_| 0);
        assert_eq!(self.command.wait().code(), Some(expected));
        assert!(!self.is_raw());
    }
}

fn mistakes_get_one_line() {
    let host = Host::empty();
    for line in ["ls", "top", "console a", "rm a b", "block ls"] {
        host.refuses(line, "no daemon is listening on \"api\"");
    }
    host.refuses("ls --socket other", "\"other\"");
    for name in ["../host", "a/pause", "a?b", "a\r\nb", "%41"] {
        host.refuses(&format!("show {name}"), "a name has");
    }
    host.refuses("set a", "--keep-unused");
    host.refuses("set a --dram 5", "ambiguous");
    host.refuses("block create a", "--dram");
    host.refuses("create --memory 1G", "NAME");
    host.refuses("create a --memory 1G --dram 1G --block b", "--block");

    let host = Host::serving();
    for line in ["show a", "pause a", "rm a", "console a", "set a --dram 1G"] {
        host.refuses(line, "named \"a\"");
    }
    host.refuses("create a --memory 1G --kernel absent", "/absent");
}

fn blocks_are_bought_changed_and_deleted() {
    let host = Host::serving();
    let block = host.json("block create pool --dram 256M --keep-unused 8M");
    assert_eq!(block["dram_bytes"], 256 << 20);
    host.refuses("block create big --dram 1G", "768 MiB for sale");
    assert!(host.ok("set pool --dram 512M").contains("dram 512 MiB"));
    host.ok("block set pool --pages-per-visit 7 --min-uncompressed 1M");
    let block = host.json("block show pool");
    assert_eq!(block["pages_per_visit"], 7);
    assert_eq!(block["min_uncompressed_bytes"], 1 << 20);
    assert_eq!(block["keep_unused_bytes"], 8 << 20);
    assert_eq!(host.json("show pool"), block);
    assert!(host.ok("block ls").contains("pool"));
    assert!(host.ok("ls").contains("512 MiB sold"));
    assert_eq!(host.json("top")["host"]["sold_bytes"], 512 << 20);
    host.refuses("block rm absent pool", "\"absent\"");
    assert_eq!(host.json("block ls").as_array().unwrap().len(), 1);
}

fn json_passes_through_and_controls_do_not() {
    let vm = r#"{"z_new":1.50,"name":"a\u001b[2J","state":"new\u009b","reason":"x\ny\u007f"}"#;
    let bare = vm.replace(r"\u009b", "\u{9b}").replace(r"\u007f", "\x7f");
    let host = Host::pretending(vec![
        ("/v1/vms", 200, format!("[{bare}]")),
        ("/v1/vms/a", 200, bare.clone()),
        ("/v1/vms/a/pause", 200, bare),
        ("/v1/vms/b", 409, r#"{"detail":"no\u001b[2J\nway"}"#.into()),
        ("/v1/vms/c", 200, "<html>".into()),
    ]);
    assert_eq!(host.ok("show a --json"), format!("{vm}\n"));
    assert_eq!(host.ok("ls --json"), format!("[{vm}]\n"));
    for line in ["ls", "show a", "pause a", "top"] {
        let text = host.ok(line).replace('\n', "");
        assert!(text.contains("a [2J"), "{text:?}");
        assert!(!text.contains(char::is_control), "{text:?}");
    }
    host.refuses("show b", "no [2J way");
    host.refuses("show c --json", "cannot understand");
}

fn a_closed_stdout_is_quiet() {
    let host = Host::pretending(vec![("/v1/vms", 200, "[]".into())]);
    assert!(host.ok("completions bash").contains("--keep-unused"));
    for line in ["ls", "ls --json", "top", "completions zsh"] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = host.command(line).stdout(writer).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        assert!(output.stderr.is_empty(), "{line}: {output:?}");
    }
}

fn top_outlives_its_daemon_and_restores_the_terminal() {
    let mut host = Host::serving();
    let keys = [Some(b'q'), Some(0x03), None];
    let sessions = keys.map(|_| Session::start(&host, "top"));
    for session in &sessions {
        session.expect("host: 1 GiB");
    }
    host.daemon = None;
    for (mut session, key) in sessions.into_iter().zip(keys) {
        session.expect("stale: no daemon");
        session.end(key);
        session.expect("\x1b[?25h\x1b[?1049l");
    }
}

fn a_vm_goes_from_create_to_rm() {
    let host = Host::serving();
    assert_eq!(host.create("--name web --dram 64M")["block"], "web");
    assert_eq!(host.ok("pause web"), "web: paused: paused on request\n");
    assert_eq!(host.json("resume web")["state"], "running");
    assert_eq!(host.json("set web --dram 48M")["dram_bytes"], 48 << 20);
    wait_until("top shows the guest's memory", || {
        host.ok("top --once").contains("128 MiB [#")
    });
    assert!(host.ok("ls").contains("\nweb   running  web "));

    let mut command = host.command("console web");
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut console = Running(command.spawn().unwrap());
    let stdout = BufReader::new(console.0.stdout.take().unwrap());
    let mut lines = stdout.lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("waiting")));
    console.0.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(lines.any(|line| line.contains("intact")));
    assert!(console.wait().success());
    assert!(host.ok("console web").contains("bellows-guest: ready"));

    host.ok("rm web");
    assert_eq!(host.ok("ls --json"), "[]\n");
}

fn set_never_changes_a_neighbour() {
    let host = Host::serving();
    host.ok("block create pool --dram 128M");
    host.create("a --block pool");
    assert_eq!(host.json("set a --dram 160M")["name"], "pool");
    host.create("b --block pool");
    assert_eq!(host.create("c")["block"], "implicit");
    host.refuses("set a --dram 200M", "`bellows block set pool`");
    host.refuses("set c --keep-unused 1M", "`bellows block set implicit`");
    host.ok("block create c --dram 1M");
    host.refuses("set c --dram 2M", "both a block and a VM");
    assert_eq!(host.json("show pool")["dram_bytes"], 160 << 20);
    assert_eq!(host.json("show implicit")["keep_unused_bytes"], 0);
    host.ok("rm a b c");
}

fn the_console_restores_the_terminal() {
    let mut host = Host::serving();
    host.create("web --dram 64M");
    for key in [Some(0x1d), None] {
        let mut session = Session::start(&host, "console web");
        session.expect("waiting");
        session.end(key);
    }
    assert_eq!(host.json("show web")["state"], "running");
    let mut session = Session::start(&host, "console web");
    session.expect("waiting");
    host.daemon = None;
    assert_eq!(session.command.wait().code(), Some(1));
    assert!(!session.is_raw());
}
