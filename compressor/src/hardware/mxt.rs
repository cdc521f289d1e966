//! MXT: four lines of 1 KiB, each with an entry of 16 bytes and up to four sectors of 256.

use super::Charge;
use crate::{Page, lz4, narrow};

const LINES: usize = 4;
const LINE_BYTES: usize = 1024;
const ENTRY_BYTES: usize = 16;
const SECTOR_BYTES: usize = 256;
/// A line of under 120 bits is trivial, and lives in its entry.
const MAX_TRIVIAL_BYTES: usize = 14;
/// An entry's first byte is this, or a trivial line's length.
const IN_SECTORS: u8 = 0x80;
const _: () = assert!(LINES * ENTRY_BYTES == Charge::METADATA_BYTES);

/// A line under lz4, or as it is if that is no shorter.
struct Line {
    bytes: [u8; LINE_BYTES],
    len: usize,
}

/// Where a line's whole sectors and the rest of it are, in bytes from the first sector.
#[derive(Clone, Copy, Default)]
struct Places {
    body: usize,
    tail: usize,
}

fn compress(page: &Page) -> [Line; LINES] {
    std::array::from_fn(|index| {
        let (plain, mut bytes) = (page.as_chunks().0[index], [0; LINE_BYTES]);
        match lz4::compress(&plain, &mut bytes[..LINE_BYTES - 1]) {
            Some(len) => Line { bytes, len },
            None => Line {
                bytes: plain,
                len: LINE_BYTES,
            },
        }
    })
}

fn in_sectors(len: usize) -> usize {
    if len > MAX_TRIVIAL_BYTES { len } else { 0 }
}

/// Places lines of these lengths, and says how much their sectors take. Two cohorts, which are
/// lines of one page, share a sector if their tails fit in it.
fn lay_out(lens: [usize; LINES]) -> ([Places; LINES], usize) {
    let (lens, mut places, mut end) = (lens.map(in_sectors), [Places::default(); LINES], 0);
    let tail = |line: usize| lens[line] % SECTOR_BYTES;
    for (line, place) in places.iter_mut().enumerate() {
        place.body = end;
        end += lens[line] - tail(line);
    }
    let mut order = [0, 1, 2, 3];
    order.sort_unstable_by_key(|&line| (tail(line), line));
    let mut left = &order[order.partition_point(|&line| tail(line) == 0)..];
    // The longest tail takes the shortest with it, which finds the most pairs.
    while let Some((&longest, rest)) = left.split_last() {
        (places[longest].tail, left) = (end, rest);
        if let Some((&shortest, rest)) = left.split_first()
            && tail(longest) + tail(shortest) <= SECTOR_BYTES
        {
            (places[shortest].tail, left) = (end + tail(longest), rest);
        }
        end += SECTOR_BYTES;
    }
    (places, end)
}

pub(super) fn charge(page: &Page) -> Charge {
    let lens = compress(page).map(|line| line.len);
    Charge {
        payload_bytes: lens.map(in_sectors).iter().sum(),
        allocated_bytes: lay_out(lens).1,
    }
}

/// Writes the entries and then the sectors, and returns their length if they fit.
pub(crate) fn encode(page: &Page, out: &mut [u8]) -> Option<usize> {
    let lines = compress(page);
    let (places, allocated) = lay_out(lines.each_ref().map(|line| line.len));
    let out = out.get_mut(..Charge::METADATA_BYTES + allocated)?;
    out.fill(0);
    let (entries, sectors) = out.split_at_mut(Charge::METADATA_BYTES);
    for ((line, place), entry) in lines
        .iter()
        .zip(places)
        .zip(entries.chunks_mut(ENTRY_BYTES))
    {
        let bytes = &line.bytes[..line.len];
        if line.len <= MAX_TRIVIAL_BYTES {
            entry[0] = narrow(line.len);
            entry[1..][..line.len].copy_from_slice(bytes);
            continue;
        }
        entry[0] = IN_SECTORS;
        let fields = [line.len, place.body, place.tail].map(|n| u16::to_le_bytes(narrow(n)));
        entry[1..7].copy_from_slice(fields.as_flattened());
        let (body, tail) = bytes.split_at(line.len - line.len % SECTOR_BYTES);
        sectors[place.body..][..body.len()].copy_from_slice(body);
        sectors[place.tail..][..tail.len()].copy_from_slice(tail);
    }
    Some(out.len())
}

/// `None` if the payload is damaged.
pub(crate) fn decode(payload: &[u8], out: &mut Page) -> Option<()> {
    let (entries, sectors) = payload.split_at_checked(Charge::METADATA_BYTES)?;
    for (entry, out) in entries.chunks(ENTRY_BYTES).zip(out.chunks_mut(LINE_BYTES)) {
        let mut joined = [0; LINE_BYTES];
        let bytes = if entry[0] == IN_SECTORS {
            let field = |at: usize| usize::from(u16::from_le_bytes([entry[at], entry[at + 1]]));
            let (line, whole) = (
                joined.get_mut(..field(1))?,
                field(1) - field(1) % SECTOR_BYTES,
            );
            let (body, tail) = line.split_at_mut(whole);
            for (part, at) in [(body, field(3)), (tail, field(5))] {
                part.copy_from_slice(sectors.get(at..at + part.len())?);
            }
            &*line
        } else {
            entry[1..].get(..entry[0].into())?
        };
        match bytes.len() {
            LINE_BYTES => out.copy_from_slice(bytes),
            _ => lz4::decompress(bytes, out)
                .filter(|&len| len == LINE_BYTES)
                .map(drop)?,
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_papers_examples_take_the_sectors_that_it_says() {
        let sectors = |lens| lay_out(lens).1 / SECTOR_BYTES;
        // Trivial lines, one that does not compress, one at 2:1, and two cohorts of 100 bytes.
        assert_eq!(sectors([14, 14, 14, 14]), 0);
        assert_eq!(sectors([1024, 14, 14, 14]), 4);
        assert_eq!(sectors([512, 14, 14, 14]), 2);
        assert_eq!(sectors([100, 100, 14, 14]), 1);
        // 120 bits is not trivial, a sector has two cohorts at most, and 257 bytes is too much.
        assert_eq!(sectors([15, 15, 15, 14]), 2);
        assert_eq!(sectors([128, 129, 14, 14]), 2);
        assert_eq!(sectors([256 + 200, 56, 768 + 130, 126]), 6);
    }
}
