//! What is put around the state that Firecracker or Cloud Hypervisor has saved.
//!
//! It is eight bytes of magic, the version and the header's length as little-endian 32-bit numbers,
//! a header of JSON, and then the VMM's own bytes. It comes from a file, so none of it is trusted.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bellows_microvm::CpuOffer;
use serde_json::{Value, json};

const MAGIC: &[u8; 8] = b"BLWSSTCK";
const VERSION: u32 = 1;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Cloud Hypervisor's state is text, and the larger: it has tens of KiB for each vCPU.
const MAX_BYTES: u64 = 64 << 20;

pub struct Envelope {
    /// What else the VMM's driver needs to build the same machine.
    pub machine: Value,
    pub state: Vec<u8>,
}

/// All of a file that holds a state, wherever its position is.
pub fn contents(file: &File) -> Result<Vec<u8>> {
    let length = file.metadata()?.len();
    ensure!(length <= MAX_BYTES, "the saved state has {length} bytes");
    let mut bytes = vec![0; length.try_into()?];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

impl Envelope {
    /// Writes it as the state of a `vmm` on this host.
    pub fn write(&self, vmm: &str, mut file: &File) -> Result<()> {
        Ok(file.write_all(&self.encode(vmm, &CpuOffer::here()?)?)?)
    }

    /// Reads one that a `vmm` on this host can go on from.
    pub fn read(vmm: &str, file: &File) -> Result<Self> {
        Self::decode(vmm, &CpuOffer::here()?, &contents(file)?)
    }

    fn encode(&self, vmm: &str, cpu: &CpuOffer) -> Result<Vec<u8>> {
        let header = json!({"vmm": vmm, "cpu": cpu, "machine": self.machine}).to_string();
        let numbers = [VERSION, header.len().try_into()?].map(u32::to_le_bytes);
        let numbers = numbers.as_flattened();
        let bytes = [MAGIC, numbers, header.as_bytes(), &self.state].concat();
        ensure!(
            header.len() <= MAX_HEADER_BYTES && bytes.len() as u64 <= MAX_BYTES,
            "the VMM's state is too large to restore"
        );
        Ok(bytes)
    }

    fn decode(vmm: &str, cpu: &CpuOffer, bytes: &[u8]) -> Result<Self> {
        const CUT_SHORT: &str = "the saved state is cut short";
        const DAMAGED: &str = "the saved state's header is damaged";
        let foreign = || format!("the saved state is not {vmm}'s");
        let rest = bytes.strip_prefix(MAGIC).with_context(foreign)?;
        let (version, rest) = rest.split_first_chunk().context(CUT_SHORT)?;
        let version = u32::from_le_bytes(*version);
        ensure!(
            version == VERSION,
            "the saved state has version {version}, and this Bellows reads version {VERSION}"
        );
        let (length, rest) = rest.split_first_chunk().context(CUT_SHORT)?;
        let length = u32::from_le_bytes(*length) as usize;
        ensure!(
            length <= MAX_HEADER_BYTES,
            "{DAMAGED}: it claims {length} bytes"
        );
        let (header, state) = rest.split_at_checked(length).context(CUT_SHORT)?;
        let header: Value = serde_json::from_slice(header).context(DAMAGED)?;
        ensure!(header["vmm"] == vmm, foreign());
        cpu.check_replaces(&serde_json::from_value(header["cpu"].clone()).context(DAMAGED)?)?;
        Ok(Self {
            machine: header["machine"].clone(),
            state: state.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AVX2: u32 = 1 << 5;

    fn cpu(features: u32) -> CpuOffer {
        serde_json::from_value(json!([[7, 0, 0, features, 0, 0]])).unwrap()
    }

    fn first_version() -> Vec<u8> {
        let header = br#"{"cpu":[[7,0,0,32,0,0]],"machine":[1],"vmm":"firecracker"}"#;
        let length = u32::try_from(header.len()).unwrap().to_le_bytes();
        [b"BLWSSTCK\x01\0\0\0", &length[..], header, b"state"].concat()
    }

    #[test]
    fn the_first_version_stays_readable() {
        let decode = |bytes: &[u8]| Envelope::decode("firecracker", &cpu(AVX2), bytes).unwrap();
        let again = decode(&first_version()).encode("firecracker", &cpu(AVX2));
        let read = decode(&again.unwrap());
        assert_eq!((read.machine, &read.state[..]), (json!([1]), &b"state"[..]));
    }

    #[test]
    fn what_cannot_be_restored_is_refused_with_the_cause() {
        let refusal = |vmm, features, bytes: &[u8]| {
            let error = Envelope::decode(vmm, &cpu(features), bytes).err();
            error.unwrap().to_string()
        };
        let bytes = first_version();
        assert!(refusal("firecracker", 0, &bytes).contains("lacks: avx2"));
        assert!(refusal("cloud-hypervisor", AVX2, &bytes).contains("not cloud-hypervisor's"));
        for (at, cause) in [
            (0, "not"),
            (8, "version 2"),
            (15, "claims"),
            (16, "damaged"),
        ] {
            let mut bytes = bytes.clone();
            bytes[at] = 2;
            assert!(refusal("firecracker", AVX2, &bytes).contains(cause));
        }
        for end in MAGIC.len()..bytes.len() - b"state".len() {
            assert!(refusal("firecracker", AVX2, &bytes[..end]).contains("cut short"));
        }
    }
}
