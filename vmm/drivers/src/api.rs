//! Calls to Cloud Hypervisor's or Firecracker's HTTP API, on a socket that needs no name.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, absolute};

use anyhow::{Context, Result, anyhow, ensure};
use bellows_api::http;
use serde_json::Value;

/// A handle on the socket's inode, through which this process can connect.
pub struct Api(pub OwnedFd);

/// The VMM understood a request and said no.
#[derive(Debug, thiserror::Error)]
#[error("the VMM refused {0}: {1}")]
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

/// Returns the handle of a VMM's API socket, if something listens on it.
pub fn open(path: &Path) -> io::Result<OwnedFd> {
    let mut options = File::options();
    let inode = options.read(true).custom_flags(libc::O_PATH).open(path)?;
    UnixStream::connect(format!("/proc/self/fd/{}", inode.as_raw_fd()))?;
    Ok(inode.into())
}

/// A path as JSON can hold it.
pub fn path_text(path: &Path) -> Result<String> {
    let text = absolute(path)?.into_os_string().into_string();
    text.map_err(|_| anyhow!("this VMM needs {path:?} to be UTF-8; use QEMU"))
}

impl Api {
    pub fn get(&self, path: &'static str) -> Result<Value> {
        Ok(serde_json::from_slice(&self.call("GET", path, None)?)?)
    }

    pub fn put(&self, path: &'static str, body: Option<&Value>) -> Result<()> {
        self.call("PUT", path, body).map(drop)
    }

    pub fn patch(&self, path: &'static str, body: &Value) -> Result<()> {
        self.call("PATCH", path, Some(body)).map(drop)
    }

    /// Blocks until the VMM answers or dies.
    fn call(&self, method: &str, path: &'static str, body: Option<&Value>) -> Result<Vec<u8>> {
        let socket = UnixStream::connect(format!("/proc/self/fd/{}", self.0.as_raw_fd()))?;
        let body = body.map(Value::to_string).unwrap_or_default();
        let (status, answer) = http::call(socket, (method, path), body, None)
            .with_context(|| format!("the VMM did not answer {path}"))?;
        // That says nothing of the request.
        ensure!(status != 503, "the VMM's API has too many connections");
        ensure!(status < 300, Refused(path, explain(&answer)));
        Ok(answer)
    }
}

/// Cloud Hypervisor gives a list of causes, the most general first, and Firecracker one message.
fn explain(body: &[u8]) -> String {
    let answer: Value = serde_json::from_slice(body).unwrap_or_default();
    let causes = answer
        .as_array()
        .into_iter()
        .flatten()
        .chain(answer.get("fault_message"));
    match &causes.filter_map(Value::as_str).collect::<Vec<_>>()[..] {
        [] => String::from_utf8_lossy(body).into_owned(),
        causes => causes[causes.len().saturating_sub(3)..].join(": "),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_refusal_gives_its_causes() {
        assert_eq!(super::explain(br#"["a","b"]"#), "a: b");
        assert_eq!(super::explain(br#"{"fault_message":"a"}"#), "a");
    }
}
