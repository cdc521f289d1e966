//! What a driver and the VMM say to each other: one JSON message a packet.
//!
//! Every message states a whole state and never a change, so any of them can be repeated or
//! skipped, and a driver needs no history. The VMM answers each request with its [`Status`].

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
pub(crate) const MAX_MESSAGE_BYTES: usize = 4096;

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
    Quit,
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
}
