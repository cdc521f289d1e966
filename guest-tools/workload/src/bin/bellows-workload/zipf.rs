//! Draws items so that the one of rank `r` comes in proportion to `r` to the power of -0.99.

use bellows_workload::Rng;

const EXPONENT: f64 = 0.99;
/// Ranks times this prime are spread over the items, so that the popular ones are no neighbours.
const SPREAD: u64 = 4_294_967_311;
const STEPS: usize = 1 << 53;

pub struct Zipf {
    items: u32,
    rng: Rng,
}

impl Zipf {
    pub fn new(items: u32, seed: u64) -> Self {
        let rng = Rng::keyed(&[seed]);
        Self { items, rng }
    }

    /// An item, from 0. A rank's share is the curve's area within half a step of it.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "it is a rank"
    )]
    pub fn draw(&mut self) -> u64 {
        let area = |rank: f64| rank.powf(1.0 - EXPONENT);
        let (low, high) = (area(0.5), area(f64::from(self.items) + 0.5));
        let share = self.rng.below(STEPS) as f64 / STEPS as f64;
        let rank = (low + share * (high - low)).powf(1.0 / (1.0 - EXPONENT));
        let items = u64::from(self.items);
        rank.round() as u64 * (SPREAD % items) % items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_comes_and_the_popular_tenth_has_its_share() {
        let (mut zipf, mut counts) = (Zipf::new(1000, 1), [0_u32; 1000]);
        (0..200_000).for_each(|_| counts[usize::try_from(zipf.draw()).unwrap()] += 1);
        counts.sort_unstable();
        let weight = |ranks| {
            (1..=ranks)
                .map(|rank| f64::from(rank).powf(-EXPONENT))
                .sum::<f64>()
        };
        let share = f64::from(counts[900..].iter().sum::<u32>()) / 200_000.0;
        assert!((share - weight(100) / weight(1000)).abs() < 0.01, "{share}");
        assert!(counts[0] > 0);
    }
}
