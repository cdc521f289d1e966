//! The REST API, on a Unix socket that only its owner can open.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use axum::extract::{self, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};
use serde_json::json;

use crate::status::VmStatus;

/// Lists the VMs. It runs on the server's only thread, so it must not wait on a VMM or a pager.
type Vms = Arc<dyn Fn() -> Vec<VmStatus> + Send + Sync>;

/// A listening socket. Dropping it removes its file.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    /// Listens at `path`, replacing only a socket on which nothing listens any more.
    pub fn bind(path: &Path) -> Result<Self> {
        Self::try_bind(path).with_context(|| format!("cannot listen on {path:?}"))
    }

    fn try_bind(path: &Path) -> Result<Self> {
        let address = UnixAddr::new(path).context("a socket's path has at most 107 bytes")?;
        if let Ok(metadata) = path.symlink_metadata() {
            ensure!(
                metadata.file_type().is_socket(),
                "it exists and is not a socket"
            );
            match UnixStream::connect(path) {
                Ok(_) => bail!("another process is listening there"),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path)?
                }
                Err(error) => return Err(error.into()),
            }
        }
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        // Linux gives the file the socket's mode, so it is never open to others.
        fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
        socket::bind(fd.as_raw_fd(), &address)?;
        let inode = path.symlink_metadata()?.ino();
        let bound = Self {
            listener: fd.into(),
            path: path.to_owned(),
            inode,
        };
        socket::listen(&bound.listener, Backlog::MAXCONN)?;
        Ok(bound)
    }

    /// Answers requests on a thread of its own for the rest of the process's life.
    pub fn serve(&self, vms: impl Fn() -> Vec<VmStatus> + Send + Sync + 'static) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let listener = {
            let _inside = runtime.enter();
            tokio::net::UnixListener::from_std(self.listener.try_clone()?)?
        };
        let server = axum::serve(listener, router(Arc::new(vms))).into_future();
        thread::Builder::new()
            .name("api".into())
            .spawn(move || runtime.block_on(server))?;
        Ok(())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self
            .path
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.ino() == self.inode)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn router(vms: Vms) -> Router {
    Router::new()
        .route("/v1/vms", get(async |State(vms): State<Vms>| Json(vms())))
        .route("/v1/vms/{name}", get(show_vm))
        .fallback(async || problem(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            problem(StatusCode::METHOD_NOT_ALLOWED, "this socket is read-only")
        })
        .with_state(vms)
}

async fn show_vm(State(vms): State<Vms>, extract::Path(name): extract::Path<String>) -> Response {
    match vms().into_iter().find(|vm| vm.name == name) {
        Some(vm) => Json(vm).into_response(),
        None => problem(
            StatusCode::NOT_FOUND,
            &format!("there is no VM named {name:?}"),
        ),
    }
}

fn problem(status: StatusCode, detail: &str) -> Response {
    let body =
        json!({"title": status.canonical_reason(), "status": status.as_u16(), "detail": detail});
    (
        status,
        [(header::CONTENT_TYPE, "application/problem+json")],
        Json(body),
    )
        .into_response()
}
