//! Saves, loads and adoptions, against a stand-in that keeps QEMU's run states and their rules.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use bellows_process::rights;
use nix::sys::socket::MsgFlags;
use serde_json::{Value, json};

use crate::driver::{Fatal, Monitor, Observation, Wanted};
use crate::qemu::header::Header;
use crate::qemu::header::tests::header;
use crate::qemu::monitor::{Owner, QemuMonitor};
use crate::qemu::state_file::StateFile;

const MEMORY: u64 = 1 << 30;

struct Qemu {
    socket: UnixStream,
    /// What it says of itself.
    header: Header,
    run_state: &'static str,
    migration: Option<&'static str>,
    stream: Option<File>,
    /// The guest's state, which grows each time that it runs.
    state: String,
    leaves_ram_out: bool,
    /// A command that it refuses.
    refuses: &'static str,
    heard: Vec<String>,
}

impl Qemu {
    fn serve(&mut self) {
        let (mut buffer, mut text) = ([0; 4096], Vec::new());
        while let Ok((length, mut fds)) =
            rights::receive(&self.socket, &mut buffer, MsgFlags::MSG_DONTWAIT)
        {
            text.extend(&buffer[..length]);
            self.stream = fds.pop().map(File::from).or(self.stream.take());
        }
        for line in String::from_utf8(text).unwrap().lines() {
            let request: Value = line.parse().unwrap();
            let command = request["execute"].as_str().unwrap();
            self.heard.push(command.to_owned());
            let answer = self.answer(command, &request["arguments"]);
            self.say(&match answer {
                Some(value) => json!({"id": request["id"], "return": value}),
                None => json!({"id": request["id"], "error": {"desc": "not now"}}),
            });
        }
    }

    fn answer(&mut self, command: &str, arguments: &Value) -> Option<Value> {
        match command {
            _ if command == self.refuses => return None,
            "cont" => {
                assert_ne!(self.migration, Some("active"));
                assert_ne!(self.run_state, "inmigrate");
                self.run_state = "running";
                self.state.push('+');
                self.say(&json!({"event": "RESUME"}));
            }
            "stop" if self.run_state == "running" => {
                self.run_state = "paused";
                self.say(&json!({"event": "STOP"}));
            }
            "migrate" | "migrate-incoming" => {
                let needed = if command == "migrate" {
                    "paused"
                } else {
                    "inmigrate"
                };
                assert!(self.run_state == needed && self.leaves_ram_out);
                self.migration = Some("active");
            }
            "migrate-set-capabilities" => {
                self.leaves_ram_out = arguments.to_string().contains("x-ignore-shared");
            }
            "query-migrate" => {
                return Some(json!({"status": self.migration, "error-desc": "oops"}));
            }
            "query-status" => {
                let running = self.run_state == "running";
                return Some(json!({"status": self.run_state, "running": running}));
            }
            "query-vm-generation-id" => {
                return Some(json!({"guid": self.header.generation_id.as_ref()?}));
            }
            "query-cpu-model-expansion" => {
                let mut props = json!({"vendor": self.header.cpu.vendor, "la57": false});
                (self.header.cpu.features.iter()).for_each(|name| props[name] = true.into());
                return Some(json!({"model": {"props": props}}));
            }
            "qom-get" if arguments["path"] == "/machine" => {
                return Some(json!(format!("{}-machine", self.header.machine)));
            }
            "query-balloon" => return Some(json!({"actual": MEMORY - 4096})),
            _ => {}
        }
        Some(json!({}))
    }

    fn end_migration(&mut self, status: &'static str) {
        assert_eq!(self.migration.replace(status), Some("active"));
        let mut stream = self.stream.take().unwrap();
        if self.run_state == "inmigrate" {
            stream.read_to_string(&mut self.state).unwrap();
            self.run_state = "paused";
        } else {
            stream.write_all(self.state.as_bytes()).unwrap();
            if status == "completed" {
                self.run_state = "postmigrate";
            }
        }
        self.say(&json!({"event": "MIGRATION", "data": {"status": status}}));
    }

    fn say(&self, message: &Value) {
        writeln!(&self.socket, "{message}").unwrap();
    }

    fn count(&self, command: &str) -> usize {
        self.heard.iter().filter(|it| *it == command).count()
    }
}

