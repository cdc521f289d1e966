//! Has Cloud Hypervisor write its state, and none of its memory.
//!
//! It writes its configuration, its state and then its memory to new files in a folder. The last one's
//! name is taken beforehand, so it stops there with a refusal.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::api::{Api, Refused, path_text};
use crate::envelope::Envelope;

pub const CONFIG_FILE: &str = "config.json";
pub const STATE_FILE: &str = "state.json";
const MEMORY_FILE: &str = "memory-ranges";
/// It is known from this version on that a pause waits for the disks' requests.
const FIRST_VERSION: u64 = 54;

/// Its major version, which is the one that tells releases apart.
pub fn version(api: &Api) -> Result<u64> {
    let answer = api.get("/api/v1/vmm.ping")?;
    let major = |text: &str| text.split('.').next()?.parse().ok();
    (answer["version"].as_str().and_then(major)).context("Cloud Hypervisor names no version")
}

/// The state has the guest's registers, so it stays off the disk where it can.
fn places() -> [PathBuf; 2] {
    ["/dev/shm".into(), std::env::temp_dir()]
}

fn prefix(pid: u32) -> String {
    format!("bellows-saving-{pid}-")
}

/// Removes the folder that a daemon has left, which was killed while it saved this VMM.
pub fn sweep(pid: u32) {
    let (prefix, user) = (prefix(pid), nix::unistd::geteuid().as_raw());
    for entry in places().iter().flat_map(fs::read_dir).flatten().flatten() {
        let is_named_so = entry.file_name().to_string_lossy().starts_with(&prefix);
        if is_named_so && entry.metadata().is_ok_and(|it| it.uid() == user) {
            // Nobody else can read what stays.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// It must be paused.
pub fn save(api: &Api, pid: u32) -> Result<Envelope> {
    let version = version(api)?;
    ensure!(
        version >= FIRST_VERSION,
        "saving takes Cloud Hypervisor v{FIRST_VERSION} or later, and this is v{version}"
    );
    let ([first, second], prefix) = (places(), prefix(pid));
    let mut builder = tempfile::Builder::new();
    (builder.prefix(&prefix)).permissions(Permissions::from_mode(0o700));
    let folder = (builder.tempdir_in(first)).or_else(|_| builder.tempdir_in(second))?;
    File::create_new(folder.path().join(MEMORY_FILE))?;
    let request = json!({"destination_url": format!("file://{}", path_text(folder.path())?)});
    match api.put("/api/v1/vm.snapshot", Some(&request)) {
        Err(error) if error.is::<Refused>() && error.to_string().contains(MEMORY_FILE) => {}
        Err(error) => return Err(error),
        Ok(()) => bail!("this Cloud Hypervisor saves memory in a way that Bellows does not know"),
    }
    let read = |name: &str| {
        let parse = || {
            anyhow::Ok(serde_json::from_slice(&fs::read(
                folder.path().join(name),
            )?)?)
        };
        parse().with_context(|| format!("cannot read Cloud Hypervisor's {name}"))
    };
    let (config, mut state): (Value, Value) = (read(CONFIG_FILE)?, read(STATE_FILE)?);
    trim(&mut state, bellows_microvm::lacks_nested_state())
        .context("Cloud Hypervisor's state has a form that Bellows does not know")?;
    let ids = |kind: &str| {
        let devices = config[kind].as_array().into_iter().flatten();
        devices.map(|it| it["id"].clone()).collect::<Vec<_>>()
    };
    Ok(Envelope {
        machine: json!({
            "version": version, "disks": ids("disks"), "net": ids("net"),
            "balloon_bytes": config["balloon"]["size"],
        }),
        state: serde_json::to_vec(&state)?,
    })
}

/// Leaves it no memory to read at a restore, and no nested state that only the gate has answered for.
fn trim(state: &mut Value, lacks_nested_state: bool) -> Option<()> {
    let memory = state.pointer_mut("/snapshots/memory-manager")?;
    replace(memory, "/memory_ranges/data", json!([]))?;
    let vcpus = state.pointer_mut("/snapshots/cpu-manager/snapshots")?;
    let mut vcpus = (vcpus.as_object_mut()?.values_mut()).filter(|_| lacks_nested_state);
    vcpus.try_for_each(|vcpu| replace(vcpu, "/Kvm/nested_state", Value::Null))
}

/// Each part of the state is JSON within a string.
fn replace(part: &mut Value, field: &str, value: Value) -> Option<()> {
    let text = part.pointer_mut("/snapshot_data/state")?;
    let mut fields: Value = serde_json::from_str(text.as_str()?).ok()?;
    *fields.pointer_mut(field)? = value;
    *text = fields.to_string().into();
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(ranges: &Value, nested: &Value) -> Value {
        let part = |fields: Value| json!({"snapshot_data": {"state": fields.to_string()}});
        let vcpu = part(json!({"Kvm": {"nested_state": nested, "tsc": u64::MAX}}));
        json!({"snapshots": {
            "memory-manager": part(json!({"memory_ranges": {"data": ranges}})),
            "cpu-manager": {"snapshots": {"0": vcpu, "1": vcpu}},
        }})
    }

    #[test]
    fn memory_goes_from_a_state_and_nested_state_only_where_kvm_has_none() {
        for (lacks, nested) in [(false, json!([1])), (true, Value::Null)] {
            let mut saved = state(&json!([{"gpa": 0, "length": 4096}]), &json!([1]));
            trim(&mut saved, lacks).unwrap();
            assert_eq!(saved, state(&json!([]), &nested));
        }
        assert_eq!(trim(&mut json!({"snapshots": {}}), false), None);
    }

    #[test]
    fn only_the_folder_of_the_same_vmm_is_swept() {
        // No process has such an id.
        let pid = u32::MAX - std::process::id();
        let [ours, other] =
            [pid, pid / 10].map(|pid| tempfile::TempDir::with_prefix(prefix(pid)).unwrap());
        fs::write(ours.path().join(STATE_FILE), "secret").unwrap();
        sweep(pid);
        assert!(!ours.path().exists() && other.path().exists());
    }
}
