//! Calls to Cloud Hypervisor's HTTP API, on a socket that needs no name.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// A handle on the socket's inode, through which this process can connect.
pub struct Api(pub(super) OwnedFd);

/// The VMM understood a request and said no.
#[derive(Debug, thiserror::Error)]
#[error("Cloud Hypervisor refused {0}: {1}")]
pub(super) struct Refused(&'static str, String);

impl Api {
    /// Returns the handle, and the listener for the VMM to inherit.
    pub fn create() -> io::Result<(OwnedFd, UnixListener)> {
        let dir = tempfile::tempdir()?;
        // Going through the descriptor keeps the address short, however long TMPDIR is.
        let handle = File::open(dir.path())?;
        let path = format!("/proc/self/fd/{}/api", handle.as_raw_fd());
        let listener = UnixListener::bind(&path)?;
        Ok((Self::open(path.as_ref())?, listener))
    }

    /// Returns the handle of a socket, if something listens on it.
    pub fn open(path: &Path) -> io::Result<OwnedFd> {
        let mut options = File::options();
        let inode = options.read(true).custom_flags(libc::O_PATH).open(path)?;
        UnixStream::connect(format!("/proc/self/fd/{}", inode.as_raw_fd()))?;
        Ok(inode.into())
    }

    pub fn get(&self, endpoint: &'static str) -> Result<Value> {
        Ok(serde_json::from_slice(&self.call("GET", endpoint, "")?)?)
    }

    pub fn put(&self, endpoint: &'static str, body: Option<&Value>) -> Result<()> {
        self.call(
            "PUT",
            endpoint,
            &body.map(Value::to_string).unwrap_or_default(),
        )
        .map(drop)
    }

    /// Blocks until the VMM answers or dies.
    fn call(&self, method: &str, endpoint: &'static str, body: &str) -> Result<Vec<u8>> {
        let mut socket = UnixStream::connect(format!("/proc/self/fd/{}", self.0.as_raw_fd()))?;
        let length = if body.is_empty() {
            String::new()
        } else {
            format!("Content-Length: {}\r\n", body.len())
        };
        socket.write_all(
            format!(
                "{method} /api/v1/{endpoint} HTTP/1.1\r\nHost: localhost\r\n{length}\r\n{body}"
            )
            .as_bytes(),
        )?;
        let (mut response, mut chunk) = (Vec::new(), [0; 4096]);
        loop {
            if let Some((status, body)) = parse(&response)? {
                if status >= 300 {
                    bail!(Refused(endpoint, explain(body)));
                }
                return Ok(body.to_vec());
            }
            let read = socket.read(&mut chunk)?;
            ensure!(
                read > 0 && response.len() < MAX_RESPONSE_BYTES,
                "Cloud Hypervisor did not answer {endpoint}"
            );
            response.extend(&chunk[..read]);
        }
    }
}

/// The status and body of a response, once all of it has come.
fn parse(bytes: &[u8]) -> Result<Option<(u16, &[u8])>> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(start) = response.parse(bytes)? else {
        return Ok(None);
    };
    let length = response
        .headers
        .iter()
        .find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length = length.map_or(Ok(0), |header| {
        String::from_utf8_lossy(header.value).parse::<usize>()
    })?;
    Ok(response.code.zip(bytes[start..].get(..length)))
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
    use super::*;

    #[test]
    fn a_response_is_complete_only_with_its_whole_body() {
        let response = b"HTTP/1.1 500 \r\nContent-Length: 9\r\n\r\n[\"a\",\"b\"]";
        assert!((0..response.len()).all(|end| parse(&response[..end]).unwrap().is_none()));
        let (status, body) = parse(response).unwrap().unwrap();
        assert_eq!((status, explain(body).as_str()), (500, "a: b"));
        assert_eq!(
            parse(b"HTTP/1.1 204 \r\n\r\n").unwrap(),
            Some((204, &[][..]))
        );
    }
}
