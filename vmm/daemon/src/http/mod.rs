//! The REST API. One thread answers every request; whatever can block goes to a pool beside it.

mod app;
mod arrivals;
mod extract;
mod metrics;
mod openapi;
mod problem;
mod routes;
mod server;
mod snapshots;
mod socket;
mod spreadsheet;
mod streams;
mod tcp;

use std::sync::Arc;

use anyhow::Result;
use bellows_api::VmStatus;

use self::app::App;
use self::server::{Closing, Server};
pub use self::socket::Socket;
pub use self::tcp::Tcp;
use crate::daemon::Daemon;

/// Serves every route of a host.
pub fn serve(daemon: Arc<Daemon>, socket: &Socket, tcp: Option<Tcp>) -> Result<Server> {
    let closing = Closing::default();
    let app = App {
        daemon,
        closing: closing.clone(),
    };
    Server::start(socket, tcp, routes::all(app)?, closing)
}

/// Serves the read-only routes for the rest of the process's life. `vms` runs on the server's only
/// thread, so it must not wait on a VMM or a pager.
pub fn serve_status(
    socket: &Socket,
    vms: impl Fn() -> Vec<VmStatus> + Send + Sync + 'static,
) -> Result<()> {
    Server::start(socket, None, routes::read_only(vms), Closing::default()).map(drop)
}
