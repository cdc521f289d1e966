//! The routes. Each one's doc comment and attribute make its part of the OpenAPI document.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use bellows_api::{
    Advice, BlockPatch, BlockStatus, HostStatus, NewBlock, NewVm, Question, Resume, Shutdown,
    Start, Upgrade, Upgraded, Usage, VmPatch, VmStatus, failed,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::app::App;
use super::extract::{Named, Object, Parameters};
use super::problem::{Answer, Problem};
use super::server::Connection;
use super::{arrivals, metrics, openapi, snapshots, spreadsheet, streams};
use crate::daemon::Daemon;

/// The OpenAPI document, as JSON.
#[derive(Clone)]
struct Document(Bytes);

/// The routes of `bellows serve`.
pub fn all(app: App) -> Result<Router> {
    let (router, document) = OpenApiRouter::with_openapi(openapi::base())
        .routes(routes!(show_host))
        .routes(routes!(upgrade))
        .routes(routes!(list_vms, create_vm))
        .routes(routes!(show_vm, patch_vm, delete_vm))
        .routes(routes!(show_definition))
        .routes(routes!(start_vm))
        .routes(routes!(stop_vm))
        .routes(routes!(reboot_vm))
        .routes(routes!(pause_vm))
        .routes(routes!(resume_vm))
        .merge(snapshots::routes())
        .merge(arrivals::routes())
        .routes(routes!(advise))
        .routes(routes!(show_log))
        .routes(routes!(streams::attach_console))
        .routes(routes!(list_blocks, create_block))
        .routes(routes!(show_block, patch_block, delete_block))
        .routes(routes!(streams::watch_events))
        .routes(routes!(show_usage))
        .routes(routes!(show_metrics))
        .routes(routes!(show_openapi))
        .split_for_parts();
    let document = Document(serde_json::to_vec(&openapi::complete(document))?.into());
    Ok(with_fallbacks(router.with_state(app))
        .layer(Extension(document))
        .layer(from_fn(log_changes)))
}

/// The routes of `bellows run`.
pub fn read_only(vms: impl Fn() -> Vec<VmStatus> + Send + Sync + 'static) -> Router {
    type Vms = Arc<dyn Fn() -> Vec<VmStatus> + Send + Sync>;
    let show = async |State(vms): State<Vms>, Named(name): Named| {
        let vm = vms().into_iter().find(|vm| vm.name == name);
        let detail = format!("there is no VM named {name:?}");
        (vm.map(Json)).ok_or(Problem::new(StatusCode::NOT_FOUND, detail))
    };
    let router = Router::new()
        .route("/v1/vms", get(async |State(vms): State<Vms>| Json(vms())))
        .route("/v1/vms/{name}", get(show));
    with_fallbacks(router.with_state(Arc::new(vms)))
}

fn with_fallbacks(router: Router) -> Router {
    router
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async |method: Method| {
            let detail = format!("this route does not take {method}");
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, detail)
        })
}

/// Runs a change as a task of its own, so that it is finished and logged even if its client goes.
async fn log_changes(
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    let change = async move {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let start = Instant::now();
        let response = next.run(request).await;
        let problem = response.extensions().get::<Problem>();
        tracing::info!(
            method = method.as_str(),
            path = uri.path(),
            peer = &*connection.peer,
            status = response.status().as_u16(),
            milliseconds = u64::try_from(start.elapsed().as_millis()).ok(),
            field = problem.and_then(|problem| problem.field.as_deref()),
            detail = problem.map(|problem| problem.detail.as_str()),
            "request"
        );
        response
    };
    Ok(tokio::spawn(change).await?)
}

fn created(location: String, status: impl Serialize) -> Response {
    let headers = [(header::LOCATION, location)];
    (StatusCode::CREATED, headers, Json(status)).into_response()
}

