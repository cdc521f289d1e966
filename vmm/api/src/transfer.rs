//! Requests that save a VM, bring one back or move it, and their answers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::schema;
use crate::size::Size;

/// A snapshot to write.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    /// The file's absolute path. A regular file that is there is replaced.
    #[schema(value_type = String, pattern = "^/")]
    pub file: PathBuf,
    /// Leave the VM stopped, so that its disks stay as the snapshot knows them.
    #[serde(default)]
    pub stop: bool,
}

/// A snapshot that is on the disk.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Saved {
    /// The file's size.
    pub file_bytes: u64,
    /// How long it took in all.
    pub seconds: f64,
    /// How long the guest stood still for the copy.
    pub pause_seconds: f64,
}

/// A VM to make from a snapshot. What is absent is as the original had it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Restore {
    /// The snapshot's absolute path.
    #[schema(value_type = String, pattern = "^/")]
    pub file: PathBuf,
    /// The VM's name.
    #[schema(value_type = Option<schema::Name>)]
    pub name: Option<String>,
    /// DRAM to buy.
    pub dram: Option<Size>,
    /// A block to join instead.
    pub block: Option<String>,
    /// What its network cards are on, one for each. They keep their addresses.
    #[serde(default)]
    pub nets: Vec<String>,
    /// Go ahead although a disk has changed since the snapshot.
    #[serde(default)]
    pub force: bool,
}

/// Clones to make from a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewClones {
    /// The snapshot's absolute path.
    #[schema(value_type = String, pattern = "^/")]
    pub file: PathBuf,
    /// How many.
    #[schema(minimum = 1, maximum = 256)]
    pub count: u32,
    /// The block that they join, in which they share the snapshot's pages.
    pub block: String,
    /// What their names start with, before `-1`, `-2` and so on; the original's name if absent.
    #[schema(value_type = Option<schema::Name>)]
    pub name: Option<String>,
    /// Their network cards, one for each of the original's. `{n}` stands for a clone's number.
    #[serde(default)]
    pub nets: Vec<String>,
    /// Go ahead although a disk has changed since the snapshot.
    #[serde(default)]
    pub force: bool,
}

impl NewClones {
    /// The most that one request makes.
    pub const MAX_COUNT: u32 = 256;
}

/// Where to move a running VM. It has no `Debug`, so that its token cannot reach a log.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Migration {
    /// The other daemon, as `HOST`, `HOST:PORT` or a URL.
    pub to: String,
    /// Its bearer token; this daemon's own if absent.
    pub token: Option<String>,
    /// The certificates to trust, as PEM or as a file's absolute path. If absent, they are the
    /// host's and this daemon's own.
    pub ca: Option<String>,
    /// DRAM to buy there. With neither this nor `block`, the VM gets what it has here.
    pub dram: Option<Size>,
    /// A block to join there instead.
    pub block: Option<String>,
}

/// A VM that runs on the other host.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Migrated {
    /// The size of the snapshot that was sent.
    pub sent_bytes: u64,
    /// How long it took in all.
    pub seconds: f64,
    /// From the guest's pause here to the word that it runs there.
    pub pause_seconds: f64,
}

/// How to empty a host. It has no `Debug`, so that its token cannot reach a log.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    /// The daemons to try for each VM, in this order. With none, every VM is suspended.
    #[serde(default)]
    pub to: Vec<String>,
    /// Their bearer token; this daemon's own if absent.
    pub token: Option<String>,
    /// The certificates to trust, as for a migration.
    pub ca: Option<String>,
    /// A block for the VMs to join there.
    pub block: Option<String>,
}

/// What a drain did with one VM.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    /// Its name.
    pub vm: String,
    /// `migrated`, `suspended` or `remains`.
    pub outcome: String,
    /// Where it went, if it migrated.
    #[schema(required)]
    pub to: Option<String>,
    /// What kept it from migrating or from being suspended.
    #[schema(required)]
    pub reason: Option<String>,
}

impl Drained {
    /// The outcome of a VM that still holds DRAM.
    pub const REMAINS: &str = "remains";
}

/// A VM's memory on its way to or from a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Transfer {
    /// The VM's name.
    pub vm: String,
    /// `snapshot`, `restore`, `clone`, `suspension`, `resumption`, `migration` or `arrival`.
    pub kind: String,
    /// What it is doing now, such as `copying` or `verifying`.
    pub step: String,
    /// How far that step has come.
    pub done_bytes: u64,
    /// How far it has to go, or 0 if that is not known.
    pub total_bytes: u64,
}

/// How to suspend a VM.
#[derive(Clone, Copy, Debug, Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Suspend {
    /// A VM with `autostart` still resumes with the next daemon.
    pub temporary: bool,
}

/// How to start a VM that is suspended.
#[derive(Clone, Copy, Debug, Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Start {
    /// Resume it although a disk has changed.
    pub force: bool,
    /// Discard its saved memory, and boot it.
    pub fresh: bool,
}

/// How to resume a VM.
#[derive(Clone, Copy, Debug, Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Resume {
    /// Take back a VM that was handed to another host. It must not be running there.
    pub force: bool,
}
