//! Has a new Firecracker go on from a saved state.
//!
//! One request maps the memory and loads the state. Firecracker is held in between, as at a boot, and
//! the memory that it maps is an empty file whose place the RAM file takes.

use std::path::Path;
use std::thread::{self, JoinHandle};

use anyhow::{Result, ensure};
use bellows_api::VmSpec;
use serde_json::{Value, json};

use super::config::{card_id, disk_id};
use crate::api::{Api, path_text};

/// A state holds the path of each disk, and no request replaces it before it has been opened.
pub fn check_disks(spec: &VmSpec, machine: &Value) -> Result<()> {
    let saved = machine["disks"].as_object().map_or(0, |disks| disks.len());
    ensure!(
        saved == spec.disks.len(),
        "the VM was saved with {saved} disks, not {}",
        spec.disks.len()
    );
    for (index, disk) in spec.disks.iter().enumerate() {
        let path = &machine["disks"][disk_id(index)];
        ensure!(
            *path == disk_id(index) || *path == path_text(&disk.path)?,
            "an earlier Bellows started the VM, so Firecracker's state is bound to disk {path}; \
             stop and start the VM, and save it again"
        );
    }
    Ok(())
}

pub fn request(spec: &VmSpec, state: &Path, memory: &Path) -> Value {
    let taps = spec.nets.iter().enumerate();
    let taps = taps.map(|(at, net)| json!({"iface_id": card_id(at), "host_dev_name": net.tap()}));
    json!({
        "snapshot_path": state,
        "mem_backend": {"backend_type": "File", "backend_path": memory},
        "network_overrides": taps.collect::<Vec<_>>(),
    })
}

/// The request, which is answered only after Firecracker has been let go.
pub struct Load(JoinHandle<Result<()>>);

impl Load {
    /// What is `needed` is kept until then.
    pub fn begin(api: Api, request: Value, needed: impl Send + 'static) -> Result<Self> {
        let call = move || {
            api.put("/snapshot/load", Some(&request))?;
            drop(needed);
            // Only the vCPUs are paused so far.
            api.patch("/vm", &json!({"state": "Paused"}))
        };
        let thread = thread::Builder::new().name("vmm-loader".into());
        Ok(Self(thread.spawn(call)?))
    }

    /// Blocks until Firecracker answers or dies.
    pub fn finish(self) -> Result<()> {
        self.0.join().expect("it does not panic")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mock_api::full_spec;

    #[test]
    fn a_state_that_names_a_disk_itself_fits_only_that_disk() {
        let spec = full_spec();
        let check = |disks: Value| check_disks(&spec, &json!({"disks": disks}));
        check(json!({"disk0": "disk0", "disk1": "disk1"})).unwrap();
        let own = path_text(&spec.disks[1].path).unwrap();
        check(json!({"disk0": "disk0", "disk1": own})).unwrap();
        let error = check(json!({"disk0": "disk0", "disk1": "/original.img"})).unwrap_err();
        assert!(error.to_string().contains("/original.img"));
        assert!(check(json!({"disk0": "disk0"})).is_err());
    }
}
