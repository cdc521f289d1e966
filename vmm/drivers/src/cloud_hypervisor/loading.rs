//! Has a new Cloud Hypervisor go on from a saved state.
//!
//! It restores from a folder. That holds only links to memfds which it has inherited.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::saving::{CONFIG_FILE, STATE_FILE, version};
use crate::api::{Api, path_text};
use crate::envelope::Envelope;

pub struct Load {
    folder: TempDir,
    files: [File; 2],
    version: u64,
}

/// The configuration is the new VM's own. The state knows each device by the id that it had.
fn name_devices(config: &mut Value, machine: &Value) -> Result<()> {
    for (kind, what) in [("disks", "disks"), ("net", "cards")] {
        let ids = machine[kind].as_array().map_or(&[][..], Vec::as_slice);
        let devices = config[kind]
            .as_array_mut()
            .expect("our configuration has both lists");
        let (saved, given) = (ids.len(), devices.len());
        ensure!(
            saved == given,
            "the VM was saved with {saved} {what}, not {given}"
        );
        for (device, id) in devices.iter_mut().zip(ids) {
            device["id"] = id.clone();
        }
    }
    config["balloon"]["size"] = machine["balloon_bytes"].clone();
    Ok(())
}

impl Load {
    /// `config` is what the VM would be booted with.
    pub fn prepare(mut config: Value, saved: &Envelope) -> Result<Self> {
        name_devices(&mut config, &saved.machine)?;
        let version = saved.machine["version"].as_u64();
        let folder = tempfile::tempdir()?;
        let offer = |name: &str, bytes: &[u8]| {
            let mut file = File::from(memfd_create("bellows-state", MemfdFlags::CLOEXEC)?);
            file.write_all(bytes)?;
            let target = format!("/proc/self/fd/{}", file.as_raw_fd());
            std::os::unix::fs::symlink(target, folder.path().join(name))?;
            anyhow::Ok(file)
        };
        Ok(Self {
            files: [
                offer(CONFIG_FILE, config.to_string().as_bytes())?,
                offer(STATE_FILE, &saved.state)?,
            ],
            folder,
            version: version.context("the saved state names no version of Cloud Hypervisor")?,
        })
    }

    /// What the VMM must have under the same numbers.
    pub fn inherited(&self) -> [BorrowedFd<'_>; 2] {
        self.files.each_ref().map(AsFd::as_fd)
    }

    /// Blocks while the VMM waits at its gate, and leaves it paused.
    pub fn run(self, api: &Api) -> Result<()> {
        let (saved, here) = (self.version, version(api)?);
        ensure!(
            saved == here,
            "the VM was saved by Cloud Hypervisor v{saved}, and this one is v{here}"
        );
        let url = format!("file://{}", path_text(self.folder.path())?);
        api.put("/api/v1/vm.restore", Some(&json!({"source_url": url})))?;
        // It keeps them open.
        Ok(self.files.iter().try_for_each(|file| file.set_len(0))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mock_api;

    fn saved(disks: &[&str]) -> Envelope {
        let machine = json!({"version": 54, "disks": disks, "net": [], "balloon_bytes": 4096});
        let state = b"{}".to_vec();
        Envelope { machine, state }
    }

    fn config() -> Value {
        json!({"disks": [{"path": "/clone.img"}], "net": [], "balloon": {"size": 0}})
    }

    #[test]
    fn a_clone_has_its_own_disk_under_the_originals_id() {
        let load = Load::prepare(config(), &saved(&["_disk0"])).unwrap();
        let given = std::fs::read(load.folder.path().join(CONFIG_FILE)).unwrap();
        let given: Value = serde_json::from_slice(&given).unwrap();
        assert_eq!(
            given["disks"],
            json!([{"path": "/clone.img", "id": "_disk0"}])
        );
        assert_eq!(given["balloon"]["size"], 4096);
        assert!(Load::prepare(config(), &saved(&[])).is_err());
    }

    #[test]
    fn another_release_is_refused_by_name() {
        let (api, _requests) = mock_api::serve(|_, _| json!({"version": "55.0.0"}));
        let load = Load::prepare(config(), &saved(&["_disk0"])).unwrap();
        let error = load.run(&api).unwrap_err().to_string();
        assert!(error.contains("v54, and this one is v55"), "{error}");
    }
}
