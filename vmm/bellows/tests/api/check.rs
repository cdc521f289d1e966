//! `bellows wrap --check`.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use tempfile::TempDir;

use crate::host::BELLOWS;

const EXAMPLE: &str = include_str!("../../../../deploy/libvirt/domain.xml");

/// A folder with VMMs that would fail if they were started.
struct Folder(TempDir);

struct Report {
    code: Option<i32>,
    text: String,
}

impl Report {
    /// Asserts that the lines of this kind are as many as `parts`, and that each has its part.
    #[track_caller]
    fn has(&self, kind: &str, parts: &[&str]) -> &Self {
        let lines = self.text.lines().map(str::trim_start);
        let lines: Vec<_> = lines.filter(|line| line.starts_with(kind)).collect();
        let fits = lines.iter().zip(parts).all(|(line, it)| line.contains(it));
        assert!(fits && lines.len() == parts.len(), "{}", self.text);
        self
    }
}

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["qemu", "cloud-hypervisor"] {
            symlink("/bin/false", folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    /// `domain` is both `web.xml` and standard input.
    fn check(&self, arguments: &str, domain: &str) -> Report {
        let path = self.0.path().join("web.xml");
        fs::write(&path, domain).unwrap();
        let output = Command::new(BELLOWS)
            .args(["wrap", "--check"])
            .args(arguments.split(' '))
            .current_dir(self.0.path())
            .stdin(fs::File::open(path).unwrap())
            .output()
            .unwrap();
        Report {
            code: output.status.code(),
            text: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        }
    }
}

pub fn a_line_gets_every_change_and_every_refusal() {
    let folder = Folder::new();
    let line = "./qemu -m 1G -device virtio-balloon -drive file=a,cache=none";
    let report = folder.check(&format!("--agent -- {line}"), "");
    (report.has("change:", &["RAM (1 GiB)", "agent", "monitor"]))
        .has("note:", &["deflate-on-oom", "direct I/O"])
        .has("ok:", &["can be wrapped in"]);
    assert_eq!(report.code, Some(0));

    let more = "-device vfio-pci,host=\u{1b}[2J -mem-prealloc -netdev vhost-user,id=n";
    let report = folder.check(&format!("--dram 8M -- {line} {more}"), "");
    (report.has(
        "refused:",
        &["vfio-pci", "-mem-prealloc", "vhost-user", "8 MiB"],
    ))
    .has("fix:", &["emulates", "remove it", "a tap", "at least"])
    .has("ok:", &[]);
    assert!(report.code == Some(1) && !report.text.contains('\u{1b}'));

    let line = "./cloud-hypervisor --memory size=1G,hugepages=on,prefault=on --fs tag=a --kernel k";
    let report = folder.check(&format!("-- {line}"), "");
    (report.has("change:", &["guest's RAM", "balloon", "API socket"]))
        .has("fix:", &["hugepages", "prefault"]);
    assert_eq!(report.code, Some(1));

    let report = folder.check("-- ./qemu --version", "");
    assert_eq!(report.has("ok:", &["unchanged"]).code, Some(0));
}

pub fn a_domain_is_told_what_to_edit() {
    let folder = Folder::new();
    for source in ["web.xml", "-"] {
        let report = folder.check(source, EXAMPLE);
        report.has("edit:", &[]).has("note:", &[]);
        assert_eq!(report.has("ok:", &["ok: this VM"]).code, Some(0));
    }
    let stock = "<domain type='kvm'><memory unit='GiB'>2</memory><devices>
        <emulator>/usr/libexec/qemu-kvm</emulator></devices></domain>";
    let report = folder.check("-", stock);
    (report.has("edit:", &["bellows-qemu", "'BELLOWS_DRAM' value='2048M'"]))
        .has("note:", &["autodeflate", "not /usr/libexec/qemu-kvm"]);
    assert!(report.code == Some(0) && report.text.contains("xmlns:qemu="));

    let passed_through = stock.replace("</devices>", "<hostdev type='pci'/></devices>");
    let report = folder.check("--dram 16M web.xml", &passed_through);
    report.has("refused:", &["<hostdev type='pci'> on line 2", "16 MiB"]);
    assert_eq!(report.code, Some(1));

    for (source, text, reason) in [
        ("absent.xml", "", "No such file"),
        ("/dev/zero", "", "longer than 10 MiB"),
        ("-", "error: failed to get domain 'web'", "not XML"),
        ("-", &"<domain>".repeat(1 << 20), "never closed"),
    ] {
        let report = folder.check(source, text);
        assert_eq!(report.has("bellows: error:", &[reason]).code, Some(1));
    }
}

pub fn a_domains_variables_are_read_as_the_emulator_reads_them() {
    let variables = [
        ("BELLOWS_AGENT", "yes"),
        ("BELLOWS_FORMAT", "tiny"),
        ("BELLOWS_LABELS", "team"),
        ("BELLOWS_NMAE", "web"),
        ("BELLOWS_DRAM", "256"),
    ];
    let variables = variables.map(|(key, it)| format!("<qemu:env name='{key}' value='{it}'/>"));
    let end = "</qemu:commandline>";
    let domain = EXAMPLE.replace(end, &(variables.concat() + end));
    let report = Folder::new().check("-", &domain);
    (report.has("refused:", &["DRAM=256 ", "FORMAT=tiny", "LABELS=team"]))
        .has("change:", &["RAM", "agent", "monitor"])
        .has("note:", &["BELLOWS_NMAE"])
        .has("edit:", &[]);
    assert_eq!(report.code, Some(1));
}

pub fn a_back_end_is_known_by_its_name() {
    let folder = Folder::new();
    for (name, refusals) in [("virtiofsd", &[][..]), ("nydusd", &["served by nydusd"])] {
        let program = folder.0.path().join(name);
        symlink("/bin/sleep", &program).unwrap();
        let listener = UnixListener::bind(program.with_extension("sock")).unwrap();
        let mut back_end = (Command::new(program).arg0("sleep").arg("60"))
            .stdin(OwnedFd::from(listener))
            .spawn()
            .unwrap();
        let chardev = format!("-chardev socket,id=c,path={name}.sock");
        let line = format!("-- ./qemu {chardev} -device vhost-user-fs-pci,chardev=c,tag=home");
        let report = folder.check(&line, "");
        back_end.kill().unwrap();
        back_end.wait().unwrap();
        report.has("refused:", refusals);
    }
}
