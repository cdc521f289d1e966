//! Command lines before and after they are rewritten, as a real QEMU takes them. No guest runs.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use bellows_drivers::{Line, Plan};
use bellows_process::rights;
use serde_json::{Value, json};

use crate::host::PATIENCE;

/// What a migration needs to be the same on both sides, and where memory is bound.
#[derive(Debug, PartialEq)]
struct Machine {
    sizes: Value,
    /// The name and size of each block of memory.
    blocks: Vec<[String; 2]>,
    memory_devices: Value,
    bindings: Vec<String>,
}

/// `~` is a byte that is not UTF-8.
fn line(text: &str) -> Line {
    let text = format!("-S -display none -nodefaults {text}");
    let byte = |byte| if byte == b'~' { 0xff } else { byte };
    let word = |word: &str| OsString::from_vec(word.bytes().map(byte).collect());
    Line::of_qemu(&text.split_whitespace().map(word).collect::<Vec<_>>()).unwrap()
}

/// Starts QEMU with `theirs`, and returns its answers on the monitor whose other end is `link`.
fn ask(
    mut command: Command,
    theirs: Vec<OwnedFd>,
    link: UnixStream,
    folder: &Path,
    questions: &[Value],
) -> Vec<Value> {
    rights::bequeath(&mut command, &theirs);
    let log = folder.join("log");
    command
        .current_dir(folder)
        .stderr(File::create(&log).unwrap());
    let mut qemu = command.spawn().unwrap();
    drop(theirs);
    link.set_read_timeout(Some(PATIENCE)).unwrap();
    let greeting = [json!({"execute": "qmp_capabilities"})];
    let text: String = greeting
        .iter()
        .chain(questions)
        .map(Value::to_string)
        .collect();
    // If QEMU has ended, its log says why.
    let _ = (&link).write_all(text.as_bytes());
    let lines = BufReader::new(&link).lines().map_while(Result::ok);
    let replies = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    let answers = replies.filter_map(|reply| reply.get("return").cloned());
    let answers: Vec<_> = answers.skip(1).take(questions.len()).collect();
    qemu.kill().unwrap();
    qemu.wait().unwrap();
    let log = fs::read(log).unwrap();
    assert_eq!(
        answers.len(),
        questions.len(),
        "{command:?}: {}",
        log.escape_ascii()
    );
    answers
}

fn ask_plain(line: &Line, folder: &Path, questions: &[Value]) -> Vec<Value> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut command = line.unchanged();
    let socket = format!("socket,id=test,fd={}", theirs.as_raw_fd());
    command.args(["-chardev", &socket, "-qmp", "chardev:test"]);
    ask(command, vec![theirs.into()], ours, folder, questions)
}

fn ask_rewritten(line: &Line, plan: &Plan, folder: &Path, questions: &[Value]) -> Vec<Value> {
    let (ram, agent) = (tempfile::tempfile().unwrap(), UnixStream::pair().unwrap());
    ram.set_len(plan.ram_bytes).unwrap();
    let mut new = (line.rewrite(plan, ram.as_raw_fd(), Some(agent.1.as_raw_fd()))).unwrap();
    new.theirs.extend([ram.into(), agent.1.into()]);
    ask(
        new.command,
        new.theirs,
        new.ours.unwrap().into(),
        folder,
        questions,
    )
}

fn human(command: &str) -> Value {
    json!({"execute": "human-monitor-command", "arguments": {"command-line": command}})
}

fn describe(ask: impl FnOnce(&[Value]) -> Vec<Value>) -> Machine {
    let answers = ask(&[
        json!({"execute": "query-memory-size-summary"}),
        human("info ramblock"),
        json!({"execute": "query-memory-devices"}),
        json!({"execute": "query-memdev"}),
    ]);
    let block = |row: &str| {
        let columns: Vec<_> = row.split_whitespace().collect();
        [columns[0], columns[4]].map(str::to_owned)
    };
    let mut blocks: Vec<_> = answers[1]
        .as_str()
        .unwrap()
        .lines()
        .skip(1)
        .map(block)
        .collect();
    let binding = |backend: &Value| {
        let keys = ["id", "host-nodes", "policy", "merge", "dump", "reserve"];
        json!(keys.map(|key| &backend[key])).to_string()
    };
    let mut bindings: Vec<_> = answers[3].as_array().unwrap().iter().map(binding).collect();
    blocks.sort();
    bindings.sort();
    Machine {
        sizes: answers[0].clone(),
        blocks,
        memory_devices: answers[2].clone(),
        bindings,
    }
}

