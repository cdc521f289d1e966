//! What is stored of a block and of a VM. `docs/internals/state.md` describes the format.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bellows_api::{Format, Labels, NewVm};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Covers the records, and all that a VMM keeps for the next daemon.
const VERSION: u64 = 1;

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
}

impl VmRecord {
    pub fn has_autostart(&self) -> bool {
        self.definition.as_ref().is_some_and(|it| it.autostart)
    }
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

pub fn encode(record: &impl Serialize) -> Result<String> {
    let version = VERSION;
    Ok(serde_json::to_string_pretty(&Versioned { version, record })? + "\n")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    expect_version(bytes, VERSION)?;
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
        version == known,
        "it has format version {version}, and this build reads version {known}; \
         run the Bellows that wrote it, or a later one"
    );
    Ok(())
}
