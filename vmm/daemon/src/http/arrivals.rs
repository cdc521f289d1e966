//! The routes by which another daemon sends a VM.

use std::io;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::time::timeout;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::app::App;
use super::extract::{Named, Object, discard};
use super::problem::{Answer, Problem};
use crate::daemon::Daemon;
use crate::snapshots::{NewArrival, Receipt, SILENCE, Ticket, Verdict};

/// Chunks of up to 64 KiB that may wait for the disk.
const BACKLOG: usize = 16;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(announce_arrival))
        .routes(routes!(withdraw_arrival))
        .routes(routes!(receive_snapshot))
        .routes(routes!(commit_arrival))
}

/// Checks and books a VM that another daemon is about to send.
#[utoipa::path(post, path = "/v1/arrivals", tag = "arrivals", request_body = NewArrival, responses(
    (status = 201, description = "Its DRAM is booked, until 20 s pass in silence", body = Ticket),
    (status = 409),
    (status = 500),
))]
async fn announce_arrival(
    State(app): State<App>,
    Object(arrival): Object<NewArrival>,
) -> Answer<(StatusCode, Json<Ticket>)> {
    let ticket = app.aside(|daemon| daemon.expect_arrival(arrival)).await?;
    Ok((StatusCode::CREATED, Json(ticket)))
}

/// Calls off an arrival that has not been committed.
#[utoipa::path(delete, path = "/v1/arrivals/{ticket}", tag = "arrivals", params(("ticket" = String, Path)), responses(
    (status = 204, description = "Its DRAM is free"),
))]
async fn withdraw_arrival(State(app): State<App>, Named(ticket): Named) -> Answer<StatusCode> {
    let work = move |daemon: &Daemon| daemon.withdraw_arrival(&ticket);
    app.aside(work).await.map(|()| StatusCode::NO_CONTENT)
}

/// Takes the VM's snapshot, which may have any length.
#[utoipa::path(put, path = "/v1/arrivals/{ticket}/snapshot", tag = "arrivals", params(("ticket" = String, Path)), request_body(content_type = "application/octet-stream"), responses(
    (status = 200, description = "What has come, for the sender to compare", body = Receipt),
    (status = 409),
    (status = 422),
    (status = 500),
))]
async fn receive_snapshot(
    State(app): State<App>,
    Named(ticket): Named,
    body: Body,
) -> Answer<Json<Receipt>> {
    let (sender, mut receiver) = mpsc::channel(BACKLOG);
    tokio::spawn(pass_on(body, sender));
    let chunks = std::iter::from_fn(move || receiver.blocking_recv());
    let work = move |daemon: &Daemon| daemon.receive(&ticket, chunks);
    app.aside(work).await.map(Json)
}

async fn pass_on(body: Body, chunks: mpsc::Sender<io::Result<Bytes>>) {
    let mut body = body.into_data_stream();
    loop {
        let chunk = match timeout(SILENCE, body.next()).await {
            Ok(None) => return,
            Ok(Some(chunk)) => chunk.map_err(io::Error::other),
            Err(_) => Err(io::Error::other("the source has fallen silent")),
        };
        let is_last = chunk.is_err();
        if chunks.send(chunk).await.is_err() || is_last {
            return discard(body);
        }
    }
}

/// Lets the VM run here. Asking again gives the same answer.
#[utoipa::path(post, path = "/v1/arrivals/{ticket}/commit", tag = "arrivals", params(("ticket" = String, Path)), responses(
    (status = 204, description = "The VM is this daemon's"),
    (status = 410),
    (status = 500),
))]
async fn commit_arrival(State(app): State<App>, Named(ticket): Named) -> Answer<StatusCode> {
    let work = move |daemon: &Daemon| daemon.commit_arrival(&ticket);
    match app.aside(work).await? {
        Verdict::Arrived => Ok(StatusCode::NO_CONTENT),
        Verdict::Refused(why) => Err(Problem::new(StatusCode::GONE, why)),
    }
}
