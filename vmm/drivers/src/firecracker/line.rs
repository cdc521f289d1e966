//! Firecracker's command line, and its jailer's, which has that after `--`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};

use bellows_api::MIB;

use super::config::{self, DEFAULT_MEMORY_MIB};
use super::setup::Setup;
use crate::findings::Findings;
use crate::plan::{Control, Plan, Word};

const DEFAULT_SOCKET: &str = "/run/firecracker.socket";
const DEFAULT_JAILS: &str = "/srv/jailer";

pub fn is_probe(arguments: &[OsString]) -> bool {
    let questions = [
        "-h",
        "--help",
        "--version",
        "--snapshot-version",
        "--describe-snapshot",
    ];
    questions.iter().any(|question| has(arguments, question))
}

fn has(words: &[OsString], flag: &str) -> bool {
    words.iter().any(|word| word == flag)
}

fn value<'a>(words: &'a [OsString], flag: &str) -> Option<&'a OsStr> {
    let pair = words.windows(2).find(|pair| pair[0] == flag)?;
    Some(&pair[1])
}

/// The folder that a jailer with these arguments makes Firecracker's root.
fn jail_of(jailer: &[OsString]) -> Option<PathBuf> {
    let base = value(jailer, "--chroot-base-dir").unwrap_or(DEFAULT_JAILS.as_ref());
    let program = Path::new(value(jailer, "--exec-file")?)
        .canonicalize()
        .ok()?;
    Some(
        Path::new(base)
            .join(program.file_name()?)
            .join(value(jailer, "--id")?)
            .join("root"),
    )
}

/// The memory that a configuration file gives the guest. One that is a pipe is left for Firecracker.
fn review_config(path: &Path, findings: &mut Findings) -> Option<u64> {
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        return None;
    }
    let config = File::open(path)
        .map_err(Into::into)
        .and_then(|file| config::amend(file, findings));
    let config = config.inspect_err(|error| {
        findings.refuse(
            format_args!("--config-file {path:?}"),
            format_args!("cannot be read: {error:#}"),
            "correct that",
        );
    });
    let size = config.ok()?["machine-config"]["mem_size_mib"].as_u64();
    Some(size.unwrap_or(DEFAULT_MEMORY_MIB).saturating_mul(MIB))
}

/// The plan is of use only if `findings` gains no objection.
pub fn plan(arguments: &[OsString], agent: bool, findings: &mut Findings) -> Plan {
    let is_jailed = has(arguments, "--exec-file");
    let mut halves = arguments.splitn(2, |word| word == "--");
    let jailer = is_jailed
        .then(|| halves.next())
        .flatten()
        .unwrap_or_default();
    let own = halves.next().unwrap_or_default();
    let mut words: Vec<Word> = jailer.iter().map(Word::from).collect();
    words.extend(is_jailed.then(|| "--".into()));

    let config_file = value(own, "--config-file").map(PathBuf::from);
    let outside = |path: &PathBuf| match is_jailed {
        true => Some(jail_of(jailer)?.join(path.strip_prefix("/").unwrap_or(path))),
        false => Some(path.clone()),
    };
    let known_bytes =
        (config_file.as_ref().and_then(outside)).and_then(|path| review_config(&path, findings));
    if config_file.is_none() {
        findings.note("a VM that is described through the API has only the balloon that it is given there; give it one with deflate_on_oom and stats_polling_interval_s");
    }
    if agent {
        findings.refuse("--agent", "works only with QEMU", "leave it out");
    }

    let hides_api = has(own, "--no-api") && config_file.is_some();
    let mut api_socket = PathBuf::from(value(own, "--api-sock").unwrap_or(DEFAULT_SOCKET.as_ref()));
    let mut kept = own.iter();
    while let Some(word) = kept.next() {
        match word.to_str() {
            Some("--no-api") if hides_api => {}
            Some("--api-sock") if hides_api => _ = kept.next(),
            _ => words.push(word.into()),
        }
    }
    if hides_api {
        let folder = if is_jailed {
            "/run".into()
        } else {
            std::env::temp_dir()
        };
        api_socket = folder.join(format!("bellows-api-{}", std::process::id()));
        words.extend(["--api-sock".into(), api_socket.clone().into()]);
        findings.change("an API socket that has no name is added for Bellows");
    }
    if !has(own, "--level") {
        words.extend(["--level".into(), "Warning".into()]);
        findings.change(
            "the log's level is Warning, since Info has lines for each request of Bellows'",
        );
    }
    findings.change("the guest's RAM becomes a file, which Bellows pages");

    let daemonizes = has(jailer, "--daemonize");
    let id = value(if is_jailed { jailer } else { own }, "--id");
    Plan {
        name: id.map(|id| id.to_string_lossy().into_owned()),
        forks: 2 * u32::from(daemonizes) + u32::from(has(jailer, "--new-pid-ns")),
        firecracker: Some(Setup {
            config_file,
            api_socket,
            hides_api,
            daemonizes,
        }),
        ..Plan::new(known_bytes, Control::Found, words)
    }
}
