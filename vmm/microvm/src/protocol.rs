//! What a driver and the VMM say to each other: one JSON message a packet.
//!
//! Every message states a whole state and never a change, so any of them can be repeated or
//! skipped, and a driver needs no history. The VMM answers each request with its [`Status`].
//! Only a save is an act. It has an id, and each answer repeats how the latest one ended.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
pub(crate) const MAX_MESSAGE_BYTES: usize = 4096;
/// At six bytes each, they still fit in a message.
const MAX_ERROR_CHARS: usize = 500;

/// The state that the VMM should be in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    /// Whether the guest runs. Guest RAM is untouched until this is first set.
    pub running: bool,
    /// Memory to take from the guest.
    pub balloon_bytes: u64,
}

/// The state that the VMM is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Some vCPU is running.
    pub running: bool,
    /// How often the guest has rebooted.
    pub reboots: u64,
    /// The guest has powered off. Its memory stays until the VMM is told to quit.
    pub powered_off: bool,
    /// The balloon's size, as the guest claims it.
    pub balloon_bytes: u64,
    /// Memory that the guest says it could give up.
    pub available_bytes: Option<u64>,
    /// How long ago it said so.
    pub available_age: Duration,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Want {
        #[serde(flatten)]
        wanted: Wanted,
        /// A field, so that a VMM which has no button takes no notice.
        #[serde(default)]
        presses_power_button: bool,
    },
    /// Comes with a file. A VMM exits on it unless its answers say `can_save`.
    Save {
        id: u64,
    },
    Quit,
}

/// A [`Status`], with fields that an older driver skips and an older VMM leaves out.
#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    #[serde(flatten)]
    pub status: Status,
    #[serde(default)]
    pub can_save: bool,
    #[serde(default)]
    pub last_save: Option<SaveOutcome>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SaveOutcome {
    pub id: u64,
    pub error: Option<String>,
}

impl SaveOutcome {
    pub fn new(id: u64, error: Option<&str>) -> Self {
        let error = error.map(|error| error.chars().take(MAX_ERROR_CHARS).collect());
        Self { id, error }
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    body: T,
}

pub(crate) fn encode(body: &impl Serialize) -> Result<String> {
    let version = VERSION;
    Ok(serde_json::to_string(&Envelope { version, body })?)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    const MALFORMED: &str = "a control message is malformed";
    let Envelope { version, body } = serde_json::from_slice(bytes).context(MALFORMED)?;
    ensure!(
        version == VERSION,
        "a control message has version {version}, and this program speaks version {VERSION}"
    );
    serde_json::from_value(body).context(MALFORMED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_understood_and_a_newer_one_is_refused_by_name() {
        let message = br#"{"version":1,"body":{"want":{"running":true,"balloon_bytes":4096}}}"#;
        let wanted = Wanted {
            running: true,
            balloon_bytes: 4096,
        };
        let request = Request::Want {
            wanted,
            presses_power_button: false,
        };
        assert_eq!(decode::<Request>(message).unwrap(), request);
        let error = decode::<Request>(br#"{"version":2,"body":"dance"}"#).unwrap_err();
        assert!(error.to_string().contains("has version 2"), "{error}");
    }

    #[test]
    fn the_longest_answer_fits_and_reads_as_a_plain_status() {
        let status = Status {
            reboots: u64::MAX,
            available_bytes: Some(u64::MAX),
            available_age: Duration::MAX,
            ..Status::default()
        };
        let answer = encode(&Answer {
            status,
            can_save: true,
            last_save: Some(SaveOutcome::new(u64::MAX, Some(&"\0".repeat(9999)))),
        })
        .unwrap();
        assert!(answer.len() <= MAX_MESSAGE_BYTES);
        assert_eq!(decode::<Status>(answer.as_bytes()).unwrap(), status);
        assert_eq!(decode::<Answer>(answer.as_bytes()).unwrap().status, status);
    }
}
