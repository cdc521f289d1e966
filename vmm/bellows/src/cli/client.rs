//! Requests to a daemon's REST API.

use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bellows_api::http::{self, Error};
use bellows_api::{DEFAULT_SOCKET, Name, Resume, Shutdown, Start, Suspend};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tungstenite::{HandshakeError, WebSocket};

/// For reading only: a change may wait for an image to be built or for DRAM to come back.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, clap::Args)]
pub(super) struct Client {
    /// The daemon's socket
    #[arg(long, value_name = "PATH", env = "BELLOWS_SOCKET", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
}

/// A path in the API. Only a checked [`Name`] can become part of one.
#[derive(Clone, Copy)]
pub(super) enum Route<'a> {
    Host,
    Upgrade,
    Vms,
    Vm(&'a Name),
    Start(&'a Name, Start),
    Stop(&'a Name, Shutdown),
    Reboot(&'a Name, Shutdown),
    Pause(&'a Name),
    Resume(&'a Name, Resume),
    Snapshot(&'a Name),
    Suspend(&'a Name, Suspend),
    Migrate(&'a Name),
    Restore,
    Clones,
    Drain,
    Transfers,
    Advice(&'a Name),
    Console(&'a Name),
    Blocks,
    Block(&'a Name),
    Usage {
        period: &'a Range<Timestamp>,
        format: &'static str,
    },
}

impl Route<'_> {
    fn path(self) -> String {
        let query = |how: Shutdown| {
            format!(
                "timeout_seconds={}&temporary={}",
                how.timeout_seconds, how.temporary
            )
        };
        match self {
            Self::Host => "/v1/host".into(),
            Self::Upgrade => "/v1/upgrade".into(),
            Self::Vms => "/v1/vms".into(),
            Self::Vm(name) => format!("/v1/vms/{}", name.as_str()),
            Self::Start(name, how) => {
                action(name, "start", &[("force", how.force), ("fresh", how.fresh)])
            }
            Self::Stop(name, how) => format!("/v1/vms/{}/stop?{}", name.as_str(), query(how)),
            Self::Reboot(name, how) => format!("/v1/vms/{}/reboot?{}", name.as_str(), query(how)),
            Self::Pause(name) => format!("/v1/vms/{}/pause", name.as_str()),
            Self::Resume(name, how) => action(name, "resume", &[("force", how.force)]),
            Self::Snapshot(name) => action(name, "snapshot", &[]),
            Self::Suspend(name, how) => action(name, "suspend", &[("temporary", how.temporary)]),
            Self::Migrate(name) => action(name, "migrate", &[]),
            Self::Restore => "/v1/restore".into(),
            Self::Clones => "/v1/clones".into(),
            Self::Drain => "/v1/drain".into(),
            Self::Transfers => "/v1/transfers".into(),
            Self::Advice(name) => format!("/v1/vms/{}/advice", name.as_str()),
            Self::Console(name) => format!("/v1/vms/{}/console", name.as_str()),
            Self::Blocks => "/v1/blocks".into(),
            Self::Block(name) => format!("/v1/blocks/{}", name.as_str()),
            Self::Usage { period, format } => {
                let Range { start, end } = period;
                format!("/v1/usage?from={start}&to={end}&format={format}")
            }
        }
    }
}

/// The path of something to do to a VM, with those of `flags` that are set.
fn action(vm: &Name, verb: &str, flags: &[(&str, bool)]) -> String {
    let mut path = format!("/v1/vms/{}/{verb}", vm.as_str());
    for (index, (flag, _)) in flags.iter().filter(|(_, is_set)| *is_set).enumerate() {
        path += &format!("{}{flag}=true", if index == 0 { '?' } else { '&' });
    }
    path
}

/// The body of an answer, as it came.
pub(super) struct Reply(pub(super) String);

impl Reply {
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.0).context("cannot understand the daemon's answer")
    }
}

/// The daemon understood a request and said no.
#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
pub(super) struct Refused {
    status: u16,
    detail: String,
}

impl Refused {
    fn new(status: u16, body: &[u8]) -> Self {
        let problem: Value = serde_json::from_slice(body).unwrap_or_default();
        let detail = match (problem["detail"].as_str(), problem["field"].as_str()) {
            (Some(detail), Some(field)) if !detail.contains(field) => {
                format!("{detail} (field: {field})")
            }
            (Some(detail), _) => detail.to_owned(),
            (None, _) => format!("the daemon answered with HTTP status {status}"),
        };
        Self { status, detail }
    }
}

impl Client {
    pub(super) fn get(&self, route: Route) -> Result<Reply> {
        self.call("GET", route, String::new())
    }

    /// Like [`Self::get`], for something that need not exist.
    pub(super) fn find(&self, route: Route) -> Result<Option<Reply>> {
        match self.get(route) {
            Err(error) if matches!(error.downcast_ref(), Some(Refused { status: 404, .. })) => {
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    pub(super) fn post(&self, route: Route, body: &impl Serialize) -> Result<Reply> {
        self.call("POST", route, serde_json::to_string(body)?)
    }

    /// A POST with no body.
    pub(super) fn trigger(&self, route: Route) -> Result<Reply> {
        self.call("POST", route, String::new())
    }

    pub(super) fn patch(&self, route: Route, body: &impl Serialize) -> Result<Reply> {
        self.call("PATCH", route, serde_json::to_string(body)?)
    }

    pub(super) fn delete(&self, route: Route) -> Result<()> {
        self.call("DELETE", route, String::new()).map(drop)
    }

    pub(super) fn upgrade(&self, route: Route) -> Result<WebSocket<UnixStream>> {
        let stream = self.connect()?;
        stream.set_read_timeout(Some(READ_TIMEOUT))?;
        match tungstenite::client(format!("ws://localhost{}", route.path()), stream) {
            Ok((socket, _)) => Ok(socket),
            Err(HandshakeError::Failure(tungstenite::Error::Http(response))) => {
                let body = response.body().as_deref().unwrap_or_default();
                bail!(Refused::new(response.status().as_u16(), body))
            }
            Err(HandshakeError::Failure(error)) => bail!("cannot open the console: {error}"),
            Err(HandshakeError::Interrupted(_)) => Err(self.silent()),
        }
    }

    fn connect(&self) -> Result<UnixStream> {
        let path = &self.socket;
        UnixStream::connect(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
                "no daemon is listening on {path:?}; start `bellows serve`, \
                 or name its socket with --socket or BELLOWS_SOCKET"
            ),
            ErrorKind::PermissionDenied => {
                anyhow!("permission denied on {path:?}; only its owner and its group may use it")
            }
            _ => anyhow!("cannot connect to {path:?}: {error}"),
        })
    }

    fn silent(&self) -> anyhow::Error {
        let (path, seconds) = (&self.socket, READ_TIMEOUT.as_secs());
        anyhow!("the daemon on {path:?} did not answer within {seconds} s")
    }

    fn call(&self, method: &str, route: Route, body: String) -> Result<Reply> {
        let (path, timeout) = (&self.socket, (method == "GET").then_some(READ_TIMEOUT));
        match http::call(self.connect()?, (method, &route.path()), body, timeout) {
            Ok((200..300, body)) => Ok(Reply(String::from_utf8_lossy(&body).into_owned())),
            Ok((status, body)) => bail!(Refused::new(status, &body)),
            Err(Error::Silent) => Err(self.silent()),
            Err(Error::HungUp) => bail!("the daemon on {path:?} hung up before it had answered"),
            Err(Error::NotHttp(error)) => bail!("{path:?} is not a Bellows daemon: {error}"),
            Err(Error::Local(error)) => bail!("cannot ask the daemon on {path:?}: {error}"),
        }
    }
}
