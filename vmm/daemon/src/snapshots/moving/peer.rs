//! Requests to another daemon. They block, and each has a connection of its own.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::body::{Body, Bytes, to_bytes};
use bellows_api::{Refusal, failed, invalid};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HOST, HeaderValue};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{self, pki_types::ServerName};

use super::address::Address;
use super::trust;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 64 << 10;

/// This daemon's own settings for TCP. It has no `Debug`, so that the token cannot reach a log.
pub struct Credentials {
    pub token: Option<String>,
    pub port: Option<u16>,
    pub certificate: Option<PathBuf>,
}

pub struct Peer {
    address: Address,
    authorization: HeaderValue,
    /// Made when it is first needed, unless the request has its own certificates.
    tls: Option<TlsConnector>,
    own_certificate: Option<PathBuf>,
    /// Where it first answered, and whether over TLS. A name may lead to another host the next time.
    found: Option<(SocketAddr, bool)>,
    runtime: Runtime,
}

/// A connection on which nothing has been sent.
pub struct Connection(SendRequest<Body>);

pub struct Answer {
    pub status: StatusCode,
    body: Bytes,
}

impl Answer {
    /// Why it is a refusal.
    pub fn detail(&self) -> String {
        let problem: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let detail = problem["detail"].as_str().map(str::to_owned);
        detail.unwrap_or_else(|| format!("it answered with HTTP status {}", self.status))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        ensure!(self.status.is_success(), self.detail());
        serde_json::from_slice(&self.body).context("its answer is not a Bellows daemon's")
    }
}

impl Peer {
    /// Checks the fields of a request. It asks the network nothing.
    pub fn new(
        to: &str,
        token: Option<&str>,
        ca: Option<&str>,
        own: &Credentials,
    ) -> Result<Self, Refusal> {
        let mut address = Address::parse(to, own.port).map_err(|error| invalid("to", error))?;
        let token = token.or(own.token.as_deref()).ok_or_else(|| {
            invalid(
                "token",
                "give the other daemon's token, since this one has none",
            )
        })?;
        let token = token.trim_start_matches('\u{feff}').trim();
        let is_word = !token.is_empty() && token.bytes().all(|it| it.is_ascii_graphic());
        let mut authorization = (HeaderValue::try_from(format!("Bearer {token}")).ok())
            .filter(|_| is_word)
            .ok_or_else(|| invalid("token", "a token is one word of printable ASCII characters"))?;
        authorization.set_sensitive(true);
        if ca.is_some() && !*address.tls.get_or_insert(true) {
            return Err(invalid("ca", "ca goes with https, and not with http"));
        }
        let tls = ca.map(|_| trust::connector(ca, None)).transpose();
        Ok(Self {
            address,
            authorization,
            tls: tls.map_err(|error| invalid("ca", error))?,
            own_certificate: own.certificate.clone(),
            found: None,
            runtime: (Builder::new_current_thread().enable_all().build()).map_err(failed)?,
        })
    }

    pub fn connect(&mut self) -> Result<Connection> {
        if let Some((at, tls)) = self.found {
            return self.connect_to(at, tls);
        }
        let places = (&*self.address.host, self.address.port).to_socket_addrs();
        let mut outcome = Err(anyhow!("its name has no address"));
        for at in places.context("cannot look up its name")? {
            let is_local = at.ip().to_canonical().is_loopback();
            outcome = match self.address.tls {
                Some(false) if !is_local => bail!("plain http goes only to loopback; use https"),
                // On loopback a daemon may have TLS or not.
                None if is_local => match self.connect_to(at, true) {
                    Err(error) if !is_distrust(&error) => self.connect_to(at, false),
                    outcome => outcome,
                },
                tls => self.connect_to(at, tls.unwrap_or(true)),
            };
            if outcome.as_ref().err().is_none_or(is_distrust) {
                break;
            }
        }
        outcome
    }

    fn connect_to(&mut self, at: SocketAddr, tls: bool) -> Result<Connection> {
        if tls && self.tls.is_none() {
            self.tls = Some(trust::connector(None, self.own_certificate.as_deref())?);
        }
        let connect = async {
            let stream = TcpStream::connect(at).await.context("cannot connect")?;
            stream.set_nodelay(true)?;
            let Some(connector) = self.tls.as_ref().filter(|_| tls) else {
                return handshake(stream).await;
            };
            let name = ServerName::try_from(self.address.host.clone())?;
            let stream = connector.connect(name, stream).await;
            handshake(stream.context("cannot set up TLS")?).await
        };
        let connection = self.wait(CONNECT_TIMEOUT, connect)??;
        self.found = Some((at, tls));
        Ok(connection)
    }

    /// Starts a request, which goes on while this thread [waits](Self::wait).
    pub fn begin(
        &self,
        Connection(mut sender): Connection,
        (method, path): (&str, &str),
        body: Body,
    ) -> Result<JoinHandle<Result<Answer>>> {
        let request = (Request::builder().method(method).uri(path))
            .header(HOST, self.address.to_string())
            .header(AUTHORIZATION, &self.authorization)
            .body(body)?;
        Ok(self.runtime.spawn(async move {
            let response = sender.send_request(request).await;
            let response = response.context("the connection broke")?;
            let status = response.status();
            let body = to_bytes(Body::new(response.into_body()), MAX_ANSWER_BYTES).await?;
            Ok(Answer { status, body })
        }))
    }

    /// A whole request.
    pub fn ask(
        &self,
        connection: Connection,
        route: (&str, &str),
        body: Vec<u8>,
        patience: Duration,
    ) -> Result<Answer> {
        let mut answer = self.begin(connection, route, body.into())?;
        let outcome = self.wait(patience, &mut answer);
        answer.abort();
        outcome??
    }

    pub fn wait<T>(&self, patience: Duration, work: impl Future<Output = T>) -> io::Result<T> {
        let outcome = self
            .runtime
            .block_on(async { timeout(patience, work).await });
        let silence = format!("it has not answered for {} s", patience.as_secs());
        outcome.map_err(|_| io::Error::new(ErrorKind::TimedOut, silence))
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<Connection> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(Connection(sender))
}

/// Whether the other side speaks TLS, and its certificate will not do.
fn is_distrust(error: &anyhow::Error) -> bool {
    let cause = (error.downcast_ref::<io::Error>()).and_then(|it| it.get_ref()?.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(_)))
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
