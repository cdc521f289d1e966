//! The one HTTP client, for the daemon's API and for a VMM's. It blocks, and makes one request on
//! a socket that is already connected.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;

const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// Why no whole answer came.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The time ran out.
    #[error("it did not answer in time")]
    Silent,
    /// The server closed the connection.
    #[error("it hung up before it had answered")]
    HungUp,
    /// What came is not HTTP.
    #[error(transparent)]
    NotHttp(hyper::Error),
    /// This process could not make the request.
    #[error(transparent)]
    Local(#[from] io::Error),
}

/// Returns the answer's status and body. `body` is JSON, or empty.
pub fn call(
    socket: UnixStream,
    (method, path): (&str, &str),
    body: String,
    timeout: Option<Duration>,
) -> Result<(u16, Vec<u8>), Error> {
    let request = (Request::builder().method(method).uri(path))
        .header(header::HOST, "localhost")
        .header(header::CONTENT_TYPE, "application/json");
    let request = request.body(body).map_err(io::Error::other)?;
    let broken = |error: hyper::Error| match error.is_parse() {
        true => Error::NotHttp(error),
        false => Error::HungUp,
    };
    socket.set_nonblocking(true)?;
    let exchange = async {
        let socket = TokioIo::new(tokio::net::UnixStream::from_std(socket)?);
        let (mut sender, connection) = http1::handshake(socket).await.map_err(broken)?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await.map_err(broken)?;
        let status = response.status().as_u16();
        let body = Limited::new(response, MAX_RESPONSE_BYTES).collect().await;
        Ok((status, body.map_err(|_| Error::HungUp)?.to_bytes().into()))
    };
    let limited = async { tokio::time::timeout(timeout.unwrap_or(Duration::MAX), exchange).await };
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let outcome = builder.enable_all().build()?.block_on(limited);
    outcome.unwrap_or(Err(Error::Silent))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;

    /// What a request gets from a server that says `answer`, and then hangs up or not.
    fn exchange(answer: &[u8], hang_up: bool) -> Result<(u16, Vec<u8>), Error> {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let _open = (!hang_up).then(|| theirs.try_clone().unwrap());
        let timeout = answer.is_empty() && !hang_up;
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut lines = BufReader::new(&theirs).lines().map_while(Result::ok);
                lines.find(String::is_empty);
                let _ = (&theirs).write_all(answer);
            });
            let timeout = timeout.then_some(Duration::from_millis(50));
            call(ours, ("GET", "/"), String::new(), timeout)
        })
    }

    #[test]
    fn a_response_is_complete_only_with_its_whole_body() {
        let response = b"HTTP/1.1 500 \r\nContent-Length: 9\r\n\r\n[\"a\",\"b\"]";
        let is_cut = |end| matches!(exchange(&response[..end], true), Err(Error::HungUp));
        assert!((0..response.len()).all(is_cut));
        let whole = exchange(response, false).unwrap();
        assert_eq!(whole, (500, br#"["a","b"]"#.to_vec()));
        let empty = exchange(b"HTTP/1.1 204 \r\n\r\n", false).unwrap();
        assert_eq!(empty, (204, Vec::new()));
    }

    #[test]
    fn silence_and_nonsense_are_told_apart() {
        assert!(matches!(exchange(b"", false), Err(Error::Silent)));
        let nonsense = exchange(b"SSH-2.0\r\n", false);
        assert!(matches!(nonsense, Err(Error::NotHttp(_))));
    }
}
