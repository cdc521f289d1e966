//! What is stored of a block and of a VM. `docs/internals/state.md` describes the format.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bellows_api::{Format, Labels, NewVm};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Covers the records, and all that a VMM keeps for the next daemon.
const VERSION: u64 = 1;
/// That of a VM that must not simply be run or booted, as a daemon that knows only version 1 would.
const GUARDED_VERSION: u64 = 2;

/// Something that has a file in the state directory.
pub trait Record: Serialize + DeserializeOwned {
    /// The latest version that this build reads.
    const NEWEST: u64 = VERSION;

    /// The earliest version whose readers make no mistake with it.
    fn version(&self) -> u64 {
        VERSION
    }
}

impl Record for Marker {}
impl Record for BlockRecord {}
impl Record for Tickets {}
impl Record for OwnDisks {}

impl Record for VmRecord {
    const NEWEST: u64 = GUARDED_VERSION;

    fn version(&self) -> u64 {
        match self.suspended || self.handed_to.is_some() {
            true => GUARDED_VERSION,
            false => VERSION,
        }
    }
}

/// The file that marks a state directory. Its version is all that it has.
#[derive(Serialize, Deserialize)]
pub struct Marker {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockRecord {
    pub dram_bytes: u64,
    pub keep_unused_bytes: u64,
    pub min_uncompressed_bytes: u64,
    pub pages_per_visit: u32,
    #[serde(default)]
    pub promotion_target_percent: f64,
    /// It goes with its last VM.
    pub ephemeral: bool,
    /// Absent in a record from before usage was kept.
    #[serde(default)]
    pub created: Option<Timestamp>,
    #[serde(default)]
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmRecord {
    pub block: String,
    pub memory_bytes: u64,
    pub vmm: String,
    /// Someone else started the VMM, and controls it.
    #[serde(default)]
    pub wrapped: bool,
    /// Its VMM may use direct I/O, so its pagers must make the pin test.
    #[serde(default)]
    pub direct_io: bool,
    pub format: Format,
    pub spill_quota_bytes: Option<u64>,
    pub cgroup: Option<PathBuf>,
    /// The number that the descriptor store has in the VMM.
    #[serde(rename = "vault_fd")]
    pub store_fd: i32,
    pub ending: Option<Ending>,
    /// Absent in a record from before usage was kept.
    #[serde(default)]
    pub created: Option<Timestamp>,
    #[serde(default)]
    pub labels: Labels,
    /// What to start it from. Absent if it is wrapped, or from before VMs could be started again.
    #[serde(default)]
    pub definition: Option<NewVm>,
    /// Its operator or its guest has stopped it, so `autostart` passes it over.
    #[serde(default)]
    pub stays_down: bool,
    /// Its memory is in its image, from which its next start resumes it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
    /// The host that may be running it, so that it must not run here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handed_to: Option<String>,
    /// That of the migration which brought it here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<String>,
}

impl VmRecord {
    pub fn has_autostart(&self) -> bool {
        self.definition.as_ref().is_some_and(|it| it.autostart)
    }

    /// Why it is held, if it was handed to another host.
    pub fn hold(&self, name: &str) -> Option<String> {
        self.handed_to.as_ref().map(|host| {
            format!(
                "it was handed to {host}, which has not confirmed it; if `bellows show {name}` \
                 finds it there, `bellows rm {name}` here, and else `bellows resume --force {name}`"
            )
        })
    }
}

/// The tickets of the latest VMs that arrived and have since been deleted, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct Tickets {
    pub tickets: Vec<String>,
}

/// The disks that were made for a clone, and go with it.
#[derive(Default, Serialize, Deserialize)]
pub struct OwnDisks {
    pub disks: Vec<OwnDisk>,
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct OwnDisk {
    #[schema(value_type = String)]
    pub path: PathBuf,
    /// Another file that has come to be at the path is someone else's.
    pub inode: u64,
}

/// How a VM ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub failed: bool,
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    record: T,
}

pub fn encode(record: &impl Record) -> Result<String> {
    let version = record.version();
    Ok(serde_json::to_string_pretty(&Versioned { version, record })? + "\n")
}

pub fn decode<T: Record>(bytes: &[u8]) -> Result<T> {
    expect_version(bytes, T::NEWEST)?;
    Ok(serde_json::from_slice::<Versioned<T>>(bytes)?.record)
}

/// Reads the version alone, since another may have any shape.
pub fn expect_version(bytes: &[u8], known: u64) -> Result<()> {
    #[derive(Deserialize)]
    struct Head {
        version: u64,
    }
    let Head { version } = serde_json::from_slice(bytes)?;
    ensure!(
        (1..=known).contains(&version),
        "it has format version {version}, and this build reads up to version {known}; \
         run the Bellows that wrote it, or a later one"
    );
    Ok(())
}