struct Scene {
    monitor: QemuMonitor,
    qemu: Qemu,
    /// What the next daemon would find.
    handles: (UnixStream, StateFile),
    wanted: Wanted,
}

fn owner(state: &StateFile) -> Owner {
    Owner::Bellows {
        memory_bytes: MEMORY,
        state: state.handle().unwrap().into(),
    }
}

impl Scene {
    fn new(state: StateFile, run_state: &'static str) -> Self {
        let (ours, socket) = UnixStream::pair().unwrap();
        Self {
            monitor: QemuMonitor::new(ours.try_clone().unwrap(), owner(&state)).unwrap(),
            qemu: Qemu {
                socket,
                header: header(),
                run_state,
                migration: None,
                stream: None,
                state: String::new(),
                leaves_ram_out: false,
                refuses: "",
                heard: Vec::new(),
            },
            handles: (ours, state),
            wanted: Wanted::default(),
        }
    }

    fn running() -> Self {
        let mut scene = Self::new(StateFile::new().unwrap(), "prelaunch");
        assert!(scene.want(true).unwrap().running);
        scene
    }

    fn restored() -> Self {
        let state = StateFile::new().unwrap();
        write!(state.begin(&header()).unwrap(), "old").unwrap();
        Self::new(state, "inmigrate")
    }

    fn want(&mut self, running: bool) -> Result<Observation> {
        self.wanted.running = running;
        for _ in 0..8 {
            self.monitor.poll(self.wanted)?;
            self.qemu.serve();
        }
        self.monitor.poll(self.wanted)
    }

    fn begin_save(&mut self) -> File {
        let file = tempfile::tempfile().unwrap();
        self.wanted.running = false;
        self.monitor.poll(self.wanted).unwrap();
        self.monitor.save(file.try_clone().unwrap()).unwrap();
        self.want(false).unwrap();
        file
    }

    fn save(&mut self) -> Result<(Header, String)> {
        let mut file = self.begin_save();
        if self.qemu.migration == Some("active") {
            assert!(self.monitor.saved().is_none());
            self.qemu.end_migration("completed");
            self.want(false)?;
        }
        self.monitor.saved().unwrap()?;
        let (header, offset) = Header::read(&file)?;
        file.seek(std::io::SeekFrom::Start(offset))?;
        Ok((header, std::io::read_to_string(file)?))
    }

    fn load(&mut self) {
        assert!(!self.monitor.load());
        self.want(self.wanted.running).unwrap();
        self.qemu.end_migration("completed");
        self.want(self.wanted.running).unwrap();
        assert!(self.monitor.load());
    }

    fn adopt(&mut self) {
        let (socket, state) = &self.handles;
        self.monitor = QemuMonitor::adopt(socket.try_clone().unwrap(), owner(state), 0).unwrap();
    }
}

#[test]
fn a_prepared_save_asks_nothing_else_during_the_pause() {
    let mut scene = Scene::running();
    scene.monitor.prepare_save();
    scene.want(true).unwrap();
    scene.qemu.serve();
    scene.qemu.heard.clear();
    scene.wanted.balloon_bytes = 1 << 20;
    scene.monitor.save(tempfile::tempfile().unwrap()).unwrap();
    scene.want(false).unwrap();
    scene.qemu.end_migration("completed");
    scene.want(false).unwrap();
    assert!(scene.monitor.saved().unwrap().is_ok());
    scene.qemu.heard.retain(|it| it != "query-migrate");
    assert_eq!(scene.qemu.heard, ["stop", "getfd", "migrate"]);
    assert!(scene.want(true).unwrap().running);
    assert_eq!(scene.qemu.count("balloon"), 1);
}

#[test]
fn a_guest_is_saved_anew_only_if_it_has_run() {
    let mut scene = Scene::running();
    for _ in 0..2 {
        assert_eq!(scene.save().unwrap(), (header(), "+".into()));
    }
    scene.want(true).unwrap();
    assert_eq!(scene.save().unwrap().1, "++");
    assert_eq!(scene.qemu.count("migrate"), 2);
}

#[test]
fn a_vm_without_a_generation_id_is_saved() {
    let mut scene = Scene::running();
    scene.qemu.header.generation_id = None;
    assert_eq!(scene.save().unwrap().0, scene.qemu.header);
}

