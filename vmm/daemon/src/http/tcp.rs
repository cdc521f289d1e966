//! The API over TCP, which always takes a bearer token, and TLS off loopback.

use std::fs::File;
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::problem::Problem;
use crate::config::Options;

const MIN_TOKEN_BYTES: usize = 16;
const MAX_TOKEN_BYTES: usize = 4096;

/// A listening TCP socket.
pub struct Tcp {
    pub listener: TcpListener,
    pub tokens: Tokens,
    pub tls: Option<TlsAcceptor>,
}

impl Tcp {
    /// Listens if the options say where, once every check has passed.
    pub fn bind(options: &Options) -> Result<Option<Self>> {
        let Some(address) = options.listen else {
            let tokens = [&options.token_file, &options.metrics_token_file];
            let tls = [&options.tls_cert, &options.tls_key];
            ensure!(
                tokens.into_iter().chain(tls).all(Option::is_none),
                "token_file, metrics_token_file, tls_cert and tls_key protect TCP alone, and listen is not set"
            );
            return Ok(None);
        };
        ensure!(
            options.token_file.is_some() || options.metrics_token_file.is_some(),
            "listening on {address} needs a token_file or a metrics_token_file"
        );
        let tls = match (&options.tls_cert, &options.tls_key) {
            (Some(cert), Some(key)) => Some(acceptor(cert, key)?),
            (None, None) if address.ip().to_canonical().is_loopback() => None,
            (None, None) => bail!(
                "{address} is not a loopback address, so it needs TLS; set tls_cert and tls_key"
            ),
            _ => bail!("tls_cert and tls_key go together"),
        };
        let read = |key, path: &Option<PathBuf>| {
            let read =
                |path| Token::read(path).with_context(|| format!("cannot use {key} {path:?}"));
            path.as_deref().map(read).transpose()
        };
        let tokens = Tokens {
            all: read("token_file", &options.token_file)?,
            metrics: read("metrics_token_file", &options.metrics_token_file)?,
        };
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        Ok(Some(Self {
            listener,
            tokens,
            tls,
        }))
    }

    /// Where it listens, with the port that the kernel chose if that was 0.
    pub fn url(&self) -> Result<String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(format!("{scheme}://{}", self.listener.local_addr()?))
    }
}

fn acceptor(cert: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain: Vec<_> = CertificateDer::pem_file_iter(cert)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read tls_cert {cert:?}"))?;
    ensure!(
        !chain.is_empty(),
        "tls_cert {cert:?} holds no PEM certificate"
    );
    let pem = std::fs::read(key).with_context(|| format!("cannot read tls_key {key:?}"))?;
    // The parser's errors quote the file.
    let secret = PrivateKeyDer::from_pem_slice(&pem)
        .ok()
        .with_context(|| format!("tls_key {key:?} holds no unencrypted PEM key"))?;
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is a far lighter build"
    )]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, secret)
        .with_context(|| format!("cannot use tls_cert {cert:?} with tls_key {key:?}"))?;
    Ok(Arc::new(config).into())
}

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
struct Token(Arc<[u8]>);

impl Token {
    fn read(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        if file.metadata()?.mode() & 0o006 != 0 {
            tracing::warn!(?path, "the token file is open to every user");
        }
        let mut bytes = Vec::new();
        file.take(2 * MAX_TOKEN_BYTES as u64)
            .read_to_end(&mut bytes)?;
        let unmarked = bytes.strip_prefix("\u{feff}".as_bytes());
        let token = unmarked.unwrap_or(&bytes).trim_ascii();
        ensure!(
            (MIN_TOKEN_BYTES..=MAX_TOKEN_BYTES).contains(&token.len())
                && token.iter().all(u8::is_ascii_graphic),
            "a token is one word of {MIN_TOKEN_BYTES} to {MAX_TOKEN_BYTES} printable ASCII characters"
        );
        Ok(Self(token.into()))
    }

    fn is_in(&self, headers: &HeaderMap) -> bool {
        headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .is_some_and(|(scheme, token)| {
                scheme.eq_ignore_ascii_case("bearer")
                    && token.trim().as_bytes().ct_eq(&self.0).into()
            })
    }
}

/// The token that opens every route, and the one that opens only the metrics.
#[derive(Clone)]
pub struct Tokens {
    all: Option<Token>,
    metrics: Option<Token>,
}

impl Tokens {
    /// The one that opens every route, to show to another daemon.
    pub fn for_peers(&self) -> Option<String> {
        (self.all.as_ref()).map(|it| String::from_utf8_lossy(&it.0).into_owned())
    }

    /// Asks for a token on every path, known or not.
    pub fn guard(self, router: Router) -> Router {
        Router::new()
            .fallback_service(router)
            .layer(from_fn_with_state(self, authenticate))
    }
}

async fn authenticate(State(tokens): State<Tokens>, request: Request, next: Next) -> Response {
    let metrics = (tokens.metrics).filter(|_| request.uri().path() == "/metrics");
    let mut accepted = tokens.all.iter().chain(&metrics);
    if accepted.any(|token| token.is_in(request.headers())) {
        return next.run(request).await;
    }
    // Closing keeps a stranger from holding one of the connections.
    let headers = [
        (header::WWW_AUTHENTICATE, "Bearer"),
        (header::CONNECTION, "close"),
    ];
    let detail = "the bearer token is missing or wrong";
    (headers, Problem::new(StatusCode::UNAUTHORIZED, detail)).into_response()
}
