//! The daemon's options. Each is a flag, and a key of the same name in the configuration file.

use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use bellows_api::{MIB, Size};
use bellows_runtime::{Cores, MAX_DRAM};
use clap::builder::{PathBufValueParser, TypedValueParser};
use serde::{Deserialize, Deserializer, de};

const MAX_FILE_BYTES: u64 = MIB;

/// How a daemon is set up.
#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// DRAM to sell, such as 64G
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub(crate) dram: Option<Amount>,
    /// The API's Unix socket; access to it amounts to root [default: /run/bellows/bellows.sock]
    #[arg(long, value_name = "PATH", env = "BELLOWS_SOCKET", value_parser = path_flag())]
    #[serde(default, deserialize_with = "path_key")]
    pub(crate) socket: Option<PathBuf>,
    /// The group that may open the socket [default: the daemon's own]
    #[arg(long, value_name = "GROUP")]
    pub(crate) socket_group: Option<String>,
    /// The group that may buy DRAM through `bellows wrap`, and no more [default: the socket's]
    #[arg(long, value_name = "GROUP")]
    pub(crate) wrap_group: Option<String>,
    /// The daemon's own directory [default: /var/lib/bellows]
    #[arg(long, value_name = "DIR", value_parser = path_flag())]
    #[serde(default, deserialize_with = "path_key")]
    pub(crate) state_dir: Option<PathBuf>,
    /// Where spill files go; it must be on a disk [default: spill, in the state directory]
    #[arg(long, value_name = "DIR", value_parser = path_flag())]
    #[serde(default, deserialize_with = "path_key")]
    pub(crate) spill_dir: Option<PathBuf>,
    /// DRAM to set aside for each VM's processes [default: 16M]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub(crate) vm_overhead: Option<Amount>,
    /// Delete the VMs on exit, instead of leaving them running for the next daemon
    #[arg(long)]
    #[serde(default)]
    pub(crate) stop_vms_on_exit: bool,
    /// The share of one core for compression that the host asks for [default: 50]
    #[arg(long, value_name = "1..100")]
    pub(crate) ring_cpu_percent: Option<Percent>,
    /// Cores for background compression and read-ahead, such as 2,4-7 [default: none set aside]
    #[arg(long, value_name = "LIST")]
    pub(crate) offload_cpus: Option<Cores>,
    /// Also listen on TCP; needs a token, and TLS off loopback
    #[arg(long, value_name = "IP:PORT")]
    pub(crate) listen: Option<SocketAddr>,
    /// The file that holds the bearer token for TCP
    #[arg(long, value_name = "FILE", value_parser = path_flag())]
    #[serde(default, deserialize_with = "path_key")]
    pub(crate) token_file: Option<PathBuf>,
    /// The file that holds a second token, which opens only the metrics
    #[arg(long, value_name = "FILE", value_parser = path_flag())]
    #[serde(default, deserialize_with = "path_key")]
    pub(crate) metrics_token_file: Option<PathBuf>,
    /// The certificate chain for TLS, in PEM
    #[arg(long, value_name = "FILE", value_parser = path_flag())]
    #[serde(default, deserialize_with = "path_key")]
    pub(crate) tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", value_parser = path_flag())]
    #[serde(default, deserialize_with = "path_key")]
    pub(crate) tls_key: Option<PathBuf>,
    /// How the log on standard error is written [default: text]
    #[arg(long, value_name = "FORMAT", value_enum)]
    pub(crate) log_format: Option<LogFormat>,
    /// A TOML file with any of these options, such as dram = "64G"; flags override it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Bytes of the host's DRAM.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Size")]
pub struct Amount(pub u64);

impl TryFrom<Size> for Amount {
    type Error = anyhow::Error;

    fn try_from(size: Size) -> Result<Self> {
        ensure!(
            size.0 == 0 || size.0 >= MIB,
            "{size} is less than 1 MiB; write a size with its unit, such as \"64G\""
        );
        ensure!(size.0 <= MAX_DRAM.0, "{size} is more than {MAX_DRAM}");
        Ok(Self(size.0))
    }
}

impl FromStr for Amount {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<Size>()?.try_into()
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "u32")]
pub struct Percent(pub u32);

impl TryFrom<u32> for Percent {
    type Error = anyhow::Error;

    fn try_from(percent: u32) -> Result<Self> {
        ensure!(
            (1..=100).contains(&percent),
            "a share is 1 to 100, not {percent}"
        );
        Ok(Self(percent))
    }
}

impl FromStr for Percent {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<u32>()?.try_into()
    }
}

/// Refuses the paths that would pass for relative ones, and were surely meant otherwise.
fn check_path(path: PathBuf) -> Result<PathBuf> {
    let text = path.to_string_lossy();
    ensure!(
        !text.trim().is_empty(),
        "the path is empty; leave it out to get the default"
    );
    ensure!(
        !text.starts_with('~'),
        "only a shell knows what ~ means; write the whole path"
    );
    Ok(path)
}

fn path_flag() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(check_path)
}

fn path_key<'de, D: Deserializer<'de>>(key: D) -> Result<Option<PathBuf>, D::Error> {
    let path = check_path(PathBuf::deserialize(key)?);
    path.map(Some).map_err(de::Error::custom)
}

impl Options {
    /// These options, with those that are absent taken from the file, if one is named.
    pub(crate) fn over_file(self) -> Result<Self> {
        let Some(path) = &self.config else {
            return Ok(self);
        };
        let text = read(path).with_context(|| format!("cannot read {path:?}"))?;
        let file = parse(&text).map_err(|error| anyhow!("{path:?}, {error}"))?;
        let directory = path.parent().unwrap_or(path);
        let beside = |path: Option<PathBuf>| path.map(|path| directory.join(path));
        Ok(Self {
            dram: self.dram.or(file.dram),
            socket: self.socket.or(beside(file.socket)),
            socket_group: self.socket_group.or(file.socket_group),
            wrap_group: self.wrap_group.or(file.wrap_group),
            state_dir: self.state_dir.or(beside(file.state_dir)),
            spill_dir: self.spill_dir.or(beside(file.spill_dir)),
            vm_overhead: self.vm_overhead.or(file.vm_overhead),
            stop_vms_on_exit: self.stop_vms_on_exit || file.stop_vms_on_exit,
            ring_cpu_percent: self.ring_cpu_percent.or(file.ring_cpu_percent),
            offload_cpus: self.offload_cpus.or(file.offload_cpus),
            listen: self.listen.or(file.listen),
            token_file: self.token_file.or(beside(file.token_file)),
            metrics_token_file: self.metrics_token_file.or(beside(file.metrics_token_file)),
            tls_cert: self.tls_cert.or(beside(file.tls_cert)),
            tls_key: self.tls_key.or(beside(file.tls_key)),
            log_format: self.log_format.or(file.log_format),
            config: None,
        })
    }
}

fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_string(&mut text)?;
    ensure!(
        text.len() as u64 <= MAX_FILE_BYTES,
        "it is over {}",
        Size(MAX_FILE_BYTES)
    );
    Ok(text)
}

/// An error names the line and its key. toml's own would quote the line, which might hold a secret.
fn parse(text: &str) -> Result<Options> {
    let text = text.trim_start_matches('\u{feff}');
    toml::from_str(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let index = text.bytes().take(offset).filter(|&it| it == b'\n').count();
        let key = text.lines().nth(index).and_then(|it| it.split_once('='));
        let key = key.map_or(String::new(), |(key, _)| format!(", key {}", key.trim()));
        anyhow!("line {}{key}: {}", index + 1, error.message())
    })
}
