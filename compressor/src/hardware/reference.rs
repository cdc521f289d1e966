//! The sizes that Compresso's baselines would reach. No page is stored in these.

use super::Charge;
use super::bit_plane::Line;

/// The bytes of a base and of each difference from it, smallest result first.
const ENCODINGS: [(usize, usize); 6] = [(8, 1), (4, 1), (8, 2), (2, 1), (4, 2), (8, 4)];
const LCP_PAGE_BYTES: [usize; 5] = [0, 512, 1024, 2048, 4096];

/// Base-delta-immediate: every word is near zero, or near the first that is not.
pub(super) fn bdi_bytes(line: &Line) -> usize {
    if line[8..] == line[..56] {
        return if line[..8] == [0; 8] { 0 } else { 8 };
    }
    let works = |&(base, delta): &(usize, usize)| {
        // In the top of 64 bits, words of any size wrap alike.
        let word = |bytes: &[u8]| {
            bytes
                .iter()
                .fold(0, |all, &b| all >> 8 | u64::from(b) << 56)
        };
        let is_small =
            |word: u64| matches!(word.cast_signed() >> (63 - 8 * (base - delta)), -1 | 0);
        let mut far = line.chunks(base).map(word).filter(|&word| !is_small(word));
        let first = far.next().unwrap_or(0);
        far.all(|word| is_small(word.wrapping_sub(first)))
    };
    let encoding = ENCODINGS.into_iter().find(works);
    encoding.map_or(line.len(), |(base, delta)| base + line.len() / base * delta)
}

/// A linearly compressed page gives every line one size, and keeps longer ones whole beside them.
pub(super) fn lcp(sizes: impl Iterator<Item = usize>) -> Charge {
    let mut counts = [0; size_of::<Line>() + 1];
    sizes.for_each(|size| counts[size] += 1);
    let mut longer: usize = counts.iter().sum();
    let (lines, mut best, mut payload_bytes) = (longer, usize::MAX, 0);
    for (target, count) in counts.into_iter().enumerate() {
        longer -= count;
        best = best.min(lines * target + longer * size_of::<Line>());
        payload_bytes += target * count;
    }
    Charge {
        payload_bytes,
        allocated_bytes: LCP_PAGE_BYTES[LCP_PAGE_BYTES.partition_point(|&size| size < best)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pointers_and_small_numbers_share_a_line_under_bdi() {
        let line = |word: fn(u64) -> u64| -> Line {
            std::array::from_fn(|at| word(at as u64 / 8).to_le_bytes()[at % 8])
        };
        assert_eq!(bdi_bytes(&line(|_| 0)), 0);
        assert_eq!(bdi_bytes(&line(|_| 0x7f12_3456_789a)), 8);
        assert_eq!(
            bdi_bytes(&line(|n| [0x7f12_3456_789a + n * 16, 3][(n % 2) as usize])),
            16
        );
        assert_eq!(bdi_bytes(&line(|n| 0x7f12_3456_789a - n * 4000)), 24);
        assert_eq!(
            bdi_bytes(&line(|n| (n + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))),
            64
        );
    }

    #[test]
    fn lcp_pays_in_full_for_each_exception() {
        let taken = |small| lcp((0..64).map(|line| if line < small { 8 } else { 20 }));
        // 64 * 8 and 64 for each exception, until 64 * 20 is less.
        let sizes = [64, 56, 55].map(|small| taken(small).allocated_bytes);
        assert_eq!(sizes, [512, 1024, 2048]);
    }
}
