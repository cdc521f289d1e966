//! What stands before QEMU's stream in a saved state: all that it takes to start a QEMU that can
//! load it.
//!
//! It is eight bytes of magic, the version and the body's length as little-endian 32-bit numbers,
//! and a body of JSON. It comes from a file, so none of it is trusted.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::cpu::{Accelerator, Cpu};

const MAGIC: &[u8; 8] = b"BLWSQEMU";
const VERSION: u32 = 1;
const MAX_BODY_BYTES: u32 = 32 << 10;
const MAX_NAME_BYTES: usize = 64;
/// The lengths of the groups of digits in a UUID.
const UUID_GROUPS: [usize; 5] = [8, 4, 4, 4, 12];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// Such as `pc-q35-7.2`, which later QEMUs build just the same.
    pub machine: String,
    pub accelerator: Accelerator,
    /// Absent if the VM has no device for it.
    pub generation_id: Option<String>,
    pub cpu: Cpu,
}

impl Header {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.check()?;
        let body = json!({
            "machine": self.machine,
            "kvm": self.accelerator == Accelerator::Kvm,
            "generation_id": self.generation_id,
            "cpu_vendor": self.cpu.vendor,
            "cpu_features": Vec::from_iter(self.cpu.features.iter().cloned()),
        })
        .to_string();
        let length = u32::try_from(body.len()).ok();
        let length = (length.filter(|length| *length <= MAX_BODY_BYTES))
            .context("QEMU's CPU has too many features to record")?;
        let numbers = [VERSION, length].map(u32::to_le_bytes);
        Ok([MAGIC, numbers.as_flattened(), body.as_bytes()].concat())
    }

    /// Returns the header of `file`, and where QEMU's stream begins.
    pub fn read(file: &File) -> Result<(Self, u64)> {
        let mut offset = 0;
        let mut next = |bytes: &mut [u8]| {
            (file.read_exact_at(bytes, offset)).context("the saved state is cut short")?;
            offset += bytes.len() as u64;
            anyhow::Ok(offset)
        };
        let (mut magic, mut version, mut length) = ([0; 8], [0; 4], [0; 4]);
        next(&mut magic)?;
        ensure!(magic == *MAGIC, "the saved state is not QEMU's");
        next(&mut version)?;
        let version = u32::from_le_bytes(version);
        ensure!(
            version == VERSION,
            "QEMU's saved state has version {version}, and this Bellows reads version {VERSION}"
        );
        next(&mut length)?;
        let length = u32::from_le_bytes(length);
        ensure!(
            length <= MAX_BODY_BYTES,
            "QEMU's saved state is damaged: its header claims {length} bytes"
        );
        let mut body = vec![0; length as usize];
        let end = next(&mut body)?;
        let header = Self::parse(&body).context("QEMU's saved state is damaged")?;
        Ok((header, end))
    }

    fn parse(body: &[u8]) -> Result<Self> {
        let body: Value = serde_json::from_slice(body)?;
        let text = |value: &Value, what: &str| {
            (value.as_str().map(str::to_owned)).with_context(|| format!("its {what} is no text"))
        };
        let features = (body["cpu_features"].as_array()).context("it lists no CPU features")?;
        let header = Self {
            machine: text(&body["machine"], "machine type")?,
            accelerator: match body["kvm"].as_bool() {
                Some(true) => Accelerator::Kvm,
                Some(false) => Accelerator::Emulation,
                None => bail!("it does not say whether the VM ran on KVM"),
            },
            generation_id: match &body["generation_id"] {
                Value::Null => None,
                id => Some(text(id, "generation id")?),
            },
            cpu: Cpu {
                vendor: text(&body["cpu_vendor"], "CPU vendor")?,
                features: (features.iter().map(|name| text(name, "CPU feature")))
                    .collect::<Result<_>>()?,
            },
        };
        header.check()?;
        Ok(header)
    }

    /// The machine type and the id go on a command line, and the rest into messages.
    fn check(&self) -> Result<()> {
        let version = self.machine.strip_prefix("pc-q35-");
        ensure!(
            version.is_some_and(is_name),
            "{:?} is no version of the q35 machine",
            self.machine
        );
        if let Some(id) = &self.generation_id {
            let is_hex = id.chars().all(|it| it == '-' || it.is_ascii_hexdigit());
            ensure!(
                is_hex && id.split('-').map(str::len).eq(UUID_GROUPS),
                "the generation id is no UUID"
            );
        }
        let Cpu { vendor, features } = &self.cpu;
        let is_printable = vendor.chars().all(|it| it == ' ' || it.is_ascii_graphic());
        ensure!(
            is_printable && vendor.len() <= MAX_NAME_BYTES && features.iter().all(|it| is_name(it)),
            "the CPU's vendor or one of its features is no name"
        );
        Ok(())
    }

    /// Makes it that of a copy of the VM.
    pub fn renew_generation_id(&mut self) -> Result<()> {
        if let Some(id) = &mut self.generation_id {
            let mut random = [0; 16];
            // No signal interrupts a request for so few bytes.
            rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
            let digits = format!("{:032x}", u128::from_le_bytes(random));
            let mut digits = digits.chars();
            *id = (UUID_GROUPS.map(|length| String::from_iter(digits.by_ref().take(length))))
                .join("-");
        }
        Ok(())
    }
}

