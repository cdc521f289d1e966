//! A VM's status, as a client sees it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

/// The fields of the status that tests use.
#[derive(Clone, Debug, Deserialize)]
#[expect(missing_docs, reason = "docs/running.md explains each field")]
pub struct Status {
    pub state: String,
    pub reason: Option<String>,
    pub uptime_seconds: f64,
    pub reboots: u64,
    pub used_bytes: u64,
    pub peak_used_bytes: u64,
    pub resident_bytes: u64,
    pub compressed_bytes: u64,
    pub compressed_original_bytes: u64,
    pub metadata_bytes: u64,
    pub staging_bytes: u64,
    pub overhead_bytes: u64,
    pub spilled_bytes: u64,
    pub peak_spilled_bytes: u64,
    pub balloon_bytes: u64,
    pub peak_balloon_bytes: u64,
    pub rung: String,
    pub tracking: String,
    pub compressed_page_accesses: u64,
    pub compressed_memory_faults: u64,
    pub promoted_pages: u64,
    pub vmm_pid: Option<u32>,
    pub pager_pid: Option<u32>,
    pub pager_restarts: u64,
    pub cgroup: Option<PathBuf>,
    pub cgroup_reason: Option<String>,
}

/// The JSON status of the only VM behind `socket`.
pub(crate) fn fetch(socket: &Path) -> Result<String> {
    let mut stream = UnixStream::connect(socket).context("cannot connect to the status socket")?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    stream.write_all(b"GET /v1/vms/vm HTTP/1.0\r\n\r\n")?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    response
        .split_once("\r\n\r\n")
        .filter(|(head, _)| head.split(' ').nth(1) == Some("200"))
        .map(|(_, body)| body.to_owned())
        .with_context(|| format!("the status socket answered {response:?}"))
}