/// The host's DRAM: in all, sold, unallocated and borrowed.
#[utoipa::path(get, path = "/v1/host", tag = "host", responses((status = 200, description = "The host", body = HostStatus)))]
async fn show_host(State(app): State<App>) -> Json<HostStatus> {
    Json(app.daemon.host())
}

/// Moves every running VM to a pager of another program.
#[utoipa::path(post, path = "/v1/upgrade", tag = "host", request_body = Upgrade, responses(
    (status = 200, description = "All have moved", body = Upgraded),
    (status = 409),
))]
async fn upgrade(
    State(app): State<App>,
    Object(request): Object<Upgrade>,
) -> Answer<Json<Upgraded>> {
    app.aside(|daemon| daemon.upgrade(request)).await.map(Json)
}

/// Every VM, by name.
#[utoipa::path(get, path = "/v1/vms", tag = "vms", responses((status = 200, description = "The VMs", body = [VmStatus])))]
async fn list_vms(State(app): State<App>) -> Json<Vec<VmStatus>> {
    Json(app.daemon.vms())
}

/// Admits a VM and starts it.
#[utoipa::path(post, path = "/v1/vms", tag = "vms", request_body = NewVm, responses(
    (status = 201, description = "Its guest runs", body = VmStatus, headers(("Location" = String))),
    (status = 409),
    (status = 500),
))]
async fn create_vm(State(app): State<App>, Object(request): Object<NewVm>) -> Answer<Response> {
    let vm = app.aside(move |daemon| daemon.create_vm(&request)).await?;
    Ok(created(format!("/v1/vms/{}", vm.name), vm))
}

/// One VM.
#[utoipa::path(get, path = "/v1/vms/{name}", tag = "vms", params(("name" = String, Path)), responses(
    (status = 200, description = "The VM", body = VmStatus),
))]
async fn show_vm(State(app): State<App>, Named(name): Named) -> Answer<Json<VmStatus>> {
    Ok(Json(app.daemon.vm(&name)?))
}

/// Changes a VM's labels or its autostart.
#[utoipa::path(patch, path = "/v1/vms/{name}", tag = "vms", params(("name" = String, Path)), request_body = VmPatch, responses(
    (status = 200, description = "The VM", body = VmStatus),
    (status = 409),
    (status = 500),
))]
async fn patch_vm(
    State(app): State<App>,
    Named(name): Named,
    Object(patch): Object<VmPatch>,
) -> Answer<Json<VmStatus>> {
    let work = move |daemon: &Daemon| daemon.patch_vm(&name, &patch);
    app.aside(work).await.map(Json)
}

/// Pulls a VM's plug.
#[utoipa::path(delete, path = "/v1/vms/{name}", tag = "vms", params(("name" = String, Path)), responses(
    (status = 204, description = "Its DRAM is free"),
    (status = 409),
))]
async fn delete_vm(State(app): State<App>, Named(name): Named) -> Answer<StatusCode> {
    app.aside(move |daemon| daemon.delete_vm(&name)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What a VM is started from.
#[utoipa::path(get, path = "/v1/vms/{name}/definition", tag = "vms", params(("name" = String, Path)), responses(
    (status = 200, description = "Its request, without what is its block's", body = NewVm),
    (status = 409),
))]
async fn show_definition(State(app): State<App>, Named(name): Named) -> Answer<Json<NewVm>> {
    Ok(Json(app.daemon.definition(&name)?))
}

/// Admits a VM that has ended, and starts it again. One that is suspended goes on where it was.
#[utoipa::path(post, path = "/v1/vms/{name}/start", tag = "vms", params(("name" = String, Path), Start), responses(
    (status = 200, description = "Its guest runs", body = VmStatus),
    (status = 409),
    (status = 422),
    (status = 500),
))]
async fn start_vm(
    State(app): State<App>,
    Named(name): Named,
    Parameters(how): Parameters<Start>,
) -> Answer<Json<VmStatus>> {
    app.aside(move |daemon| daemon.start_vm(&name, how))
        .await
        .map(Json)
}