#[test]
fn a_refused_save_says_why_and_can_be_tried_again() {
    for command in ["migrate-set-capabilities", "migrate"] {
        let mut scene = Scene::running();
        scene.qemu.refuses = command;
        assert!(scene.save().unwrap_err().to_string().contains("not now"));
        scene.qemu.refuses = "";
        assert!(scene.want(true).unwrap().running);
        assert_eq!(scene.save().unwrap().1, "++");
    }
}

#[test]
fn what_a_failed_save_wrote_is_never_used() {
    for is_adopted in [false, true] {
        let mut scene = Scene::running();
        scene.begin_save();
        scene.qemu.end_migration("failed");
        if is_adopted {
            scene.adopt();
            scene.want(false).unwrap();
        } else {
            scene.want(false).unwrap();
            let error = scene.monitor.saved().unwrap().unwrap_err();
            assert!(error.to_string().ends_with("oops"));
        }
        scene.qemu.state.push('!');
        assert_eq!(scene.save().unwrap().1, "+!");
    }
}

#[test]
fn a_guest_runs_again_once_an_abandoned_save_is_over() {
    for is_adopted in [false, true] {
        let mut scene = Scene::running();
        scene.begin_save();
        if is_adopted {
            scene.adopt();
        }
        assert!(!scene.want(true).unwrap().running);
        assert!(scene.monitor.saved().unwrap().is_err());
        scene.qemu.end_migration("completed");
        assert!(scene.want(true).unwrap().running);
    }
}

#[test]
fn an_adopted_guest_waits_for_its_disks_and_keeps_its_state() {
    let mut scene = Scene::running();
    scene.save().unwrap();
    scene.adopt();
    scene.qemu.refuses = "cont";
    for _ in 0..3 {
        assert!(!scene.want(true).unwrap_err().is::<Fatal>());
    }
    assert_eq!(scene.save().unwrap(), (header(), "+".into()));
    scene.qemu.refuses = "";
    assert!(scene.want(true).unwrap().running);
}

#[test]
fn a_state_is_loaded_only_when_asked_and_the_balloon_is_then_set() {
    let mut scene = Scene::restored();
    assert!(scene.want(true).unwrap().ready);
    assert_eq!(
        (scene.qemu.migration, scene.qemu.count("balloon")),
        (None, 0)
    );
    scene.load();
    assert_eq!(
        (&*scene.qemu.state, scene.qemu.count("balloon")),
        ("old+", 1)
    );
}

#[test]
fn a_restored_guest_that_has_not_run_is_saved_as_it_came() {
    let mut scene = Scene::restored();
    scene.load();
    let seen = scene.want(false).unwrap();
    assert_eq!((seen.running, seen.balloon.size_bytes), (false, 4096));
    assert_eq!(scene.save().unwrap(), (header(), "old".into()));
    assert_eq!(scene.qemu.count("migrate"), 0);
}

#[test]
fn a_restore_outlives_its_daemon() {
    for has_begun in [false, true] {
        let mut scene = Scene::restored();
        if has_begun {
            scene.monitor.load();
        }
        scene.want(false).unwrap();
        scene.adopt();
        scene.want(true).unwrap();
        scene.qemu.end_migration("completed");
        assert!(scene.want(true).unwrap().running);
        assert_eq!(scene.qemu.state, "old+");
    }
}

#[test]
fn a_cpu_is_refused_by_what_it_lacks() {
    let cases: [(&str, &[&str], &str); 2] = [
        ("GenuineIntel", &["avx2", "sse4.1"], "from GenuineIntel"),
        ("AuthenticAMD", &["sse4.1", "vaes"], "lacks: avx2"),
    ];
    for (vendor, features, words) in cases {
        let mut scene = Scene::restored();
        scene.qemu.header.cpu.vendor = vendor.into();
        scene.qemu.header.cpu.features = features.iter().map(|it| it.to_string()).collect();
        scene.want(false).unwrap();
        assert!(!scene.monitor.load());
        let error = scene.want(false).unwrap_err();
        assert!(
            error.is::<Fatal>() && error.to_string().ends_with(words),
            "{error}"
        );
        assert_eq!(scene.qemu.migration, None);
    }
}

#[test]
fn a_failed_load_is_fatal() {
    let mut scene = Scene::restored();
    scene.monitor.load();
    scene.want(false).unwrap();
    scene.qemu.end_migration("failed");
    assert!(scene.want(false).unwrap_err().is::<Fatal>());
}
