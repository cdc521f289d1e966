//! The routes that save VMs, bring them back and move them.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bellows_api::{
    Drain, Drained, Migrated, Migration, NewClones, NewSnapshot, Restore, Saved, Suspend, Transfer,
    VmStatus,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::app::App;
use super::extract::{Named, Object, Parameters};
use super::problem::Answer;
use crate::daemon::Daemon;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(snapshot_vm))
        .routes(routes!(restore_vm))
        .routes(routes!(clone_vms))
        .routes(routes!(suspend_vm))
        .routes(routes!(migrate_vm))
        .routes(routes!(drain_host))
        .routes(routes!(list_transfers))
}

/// Writes a VM's memory and devices to a file.
#[utoipa::path(post, path = "/v1/vms/{name}/snapshot", tag = "snapshots", params(("name" = String, Path)), request_body = NewSnapshot, responses(
    (status = 200, description = "The file is on the disk", body = Saved),
    (status = 409),
    (status = 500),
))]
async fn snapshot_vm(
    State(app): State<App>,
    Named(name): Named,
    Object(request): Object<NewSnapshot>,
) -> Answer<Json<Saved>> {
    let work = move |daemon: &Daemon| daemon.snapshot(&name, &request);
    app.aside(work).await.map(Json)
}

/// Admits a VM, and has it go on from a snapshot.
#[utoipa::path(post, path = "/v1/restore", tag = "snapshots", request_body = Restore, responses(
    (status = 201, description = "Its guest runs, and the file is whole", body = VmStatus, headers(("Location" = String))),
    (status = 409),
    (status = 500),
))]
async fn restore_vm(State(app): State<App>, Object(request): Object<Restore>) -> Answer<Response> {
    let vm = app.aside(move |daemon| daemon.restore(&request)).await?;
    let headers = [(header::LOCATION, format!("/v1/vms/{}", vm.name))];
    Ok((StatusCode::CREATED, headers, Json(vm)).into_response())
}

/// Makes several VMs from a snapshot, or none.
#[utoipa::path(post, path = "/v1/clones", tag = "snapshots", request_body = NewClones, responses(
    (status = 201, description = "Their guests run", body = [VmStatus]),
    (status = 409),
    (status = 500),
))]
async fn clone_vms(
    State(app): State<App>,
    Object(request): Object<NewClones>,
) -> Answer<(StatusCode, Json<Vec<VmStatus>>)> {
    let vms = app.aside(move |daemon| daemon.clone_vms(&request)).await?;
    Ok((StatusCode::CREATED, Json(vms)))
}

/// Saves a VM in the state directory until its next start.
#[utoipa::path(post, path = "/v1/vms/{name}/suspend", tag = "snapshots", params(("name" = String, Path), Suspend), responses(
    (status = 200, description = "It holds no DRAM", body = VmStatus),
    (status = 409),
    (status = 422),
    (status = 500),
))]
async fn suspend_vm(
    State(app): State<App>,
    Named(name): Named,
    Parameters(how): Parameters<Suspend>,
) -> Answer<Json<VmStatus>> {
    let work = move |daemon: &Daemon| daemon.suspend(&name, how);
    app.aside(work).await.map(Json)
}

/// Moves a running VM to another daemon that sees the same disks.
#[utoipa::path(post, path = "/v1/vms/{name}/migrate", tag = "snapshots", params(("name" = String, Path)), request_body = Migration, responses(
    (status = 200, description = "It runs there, and is gone from here", body = Migrated),
    (status = 409),
    (status = 500),
))]
async fn migrate_vm(
    State(app): State<App>,
    Named(name): Named,
    Object(request): Object<Migration>,
) -> Answer<Json<Migrated>> {
    let work = move |daemon: &Daemon| daemon.migrate(&name, &request);
    app.aside(work).await.map(Json)
}

/// Moves or suspends every VM that has not ended.
#[utoipa::path(post, path = "/v1/drain", tag = "snapshots", request_body = Drain, responses(
    (status = 200, description = "What became of each", body = [Drained]),
    (status = 500),
))]
async fn drain_host(
    State(app): State<App>,
    Object(request): Object<Drain>,
) -> Answer<Json<Vec<Drained>>> {
    let work = move |daemon: &Daemon| daemon.drain(&request);
    app.aside(work).await.map(Json)
}

/// How far each snapshot, restore, clone, suspension and migration has come.
#[utoipa::path(get, path = "/v1/transfers", tag = "snapshots", responses(
    (status = 200, description = "Those under way, by VM", body = [Transfer]),
))]
async fn list_transfers(State(app): State<App>) -> Json<Vec<Transfer>> {
    Json(app.daemon.books.lock().transfers.list())
}