fn is_name(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(is_plain)
}

#[cfg(test)]
pub mod tests {
    use std::io::Write;

    use super::*;

    pub fn header() -> Header {
        Header {
            machine: "pc-q35-7.2".into(),
            accelerator: Accelerator::Emulation,
            generation_id: Some("324e6eaf-d1d1-4bf6-bf41-b9bb6c91fb87".into()),
            cpu: Cpu {
                vendor: "AuthenticAMD".into(),
                features: ["avx2", "sse4.1"].map(String::from).into(),
            },
        }
    }

    fn read(bytes: &[u8]) -> Result<(Header, u64)> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        Header::read(&file)
    }

    #[test]
    fn the_first_version_stays_readable() {
        let body = r#"{"machine":"pc-q35-7.2","kvm":false,"cpu_vendor":"AuthenticAMD",
            "generation_id":"324e6eaf-d1d1-4bf6-bf41-b9bb6c91fb87","cpu_features":["avx2","sse4.1"]}"#;
        let length = u32::try_from(body.len()).unwrap().to_le_bytes();
        let bytes = [b"BLWSQEMU\x01\0\0\0", &length[..], body.as_bytes(), b"QEVM"].concat();
        assert_eq!(read(&bytes).unwrap(), (header(), bytes.len() as u64 - 4));
    }

    #[test]
    fn a_newer_or_oversized_header_is_refused_with_the_cause() {
        for (at, cause) in [(0, "not QEMU's"), (8, "version 2"), (15, "claims")] {
            let mut bytes = header().to_bytes().unwrap();
            bytes[at] = 2;
            let error = read(&bytes).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn no_damage_gets_an_option_onto_the_command_line() {
        let bytes = header().to_bytes().unwrap();
        for at in 0..bytes.len() {
            assert!(read(&bytes[..at]).is_err());
            for byte in *b",= \"\\\0\xff" {
                let mut damaged = bytes.clone();
                damaged[at] = byte;
                if let Ok((header, _)) = read(&damaged) {
                    let line = header.machine + &header.generation_id.unwrap_or_default();
                    assert!(!line.as_bytes().contains(&byte), "{line}");
                }
            }
        }
    }

    #[test]
    fn a_copy_gets_a_new_id_only_if_it_has_the_device() {
        let mut copy = header();
        copy.renew_generation_id().unwrap();
        assert_ne!(copy, header());
        assert_eq!(read(&copy.to_bytes().unwrap()).unwrap().0, copy);
        copy.generation_id = None;
        copy.renew_generation_id().unwrap();
        assert_eq!(
            read(&copy.to_bytes().unwrap()).unwrap().0.generation_id,
            None
        );
    }
}
