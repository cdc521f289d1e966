//! A daemon's snapshots and restores, timed by its client.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bellows_integration_tests::{Daemon, Guest, Tenant, Vm};
use serde_json::{Value, json};

use super::files::uncache;

const POLL: Duration = Duration::from_millis(2);

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// In ms, from the answer to a snapshot or a migration.
pub fn pause(answer: &Value) -> Result<f64> {
    let seconds = answer["pause_seconds"].as_f64();
    Ok(1e3 * seconds.with_context(|| format!("there is no pause in {answer}"))?)
}

/// Returns how long it took, and how long the guest was paused, in ms.
pub fn snapshot(daemon: &Daemon, name: &str, file: &Path) -> Result<[f64; 2]> {
    let started = Instant::now();
    let answer =
        (daemon.api()).post(&format!("/v1/vms/{name}/snapshot"), &json!({"file": file}))?;
    Ok([millis(started.elapsed()), pause(&answer)?])
}

pub fn delete(daemon: &Daemon, name: &str) -> Result<()> {
    daemon.api().delete(&format!("/v1/vms/{name}"))
}

/// A guest, and the ms from the request to its running and to its first reply.
pub struct Restored<'a> {
    pub vm: Vm<Tenant<'a>>,
    pub running_ms: f64,
    pub reply_ms: f64,
}

/// Restores a file that is not cached, and has `ask` get a reply as soon as the guest runs.
pub fn restore<'a>(
    daemon: &'a Daemon,
    (name, guest): (&str, Guest),
    file: &Path,
    ask: impl FnOnce(&mut Vm<Tenant<'a>>) -> Result<()>,
) -> Result<Restored<'a>> {
    uncache(file)?;
    let (api, request) = (daemon.api(), json!({"file": file, "name": name}));
    let started = Instant::now();
    thread::scope(|scope| {
        // The answer waits until all of the file has been verified.
        let answer = scope.spawn(|| api.post("/v1/restore", &request));
        let is_running =
            || (api.get(&format!("/v1/vms/{name}"))).is_ok_and(|vm| vm["state"] == "running");
        while !is_running() && !answer.is_finished() {
            thread::sleep(POLL);
        }
        let running_ms = millis(started.elapsed());
        let restored = daemon.resumed(name, guest).and_then(|mut vm| {
            ask(&mut vm)?;
            let reply_ms = millis(started.elapsed());
            Ok(Restored {
                vm,
                running_ms,
                reply_ms,
            })
        });
        answer
            .join()
            .map_err(|_| anyhow!("the client panicked"))??;
        restored
    })
}
