//! A client of the REST API, with one connection for each request.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Creating a VM may have to build its image first.
const TIMEOUT: Duration = Duration::from_secs(120);

/// The API behind a Unix socket.
#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
}

/// An answer, whatever its status.
#[derive(Debug)]
pub struct Response {
    /// The HTTP status.
    pub status: u16,
    /// The body.
    pub body: String,
}

impl Client {
    pub(crate) fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    pub(crate) fn connect(&self) -> Result<UnixStream> {
        UnixStream::connect(&self.socket).context("cannot connect to the API's socket")
    }

    /// Sends a request, with no body if `body` is null.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<Response> {
        // HTTP/1.0 has no chunks: the answer ends with the connection.
        let mut request = format!("{method} {path} HTTP/1.0\r\nHost: localhost\r\n");
        if body.is_null() {
            request += "\r\n";
        } else {
            let body = body.to_string();
            request += "Content-Type: application/json\r\n";
            request += &format!("Content-Length: {}\r\n\r\n{body}", body.len());
        }
        let mut stream = self.connect()?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(request.as_bytes())?;
        let mut answer = Vec::new();
        let read = stream.read_to_end(&mut answer);
        read.with_context(|| format!("no answer to {method} {path}"))?;
        let answer = String::from_utf8_lossy(&answer);
        let response = answer.split_once("\r\n\r\n").and_then(|(head, body)| {
            let status = head.split(' ').nth(1)?.parse().ok()?;
            let body = body.to_owned();
            Some(Response { status, body })
        });
        response.with_context(|| format!("{method} {path} answered {answer:?}"))
    }

    fn succeed(&self, method: &str, path: &str, body: &Value) -> Result<String> {
        let response = self.request(method, path, body)?;
        ensure!(
            (200..300).contains(&response.status),
            "{method} {path} answered {response:?}"
        );
        Ok(response.body)
    }

    /// The body of a `GET` that must succeed.
    pub fn text(&self, path: &str) -> Result<String> {
        self.succeed("GET", path, &Value::Null)
    }

    /// A `GET` that must succeed.
    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(path)?)?)
    }

    /// A `POST` that must succeed.
    pub fn post(&self, path: &str, body: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.succeed("POST", path, body)?)?)
    }

    /// A `PATCH` that must succeed.
    pub fn patch(&self, path: &str, body: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.succeed("PATCH", path, body)?)?)
    }

    /// A `DELETE` that must succeed.
    pub fn delete(&self, path: &str) -> Result<()> {
        self.succeed("DELETE", path, &Value::Null).map(drop)
    }
}

/// A whole-number field of an answer.
pub fn number(answer: &Value, field: &str) -> Result<u64> {
    let value = answer[field].as_u64();
    value.with_context(|| format!("there is no number {field} in {answer}"))
}