const CONFIG: &str = r#"[machine]
type = "q35"
[memory]
size = "256"
slots = "2"
maxmem = "1G"
[object "a"]
qom-type = "memory-backend-memfd"
size = "256M"
host-nodes.0 = "0"
policy = "preferred"
[numa]
type = "node"
memdev = "a"
[object "d"]
qom-type = "memory-backend-ram"
size = "128M"
[device "dimm"]
driver = "pc-dimm"
memdev = "d""#;

pub fn qemu_makes_the_same_machine_of_a_rewritten_line() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let config = folder.join(OsString::from_vec(b"vm\xff.conf".into()));
    fs::write(config, CONFIG).unwrap();
    for name in ["disk", "-m", "image"] {
        File::create(folder.join(name))
            .unwrap()
            .set_len(2 << 20)
            .unwrap();
    }
    let (here, room) = (folder.display(), "-m 256,slots=4,maxmem=2G");
    let nodes = "-m 256 -numa node,memdev=a -numa node,memdev=b";
    for text in [
        "-m 1.3G",
        "-m 1000000k",
        "--m size=+0200.0001m",
        "-m 0x800000B -m 1g,",
        "-m 0",
        "-m 256 -machine memory.size=512M",
        "-M memory.size=0x10001000 -overcommit mem-lock=off",
        "-M isapc -m 64",
        "-M pc-i440fx-5.0 -m 256 -numa node,mem=128 -numa node,mem=128",
        "-M microvm",
        "-snapshot disk -m 256 -name -m -hdb -m -smbios type=1,serial=~",
        "-m 256 -M q35,memory-backend=r \
         -object size=256M,qom-type=memory-backend-ram,id=r,noshare",
        "-M memory_backend=r -object {'qom-type':'memory-backend-ram','id':'r','size':268435456}",
        &format!("-m 256 -mem-path {here}"),
        &format!(
            "{nodes} -object memory-backend-ram,id=a,size=128M,host-nodes=0,policy=bind \
             -object memory-backend-file,id=b,size=128M,mem-path={here},share=on,dump=off"
        ),
        &format!(
            "{room} -object memory-backend-ram,id=d,size=128M,merge=n -device pc-dimm,memdev=d \
             -object memory-backend-ram,id=v,size=1G -device virtio-mem-pci,memdev=v"
        ),
        &format!(
            "{room} -M q35,nvdimm=on -device nvdimm,memdev=i,unarmed=on \
             -object memory-backend-file,id=i,size=2M,mem-path=image,readonly=on"
        ),
        &format!("-readconfig {here}/vm~.conf"),
    ] {
        let line = line(text);
        let plan = line.plan(false).unwrap();
        let plain = describe(|questions| ask_plain(&line, folder, questions));
        let new = describe(|questions| ask_rewritten(&line, &plan, folder, questions));
        assert_eq!(new, plain, "{text}");
        let devices = plain.memory_devices.as_array().unwrap().iter();
        let dimms = devices.filter(|device| device["type"] == "dimm");
        let sizes = dimms
            .map(|dimm| &dimm["data"]["size"])
            .chain([&plain.sizes["base-memory"]]);
        let seen: u64 = sizes.map(|size| size.as_u64().unwrap()).sum();
        assert_eq!(plan.memory_bytes, seen, "{text}");
    }
}

pub fn added_devices_fit_beside_the_lines_own() {
    let folder = tempfile::tempdir().unwrap();
    let port = "-device virtio-serial -chardev null,id=old -device";
    for text in [
        "",
        "-M microvm",
        // As libvirt writes them, in the slot that is otherwise the first to be free.
        r#"-device {"driver":"virtio-rng-pci","addr":"0x2"}"#,
        &format!("{port} {{'driver':'virtserialport','chardev':'old','name':'other'}}"),
        &format!("{port} {{'driver':'virtserialport','chardev':'old','name':'org.bellows.agent'}}"),
        &format!("{port} virtserialport,chardev=old,name=org.bellows.agent,"),
    ] {
        let line = line(text);
        let plan = line.plan(true).unwrap();
        let answers = ask_rewritten(&line, &plan, folder.path(), &[human("info qtree")]);
        let tree = answers[0].as_str().unwrap();
        for part in [
            "dev: virtconsole",
            r#"chardev = "bellows-agent""#,
            r#"name = "org.bellows.agent""#,
            "deflate-on-oom = true",
        ] {
            assert_eq!(tree.matches(part).count(), 1, "{text}: {part} in {tree}");
        }
    }
}
