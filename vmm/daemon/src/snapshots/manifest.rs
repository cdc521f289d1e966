//! What a snapshot says of its VM besides memory and devices: a line of JSON, and then any seed for
//! cloud-init. Anyone may have written it, so it is checked like a request.

use anyhow::{Context, Result, ensure};
use bellows_api::{BlockPatch, Disk, Labels, MIB, NewVm, Refusal, Size, conflict, invalid};
use bellows_runtime::{Wording, purchase};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fingerprint::Fingerprint;
use crate::state::expect_version;
use crate::terms::{Source, Terms};

const VERSION: u64 = 1;
/// Far more than the largest request makes.
const MAX_LINE_BYTES: u64 = MIB;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u64,
    pub definition: NewVm,
    pub home: Home,
    pub labels: Labels,
    /// Its operator had paused it.
    pub paused: bool,
    /// One for each disk of the definition.
    disks: Vec<Fingerprint>,
    #[serde(skip)]
    pub seed: Option<Vec<u8>>,
}

/// Where a VM's DRAM came from.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Home {
    /// The block that was made for it.
    Own(BlockPatch),
    /// A block that it had joined.
    Block(String),
}

impl Home {
    pub fn own(terms: Terms) -> Self {
        Self::Own(BlockPatch {
            dram: Some(Size(terms.objectives.dram_bytes)),
            keep_unused: Some(Size(terms.objectives.keep_unused_bytes)),
            min_uncompressed: Some(Size(terms.objectives.min_uncompressed_bytes)),
            pages_per_visit: Some(terms.pages_per_visit),
            promotion_target_percent: Some(terms.promotion_target_percent),
            ..Default::default()
        })
    }

    /// The same again, unless a request names `dram` or a `block`.
    pub fn source(
        &self,
        memory_bytes: u64,
        dram: Option<Size>,
        block: Option<&String>,
    ) -> Result<Source, Refusal> {
        let (dram, mut patch) = match (dram, block, self) {
            (Some(_), Some(_), _) => return Err(invalid("block", "give dram or block, not both")),
            (None, Some(block), _) | (None, None, Self::Block(block)) => {
                return Ok(Source::Block(block.clone()));
            }
            (Some(dram), None, Self::Block(_)) => (dram, Default::default()),
            (dram, None, Self::Own(own)) => (dram.or(own.dram).unwrap_or(Size(0)), own.clone()),
        };
        purchase(memory_bytes, dram, None, Wording::Fields)?;
        patch.dram = Some(dram);
        // Objectives that a smaller purchase cannot meet are dropped.
        patch.keep_unused.take_if(|it| it.0 >= dram.0);
        patch.min_uncompressed.take_if(|it| it.0 > dram.0);
        Terms::default().with(&patch).map(Source::Purchase)
    }
}

impl Manifest {
    /// It knows nothing of the disks yet.
    pub fn new(definition: NewVm, home: Home, labels: Labels) -> Self {
        Self {
            version: VERSION,
            definition,
            home,
            labels,
            paused: false,
            disks: Vec::new(),
            seed: None,
        }
    }

    /// The VM must be frozen.
    pub fn note_disks(&mut self) -> Result<()> {
        let print = |text: &String| Fingerprint::of(&Disk::parse(text.as_ref())?.path);
        self.disks = (self.definition.disks.iter().map(print)).collect::<Result<_>>()?;
        Ok(())
    }

    /// Refuses to go on unless the disks are as they were. `advice` says what else can be done.
    pub fn check_disks(&self, advice: &str) -> Result<(), Refusal> {
        let mut disks = self.definition.disks.iter().zip(&self.disks);
        (disks.try_for_each(|(text, print)| print.expect_at(&Disk::parse(text.as_ref())?.path)))
            .map_err(|error| conflict(None, format!("{error:#}; {advice}")))
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = serde_json::to_vec(self)?;
        bytes.push(b'\n');
        bytes.extend(self.seed.iter().flatten());
        Ok(bytes)
    }

    pub fn decode(bytes: Vec<u8>) -> Result<Self> {
        Self::parse(bytes).context("cannot read its manifest")
    }

    fn parse(mut line: Vec<u8>) -> Result<Self> {
        let end = line.iter().position(|byte| *byte == b'\n');
        let end = end.filter(|end| *end as u64 <= MAX_LINE_BYTES);
        let seed = line.split_off(end.context("it does not start with a line of JSON")? + 1);
        expect_version(&line, VERSION)?;
        let mut manifest: Self = serde_json::from_slice(&line)?;
        ensure!(
            manifest.disks.len() == manifest.definition.disks.len(),
            "it does not describe each of the VM's disks"
        );
        ensure!(
            manifest.definition.cloud_init.is_none() == seed.is_empty(),
            "its seed for cloud-init does not go with its definition"
        );
        manifest.seed = (!seed.is_empty()).then_some(seed);
        Ok(manifest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = concat!(
        r#"{"version":1,"definition":{"name":"web","memory":268435456,"cloud_init":"/user-data","#,
        r#""disks":["/web.img,format=raw"]},"home":{"own":{"dram":134217728,"#,
        r#""min_uncompressed":100663296,"pages_per_visit":64}},"labels":{"a":"b"},"paused":true,"#,
        r#""disks":[{"kind":"file","bytes":512,"modified_ns":7}]}"#,
        "\nthe\nseed"
    );

    #[test]
    fn version_1_is_read_and_survives_writing() {
        let first = Manifest::decode(VERSION_1.into()).unwrap();
        let again = Manifest::decode(first.encode().unwrap()).unwrap();
        assert_eq!(again.seed.as_deref(), Some(&b"the\nseed"[..]));
        assert!(again.paused && again.labels.iter().count() == 1);
        assert_eq!(
            (again.definition, again.disks),
            (first.definition, first.disks)
        );
    }

    #[test]
    fn one_that_is_newer_or_at_odds_with_itself_is_refused() {
        for (from, to, words) in [
            (r#""version":1"#, r#""version":2"#, "version 2"),
            ("\nthe\nseed", "", "line of JSON"),
            ("the\nseed", "", "seed"),
            (r#""/web.img,format=raw""#, "", "each of the VM's disks"),
            (r#"{"a":"b"}"#, r#"{"":"b"}"#, "key"),
        ] {
            let refusal = Manifest::decode(VERSION_1.replace(from, to).into()).err();
            let refusal = format!("{:#}", refusal.unwrap());
            assert!(refusal.contains(words), "{refusal}");
        }
    }

    #[test]
    fn a_smaller_purchase_keeps_the_terms_that_fit() {
        let home = Manifest::decode(VERSION_1.into()).unwrap().home;
        for (dram, bought, floor) in [(None, 128, 96), (Some(Size(64 * MIB)), 64, 0)] {
            let Ok(Source::Purchase(terms)) = home.source(256 * MIB, dram, None) else {
                panic!("nothing was bought");
            };
            assert_eq!(terms.objectives.dram_bytes, bought * MIB);
            assert_eq!(terms.objectives.min_uncompressed_bytes, floor * MIB);
            assert_eq!(terms.pages_per_visit, 64);
        }
        assert!(home.source(256 * MIB, Some(Size(4096)), None).is_err());
    }
}