/// Asks a guest to shut down, and pulls its plug if it takes too long.
#[utoipa::path(post, path = "/v1/vms/{name}/stop", tag = "vms", params(("name" = String, Path), Shutdown), responses(
    (status = 200, description = "It has ended, and holds no DRAM", body = VmStatus),
    (status = 409),
    (status = 422),
    (status = 500),
))]
async fn stop_vm(
    State(app): State<App>,
    Named(name): Named,
    Parameters(how): Parameters<Shutdown>,
) -> Answer<Json<VmStatus>> {
    app.aside(move |daemon| daemon.stop_vm(&name, how))
        .await
        .map(Json)
}

/// Shuts a guest down in the same way, and boots it again in the DRAM that it has.
#[utoipa::path(post, path = "/v1/vms/{name}/reboot", tag = "vms", params(("name" = String, Path), Shutdown), responses(
    (status = 200, description = "Its guest runs again", body = VmStatus),
    (status = 409),
    (status = 422),
))]
async fn reboot_vm(
    State(app): State<App>,
    Named(name): Named,
    Parameters(how): Parameters<Shutdown>,
) -> Answer<Json<VmStatus>> {
    app.aside(move |daemon| daemon.reboot_vm(&name, how))
        .await
        .map(Json)
}

/// Stops a VM's vCPUs.
#[utoipa::path(post, path = "/v1/vms/{name}/pause", tag = "vms", params(("name" = String, Path)), responses(
    (status = 200, description = "The VM", body = VmStatus),
    (status = 409),
))]
async fn pause_vm(State(app): State<App>, Named(name): Named) -> Answer<Json<VmStatus>> {
    let work = move |daemon: &Daemon| daemon.set_paused(&name, true);
    app.aside(work).await.map(Json)
}

/// Restarts a VM's vCPUs.
#[utoipa::path(post, path = "/v1/vms/{name}/resume", tag = "vms", params(("name" = String, Path), Resume), responses(
    (status = 200, description = "The VM", body = VmStatus),
    (status = 409),
    (status = 422),
    (status = 500),
))]
async fn resume_vm(
    State(app): State<App>,
    Named(name): Named,
    Parameters(how): Parameters<Resume>,
) -> Answer<Json<VmStatus>> {
    let work = move |daemon: &Daemon| match how.force {
        true => daemon.take_back(&name),
        false => daemon.set_paused(&name, false),
    };
    app.aside(work).await.map(Json)
}

/// Watches a VM for a while, and says how much each amount of DRAM would slow it.
#[utoipa::path(post, path = "/v1/vms/{name}/advice", tag = "vms", params(("name" = String, Path)), request_body = Question, responses(
    (status = 200, description = "The advice", body = Advice),
    (status = 409),
))]
async fn advise(
    State(app): State<App>,
    Named(name): Named,
    Object(question): Object<Question>,
) -> Answer<Json<Advice>> {
    let work = move |daemon: &Daemon| daemon.advise(&name, &question);
    app.aside(work).await.map(Json)
}

/// The last 64 KiB of a VM's serial output.
#[utoipa::path(get, path = "/v1/vms/{name}/log", tag = "vms", params(("name" = String, Path)), responses(
    (status = 200, description = "The guest's bytes", content_type = "application/octet-stream"),
    (status = 409),
))]
async fn show_log(State(app): State<App>, Named(name): Named) -> Answer<Response> {
    let (scrollback, _) = app.daemon.serial(&name)?.listen();
    Ok(([(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], scrollback).into_response())
}

/// Every block, the implicit one included.
#[utoipa::path(get, path = "/v1/blocks", tag = "blocks", responses((status = 200, description = "The blocks", body = [BlockStatus])))]
async fn list_blocks(State(app): State<App>) -> Answer<Response> {
    app.aside(|daemon| Ok(Json(daemon.blocks()).into_response()))
        .await
}

/// Sells DRAM as a block that VMs can join.
#[utoipa::path(post, path = "/v1/blocks", tag = "blocks", request_body = NewBlock, responses(
    (status = 201, description = "The block", body = BlockStatus, headers(("Location" = String))),
    (status = 409),
))]
async fn create_block(
    State(app): State<App>,
    Object(request): Object<NewBlock>,
) -> Answer<Response> {
    let block = app.aside(|daemon| daemon.create_block(request)).await?;
    Ok(created(format!("/v1/blocks/{}", block.name), block))
}

