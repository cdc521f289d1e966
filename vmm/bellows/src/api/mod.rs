//! The REST API. One thread answers every request; whatever can block goes to a pool beside it.

mod extract;
mod metrics;
mod openapi;
mod problem;
mod routes;
mod server;
mod socket;
mod streams;
mod tcp;

use std::sync::Arc;

use anyhow::Result;

use self::server::Closing;
pub use self::server::Server;
pub use self::socket::Socket;
pub use self::tcp::{Tcp, TcpSettings};
use crate::daemon::Daemon;

/// What the routes share.
#[derive(Clone)]
struct App {
    daemon: Arc<Daemon>,
    closing: Closing,
}

/// Serves every route of a host.
pub fn serve(daemon: Arc<Daemon>, socket: &Socket, tcp: Option<Tcp>) -> Result<Server> {
    let closing = Closing::default();
    let app = App {
        daemon,
        closing: closing.clone(),
    };
    Server::start(socket, tcp, routes::all(app)?, closing)
}
