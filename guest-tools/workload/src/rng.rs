//! SplitMix64: additions, shifts and multiplications only, which an emulated CPU runs quickly.

/// A seeded stream of numbers.
pub struct Rng(u64);

impl Rng {
    /// Starts a stream that depends on every one of `keys`.
    pub fn keyed(keys: &[u64]) -> Self {
        Self(keys.iter().fold(0, |state, key| Self(state ^ key).next()))
    }

    #[inline(always)]
    pub(crate) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// A number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        crate::to_usize(((u128::from(self.next()) * bound as u128) >> 64) as u64)
    }
}