/// One block.
#[utoipa::path(get, path = "/v1/blocks/{name}", tag = "blocks", params(("name" = String, Path)), responses(
    (status = 200, description = "The block", body = BlockStatus),
))]
async fn show_block(State(app): State<App>, Named(name): Named) -> Answer<Json<BlockStatus>> {
    Ok(Json(app.daemon.block(&name)?))
}

/// Changes a block's objectives and labels while its VMs run.
#[utoipa::path(patch, path = "/v1/blocks/{name}", tag = "blocks", params(("name" = String, Path)), request_body = BlockPatch, responses(
    (status = 200, description = "The block, which may still be shrinking", body = BlockStatus),
    (status = 409),
))]
async fn patch_block(
    State(app): State<App>,
    Named(name): Named,
    Object(patch): Object<BlockPatch>,
) -> Answer<Json<BlockStatus>> {
    let work = move |daemon: &Daemon| daemon.patch_block(&name, &patch);
    app.aside(work).await.map(Json)
}

/// Takes back a block that has no VMs.
#[utoipa::path(delete, path = "/v1/blocks/{name}", tag = "blocks", params(("name" = String, Path)), responses(
    (status = 204, description = "Its DRAM is free"),
    (status = 409),
))]
async fn delete_block(State(app): State<App>, Named(name): Named) -> Answer<StatusCode> {
    app.aside(move |daemon| daemon.delete_block(&name)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct UsageQuery {
    /// The month, day or RFC 3339 time with which the period starts; the month of its end if absent.
    from: Option<String>,
    /// The month, day or time with which it ends; now if absent.
    to: Option<String>,
    /// `json` if absent.
    #[param(inline)]
    format: Option<UsageFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum UsageFormat {
    Json,
    Csv,
}

/// The GiB-hours of each VM and block in a period, deleted ones included.
#[utoipa::path(get, path = "/v1/usage", tag = "host", params(UsageQuery), responses(
    (status = 200, description = "The usage", content((Usage = "application/json"), (String = "text/csv"))),
    (status = 422),
    (status = 500),
))]
async fn show_usage(
    State(app): State<App>,
    Parameters(query): Parameters<UsageQuery>,
) -> Answer<Response> {
    let work = move |daemon: &Daemon| {
        let usage = daemon.usage(query.from.as_deref(), query.to.as_deref())?;
        Ok(match query.format {
            None | Some(UsageFormat::Json) => Json(usage).into_response(),
            Some(UsageFormat::Csv) => {
                let sheet = spreadsheet::render(&usage.rows).map_err(failed)?;
                ([(header::CONTENT_TYPE, spreadsheet::MEDIA_TYPE)], sheet).into_response()
            }
        })
    };
    app.aside(work).await
}

/// Every figure, for Prometheus.
#[utoipa::path(get, path = "/metrics", tag = "host", responses(
    (status = 200, description = "The text exposition format", body = String, content_type = "text/plain"),
))]
async fn show_metrics(State(app): State<App>) -> Answer<Response> {
    let page = |it: &Daemon| Ok(metrics::render(&it.host(), &it.blocks(), &it.vms()));
    let text = app.aside(page).await?;
    Ok(([(header::CONTENT_TYPE, metrics::MEDIA_TYPE)], text).into_response())
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", tag = "host", responses(
    (status = 200, description = "OpenAPI 3.1", content_type = "application/json"),
))]
async fn show_openapi(Extension(Document(json)): Extension<Document>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}
