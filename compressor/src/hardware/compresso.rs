//! Compresso: 64 lines, each in a bin of 0, 8, 32 or 64 bytes, end to end in chunks of 512.

use super::Charge;
use super::bit_plane::{self, Line};
use crate::{Page, narrow};

const BINS: [usize; 4] = [0, 8, 32, size_of::<Line>()];
const CHUNK_BYTES: usize = 512;

fn bin_of(bytes: usize) -> usize {
    BINS.partition_point(|&bin| bin < bytes).min(BINS.len() - 1)
}

/// What LinePack takes for lines of these sizes.
pub(super) fn line_pack(sizes: impl Iterator<Item = usize>) -> Charge {
    let add = |(payload, packed), size| (payload + size, packed + BINS[bin_of(size)]);
    let (payload_bytes, packed): (usize, usize) = sizes.fold((0, 0), add);
    Charge {
        payload_bytes,
        allocated_bytes: packed.next_multiple_of(CHUNK_BYTES),
    }
}

/// Writes the metadata, whose first 16 bytes have each line's bin, and then the chunks. Returns
/// their length if they fit.
pub(crate) fn encode(page: &Page, out: &mut [u8]) -> Option<usize> {
    out.fill(0);
    let (bins, chunks) = out.split_at_mut_checked(Charge::METADATA_BYTES)?;
    let mut end = 0;
    for (index, line) in page.as_chunks().0.iter().enumerate() {
        if *line == [0; 64] {
            continue;
        }
        let code = bit_plane::encode(line);
        let bin = bin_of(code.as_bytes().len());
        let bytes = if BINS[bin] == line.len() {
            line
        } else {
            code.as_bytes()
        };
        chunks
            .get_mut(end..end + bytes.len())?
            .copy_from_slice(bytes);
        bins[index / 4] |= narrow::<u8>(bin) << (index % 4 * 2);
        end += BINS[bin];
    }
    let allocated = end.next_multiple_of(CHUNK_BYTES);
    (allocated <= chunks.len()).then_some(Charge::METADATA_BYTES + allocated)
}

/// `None` if the payload is damaged.
pub(crate) fn decode(payload: &[u8], out: &mut Page) -> Option<()> {
    let (bins, mut chunks) = payload.split_at_checked(Charge::METADATA_BYTES)?;
    for (index, line) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let bin = BINS[usize::from(bins[index / 4] >> (index % 4 * 2) & 3)];
        let bytes = chunks.split_off(..bin)?;
        match bin {
            0 => line.fill(0),
            64 => line.copy_from_slice(bytes),
            _ => bit_plane::decode(bytes, line)?,
        }
    }
    Some(())
}
