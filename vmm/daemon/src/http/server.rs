//! Accepts connections, and bounds how many there are and how long they may dawdle.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::socket::Socket;
use super::tcp::Tcp;

/// For each listener, so that the network cannot crowd out the socket. Further clients wait.
const MAX_CONNECTIONS: u32 = 512;
/// For a TLS handshake, for a request's head, and between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long connections, and then changes under way, get to finish when the server stops.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const NICE: i32 = -10;

/// Tells streams and connections that the server is stopping.
#[derive(Clone, Default)]
pub struct Closing(watch::Sender<bool>);

impl Closing {
    pub async fn wait(self) {
        // The channel cannot close while this holds a sender.
        let _ = self.0.subscribe().wait_for(|closing| *closing).await;
    }
}

/// One of a listener's connections. A WebSocket outlives its request, and keeps a clone.
#[derive(Clone)]
pub struct Connection {
    /// Who is there, for the log.
    pub peer: Arc<str>,
    _slot: Arc<OwnedSemaphorePermit>,
}

/// The thread that answers requests.
pub struct Server {
    closing: Closing,
    thread: JoinHandle<()>,
}

impl Server {
    pub fn start(
        socket: &Socket,
        tcp: Option<Tcp>,
        router: Router,
        closing: Closing,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("api-work")
            .on_thread_start(go_before_guests)
            .build()?;
        let inside = runtime.enter();
        let remote = tcp.map(|tcp| {
            let site = Site::new(tcp.tokens.guard(router.clone()), &closing);
            TcpListener::from_std(tcp.listener).map(|it| tokio::spawn(site.serve_tcp(it, tcp.tls)))
        });
        let remote = remote.transpose()?;
        let listener = UnixListener::from_std(socket.listener()?)?;
        let local = Site::new(router, &closing).serve_unix(listener);
        drop(inside);
        let thread = thread::Builder::new().name("api".into()).spawn(move || {
            go_before_guests();
            runtime.block_on(local);
            let _ = remote.map(|remote| runtime.block_on(remote));
            runtime.shutdown_timeout(STOP_TIMEOUT);
        })?;
        Ok(Self { closing, thread })
    }

    /// Accepts no more, ends the streams, and gives requests under way a moment to finish.
    pub fn stop(self) {
        self.closing.0.send_replace(true);
        // A panic there has been printed already.
        let _ = self.thread.join();
    }
}

/// Raises this thread's priority, so that busy vCPUs do not hold up answers. Threads and processes
/// that it starts have the usual one. Without `CAP_SYS_NICE` nothing changes.
fn go_before_guests() {
    let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the calls only read their arguments. On Linux they affect this thread alone.
    unsafe {
        if libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }) == 0 {
            libc::setpriority(libc::PRIO_PROCESS, 0, NICE);
        }
    }
}

/// What one listener serves.
#[derive(Clone)]
struct Site {
    router: Router,
    slots: Arc<Semaphore>,
    closing: Closing,
}

impl Site {
    fn new(router: Router, closing: &Closing) -> Self {
        Self {
            router,
            slots: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)),
            closing: closing.clone(),
        }
    }

    async fn serve_unix(self, mut listener: UnixListener) {
        while let Some((stream, _, slot)) = self.accept(&mut listener).await {
            let peer = stream.peer_cred().map_or_else(
                |_| "unknown".to_owned(),
                |peer| format!("uid {}", peer.uid()),
            );
            tokio::spawn(self.clone().converse(stream, peer, slot));
        }
    }

    async fn serve_tcp(self, mut listener: TcpListener, tls: Option<TlsAcceptor>) {
        while let Some((stream, address, slot)) = self.accept(&mut listener).await {
            // These fail only for a connection that has ended.
            let _ = stream.set_nodelay(true);
            let _ = setsockopt(&stream, sockopt::KeepAlive, &true);
            let (site, tls, peer) = (self.clone(), tls.clone(), address.to_string());
            tokio::spawn(async move {
                let Some(tls) = tls else {
                    return site.converse(stream, peer, slot).await;
                };
                if let Ok(Ok(stream)) = timeout(HEAD_TIMEOUT, tls.accept(stream)).await {
                    site.converse(stream, peer, slot).await;
                }
            });
        }
    }

    /// The next client, or none once the server is stopping and its clients have had time to go.
    async fn accept<L: Listener>(
        &self,
        listener: &mut L,
    ) -> Option<(L::Io, L::Addr, OwnedSemaphorePermit)> {
        let next = async {
            let slot = Arc::clone(&self.slots).acquire_owned().await.ok()?;
            let (stream, address) = listener.accept().await;
            Some((stream, address, slot))
        };
        tokio::select! {
            client = next => return client,
            () = self.closing.clone().wait() => {}
        }
        let _ = timeout(STOP_TIMEOUT, self.slots.acquire_many(MAX_CONNECTIONS)).await;
        None
    }

    async fn converse(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: String,
        slot: OwnedSemaphorePermit,
    ) {
        let connection = Connection {
            peer: peer.into(),
            _slot: Arc::new(slot),
        };
        let router = TowerToHyperService::new(self.router);
        let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(connection.clone());
            router.call(request)
        });
        let http = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        tokio::pin!(http);
        // A connection's errors are its client's business.
        tokio::select! {
            _ = &mut http => return,
            () = self.closing.wait() => http.as_mut().graceful_shutdown(),
        }
        let _ = http.await;
    }
}
