//! Which sizes a block can be given. Every way to buy DRAM is checked here.

use bellows_api::{BlockPatch, Refusal, Size, invalid};
use bellows_pager::minimum_dram;
use bellows_policy::{Objectives, PAGE_BYTES};

/// Far above any host, and far below where sums overflow.
pub const MAX_DRAM: Size = Size(1 << 50);

/// How a refusal names a size, which is how the user gave it.
#[derive(Clone, Copy)]
pub enum Wording {
    /// `--dram 1 GiB`
    Flags,
    /// `dram of 1 GiB`
    Fields,
}

impl Wording {
    fn name(self, field: &str, size: Size) -> String {
        match self {
            Self::Flags => format!("--{} {size}", field.replace('_', "-")),
            Self::Fields => format!("{field} of {size}"),
        }
    }
}

/// The objectives of a block that is bought for one VM.
pub fn purchase(
    memory_bytes: u64,
    dram: Size,
    min_uncompressed: Option<Size>,
    wording: Wording,
) -> Result<Objectives, Refusal> {
    let (memory, minimum) = (Size(memory_bytes), Size(minimum_dram(memory_bytes)));
    if dram.0 < minimum.0 {
        let dram = wording.name("dram", dram);
        let detail = format!("{dram} is below the minimum of {minimum} for {memory} of memory");
        return Err(invalid("dram", detail));
    }
    let patch = BlockPatch {
        dram: Some(dram),
        min_uncompressed,
        ..BlockPatch::default()
    };
    amend(Objectives::new(0), &patch, wording)
}

/// These objectives with the sizes of a patch, each rounded down to a page.
pub fn amend(
    mut objectives: Objectives,
    patch: &BlockPatch,
    wording: Wording,
) -> Result<Objectives, Refusal> {
    let set = |field, size: Option<Size>, objective: &mut u64| {
        if let Some(size) = size.filter(|size| size.0 > MAX_DRAM.0) {
            let size = wording.name(field, size);
            let detail = format!("{size} is above the maximum of {MAX_DRAM}");
            return Err(invalid(field, detail));
        }
        *objective = size.map_or(*objective, |size| size.0 / PAGE_BYTES * PAGE_BYTES);
        Ok(Size(*objective))
    };
    let dram = set("dram", patch.dram, &mut objectives.dram_bytes)?;
    let keep_unused = &mut objectives.keep_unused_bytes;
    set("keep_unused", patch.keep_unused, keep_unused)?;
    let floor = &mut objectives.min_uncompressed_bytes;
    let floor = set("min_uncompressed", patch.min_uncompressed, floor)?;
    if patch.dram.is_some() && dram.0 == 0 {
        let detail = "dram is at least 4 KiB; a bare number is bytes";
        return Err(invalid("dram", detail));
    }
    if dram.0 > 0 && floor.0 > dram.0 {
        let floor = wording.name("min_uncompressed", floor);
        let detail = format!("{floor} is more than {}", wording.name("dram", dram));
        let field = (patch.min_uncompressed).map_or("dram", |_| "min_uncompressed");
        return Err(invalid(field, detail));
    }
    Ok(objectives)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_and_fields_have_the_same_limits() {
        for (wording, words) in [
            (Wording::Flags, "--dram 2048 TiB"),
            (Wording::Fields, "dram of 2048 TiB"),
        ] {
            let buy = |bytes| purchase(1 << 30, Size(bytes), None, wording);
            assert_eq!(buy((2 << 40) + 1).unwrap().dram_bytes, 2 << 40);
            assert_eq!(
                buy(2 << 50).unwrap_err().to_string(),
                format!("{words} is above the maximum of 1024 TiB")
            );
        }
    }
}
