//! Calls to Cloud Hypervisor's HTTP API, on a socket that needs no name.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellows_api::http;
use serde_json::Value;

/// A handle on the socket's inode, through which this process can connect.
pub struct Api(pub OwnedFd);

/// The VMM understood a request and said no.
#[derive(Debug, thiserror::Error)]
#[error("Cloud Hypervisor refused {0}: {1}")]
pub struct Refused(&'static str, String);

/// Returns the handle of a new socket, and the listener for the VMM to inherit.
pub fn create() -> io::Result<(OwnedFd, UnixListener)> {
    let dir = tempfile::tempdir()?;
    // Going through the descriptor keeps the address short, however long TMPDIR is.
    let handle = File::open(dir.path())?;
    let path = format!("/proc/self/fd/{}/api", handle.as_raw_fd());
    let listener = UnixListener::bind(&path)?;
    Ok((open(path.as_ref())?, listener))
}

/// Returns the handle of Cloud Hypervisor's API socket, if something listens on it.
pub fn open(path: &Path) -> io::Result<OwnedFd> {
    let mut options = File::options();
    let inode = options.read(true).custom_flags(libc::O_PATH).open(path)?;
    UnixStream::connect(format!("/proc/self/fd/{}", inode.as_raw_fd()))?;
    Ok(inode.into())
}

impl Api {
    pub fn get(&self, endpoint: &'static str) -> Result<Value> {
        Ok(serde_json::from_slice(&self.call("GET", endpoint, None)?)?)
    }

    pub fn put(&self, endpoint: &'static str, body: Option<&Value>) -> Result<()> {
        self.call("PUT", endpoint, body).map(drop)
    }

    /// Blocks until the VMM answers or dies.
    fn call(&self, method: &str, endpoint: &'static str, body: Option<&Value>) -> Result<Vec<u8>> {
        let socket = UnixStream::connect(format!("/proc/self/fd/{}", self.0.as_raw_fd()))?;
        let path = format!("/api/v1/{endpoint}");
        let body = body.map(Value::to_string).unwrap_or_default();
        let (status, answer) = http::call(socket, (method, &path), body, None)
            .with_context(|| format!("Cloud Hypervisor did not answer {endpoint}"))?;
        ensure!(status < 300, Refused(endpoint, explain(&answer)));
        Ok(answer)
    }
}

/// An error comes as a list of causes, the most general first.
fn explain(body: &[u8]) -> String {
    match serde_json::from_slice::<Vec<String>>(body) {
        Ok(causes) => causes[causes.len().saturating_sub(3)..].join(": "),
        Err(_) => String::from_utf8_lossy(body).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_refusal_gives_its_causes() {
        assert_eq!(super::explain(br#"["a","b"]"#), "a: b");
    }
}
