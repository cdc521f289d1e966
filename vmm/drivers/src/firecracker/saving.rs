//! Has Firecracker write its state, and none of its memory.
//!
//! It writes and flushes the state before it opens the file for the memory. So it is given a path for
//! that which cannot be opened, and its refusal is the sign that the state is whole.

use std::fs::{self, File};

use anyhow::{Context, Result, bail, ensure};
use bellows_process::PidFd;
use serde_json::{Value, json};

use crate::api::{Api, Refused};
use crate::envelope::{Envelope, contents};

/// The memfd that it was started from. It keeps that open and has no more use for it, so each state
/// passes through it.
pub const SCRATCH: &str = "bellows-config";
const NOWHERE: &str = "/dev/null/memory";
const EXPECTED_REFUSAL: &str = "open on the memory backing file";

/// Leaves it paused. It finishes its disks' requests, and then serves no device until it is resumed.
pub fn save(api: &Api, pid: u32, process: &PidFd) -> Result<Envelope> {
    api.patch("/vm", &json!({"state": "Paused"}))?;
    let number = scratch_number(pid).context("cannot find the file for Firecracker's state")?;
    let scratch = File::from(process.copy_descriptor(number)?);
    scratch.set_len(0)?;
    let path = format!("/proc/self/fd/{number}");
    let request = json!({"snapshot_path": path, "mem_file_path": NOWHERE});
    let answer = api.put("/snapshot/create", Some(&request));
    let state = contents(&scratch)?;
    scratch.set_len(0)?;
    match answer {
        Err(error) if error.is::<Refused>() && error.to_string().contains(EXPECTED_REFUSAL) => {}
        Err(error) => return Err(error),
        Ok(()) => bail!("Firecracker claims to have written to {NOWHERE}"),
    }
    ensure!(
        !state.is_empty(),
        "this Firecracker writes its state only after its memory"
    );
    let config = api.get("/vm/config")?;
    let drives = config["drives"].as_array().into_iter().flatten();
    let path = |it: &Value| Some((it["drive_id"].as_str()?.into(), it["path_on_host"].clone()));
    let machine = json!({"disks": Value::Object(drives.filter_map(path).collect())});
    Ok(Envelope { machine, state })
}

fn scratch_number(pid: u32) -> Option<i32> {
    let name = format!("/memfd:{SCRATCH} (deleted)");
    let mut entries = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    let entry = entries.find(|it| fs::read_link(it.path()).is_ok_and(|to| to == *name))?;
    entry.file_name().to_str()?.parse().ok()
}
