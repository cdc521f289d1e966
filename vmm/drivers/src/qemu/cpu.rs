//! The CPU that a guest has seen, and whether another can stand in for it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

/// QEMU 7's emulation offers this, and later ones do not. No CPU ever had it, so no guest needs it.
const WITHDRAWN: &str = "pcommit";

/// What runs the vCPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accelerator {
    Kvm,
    Emulation,
}

impl Accelerator {
    /// The value of `-cpu`. Five-level paging makes every emulated TLB miss dearer.
    pub fn cpu_option(self) -> &'static str {
        match self {
            Self::Kvm => "host",
            Self::Emulation => "max,la57=off",
        }
    }

    /// The arguments of `query-cpu-model-expansion` for that CPU. A static expansion has no aliases.
    pub fn expansion(self) -> Value {
        let model = match self {
            Self::Kvm => json!({"name": "host"}),
            Self::Emulation => json!({"name": "max", "props": {"la57": false}}),
        };
        json!({"type": "static", "model": model})
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub vendor: String,
    pub features: BTreeSet<String>,
}

impl Cpu {
    /// From the answer to `query-cpu-model-expansion`.
    pub fn from_expansion(answer: &Value) -> Result<Self> {
        let properties = &answer["model"]["props"];
        let vendor = (properties["vendor"].as_str()).context("QEMU names no vendor of its CPU")?;
        let properties = properties.as_object().into_iter().flatten();
        Ok(Self {
            vendor: vendor.to_owned(),
            features: (properties.filter(|(_, value)| **value == true))
                .map(|(name, _)| name.clone())
                .collect(),
        })
    }

    /// Succeeds if a guest that has seen `saved` can go on with this one.
    pub fn check_replaces(&self, saved: &Self) -> Result<()> {
        ensure!(
            self.vendor == saved.vendor,
            "the VM was saved on a CPU from {}, and this one is from {}",
            saved.vendor,
            self.vendor
        );
        let missing = saved.features.difference(&self.features);
        let missing: Vec<_> = (missing.map(String::as_str))
            .filter(|name| *name != WITHDRAWN)
            .collect();
        ensure!(
            missing.is_empty(),
            "the VM was saved on a CPU with features that this one lacks: {}",
            missing.join(", ")
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_qemu_stands_in_for_an_earlier_one_but_not_the_reverse() {
        let [earlier, later] = [(true, false), (false, true)].map(|(pcommit, sha)| {
            let props =
                json!({"vendor": "AuthenticAMD", "family": 15, "pcommit": pcommit, "sha-ni": sha});
            Cpu::from_expansion(&json!({"model": {"props": props}})).unwrap()
        });
        later.check_replaces(&earlier).unwrap();
        let error = earlier.check_replaces(&later).unwrap_err();
        assert!(error.to_string().ends_with("lacks: sha-ni"));
    }
}
