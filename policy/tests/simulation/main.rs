//! A host in simulated time: seeded guests, balloons, purchases and failures against the real
//! policy. `BELLOWS_TEST_SEEDS` sets how many hosts.

mod block;
mod guest;

use std::time::Duration;

use bellows_policy::{Claim, GRACE_BYTES, Ledger, Objectives, Ring};
use fastrand::Rng;

use crate::block::Block;
use crate::guest::Driver;

const MIB: u64 = 1 << 20;
const HOST: u64 = 1024 * MIB;
const BLOCKS: usize = 5;
const TICK: Duration = Duration::from_millis(100);
/// Things keep changing for this many ticks, and are then left alone until the end.
const UNREST: u64 = 1200;
const END: u64 = UNREST + 9000;
/// Balloons are watched over the last five minutes.
const WATCHED: u64 = END - 3000;
const VISIT_BATCHES: u32 = 4;
const BATCH_CPU: Duration = Duration::from_millis(2);

struct Host {
    seed: u64,
    rng: Rng,
    ledger: Ledger,
    ring: Ring<usize>,
    blocks: Vec<Block>,
    /// For each block on the ring, the visits that others have had since its last.
    passed_over: [usize; BLOCKS],
    swings: [Swings; BLOCKS],
    visits: u64,
}

/// Counts a balloon's changes of direction, ignoring moves of under 8 MiB.
#[derive(Clone, Copy, Default)]
struct Swings {
    extreme: u64,
    growing: bool,
    count: u32,
}

impl Swings {
    fn observe(&mut self, size: u64) {
        if (size > self.extreme) == self.growing {
            self.extreme = size;
        } else if size.abs_diff(self.extreme) >= 8 * MIB {
            (self.extreme, self.growing) = (size, !self.growing);
            self.count += 1;
        }
    }
}

impl Host {
    fn new(seed: u64) -> Self {
        let (mut rng, mut ledger) = (Rng::with_seed(seed), Ledger::new(HOST));
        let sell = |_| {
            let mut claim = Claim::default();
            let wanted = Claim {
                sold: rng.u64(40..190) * MIB,
                reserved: GRACE_BYTES,
                ..claim
            };
            ledger.amend(&mut claim, wanted).unwrap();
            Block::new(claim, &mut rng)
        };
        Self {
            seed,
            blocks: (0..BLOCKS).map(sell).collect(),
            rng,
            ledger,
            ring: Ring::new(50),
            passed_over: [0; BLOCKS],
            swings: Default::default(),
            visits: 0,
        }
    }

    fn upset(&mut self) {
        let (block, rng) = (&mut self.blocks[self.rng.usize(..BLOCKS)], &mut self.rng);
        match rng.u8(..80) {
            0..3 => block.guest.change(rng),
            3 => block.replace_pager(),
            4 => block.spill_works = !block.spill_works,
            5..8 => {
                let sold = rng.u64(40..500) * MIB;
                let wanted = Claim {
                    sold,
                    returning: (block.claim.sold + block.claim.returning).saturating_sub(sold),
                    ..block.claim
                };
                if self.ledger.amend(&mut block.claim, wanted).is_ok() {
                    let mut now_and_then = || rng.u64(..sold) * u64::from(rng.u8(..3) == 0);
                    block.control.set_objectives(Objectives {
                        dram_bytes: sold,
                        keep_unused_bytes: now_and_then(),
                        min_uncompressed_bytes: now_and_then(),
                    });
                }
            }
            _ => {}
        }
    }

    fn walk_ring(&mut self, start: Duration) {
        let wants = |block: &Block| block.control.wants_visit(block.supply());
        for (index, block) in self.blocks.iter().enumerate() {
            if wants(block) {
                self.ring.join(index);
            } else {
                self.passed_over[index] = 0;
            }
        }
        let queued: Vec<_> = self.blocks.iter().map(wants).collect();
        let mut now = start;
        while now < start + TICK {
            let index = match self.ring.next(now) {
                Ok(index) => index,
                Err(rest) => {
                    now += rest.unwrap_or(TICK);
                    continue;
                }
            };
            let (block, mut cpu) = (&mut self.blocks[index], Duration::ZERO);
            while wants(block) && cpu < VISIT_BATCHES * BATCH_CPU {
                block.compress();
                cpu += BATCH_CPU;
            }
            self.ring.spend(now, cpu);
            now += cpu;
            self.visits += 1;
            if wants(block) {
                self.ring.join(index);
            }
            for other in (0..BLOCKS).filter(|&other| queued[other] && wants(&self.blocks[other])) {
                self.passed_over[other] += 1;
            }
            self.passed_over[index] = 0;
            let longest = self.passed_over.into_iter().max();
            assert!(longest < Some(BLOCKS), "seed {}: one starves", self.seed);
        }
    }

    fn tick(&mut self, tick: u64) {
        let (now, seed) = (TICK * u32::try_from(tick).unwrap(), self.seed);
        self.walk_ring(now);
        for (block, swings) in self.blocks.iter_mut().zip(&mut self.swings) {
            block.spill_works |= tick >= UNREST;
            block.tick(now);
            let pressure = block.control.pressure(block.supply());
            let report = block.guest.report(tick, &mut self.rng);
            let target = block.controller.step(now, pressure, report).target_bytes;
            block.guest.follow(target);
            swings.observe(block.guest.balloon);
            swings.count *= u32::from(tick >= WATCHED);

            // The daemon sells again what a shrinking block has given back.
            let returning = block.claim.returning.min(block.control.overdraft());
            let wanted = Claim {
                returning,
                ..block.claim
            };
            self.ledger.amend(&mut block.claim, wanted).unwrap();

            let context = || format!("seed {seed}, tick {tick}: {:?}", block.control);
            assert_eq!(block.control.used(), block.dram(), "{}", context());
            assert_eq!(block.breach, 0, "over the limit; {}", context());
            assert!(block.stuck_for < 10, "a fault starves; {}", context());
            assert!(target <= block.guest.memory.saturating_sub(block.claim.sold));
        }
        let sum = |part: fn(&Block) -> u64| self.blocks.iter().map(part).sum::<u64>();
        let claimed = sum(|block| block.claim.sold + block.claim.returning + block.claim.reserved);
        assert_eq!(claimed + self.ledger.unallocated(), HOST, "seed {seed}");
        assert!(sum(Block::dram) <= claimed, "seed {seed}: DRAM was made up");
    }

    fn run(mut self) -> Self {
        for tick in 0..END {
            if tick < UNREST {
                self.upset();
            }
            self.tick(tick);
        }
        self
    }
}

#[test]
fn limits_hold_dram_is_conserved_nobody_starves_and_balloons_come_to_rest() {
    let seeds = std::env::var("BELLOWS_TEST_SEEDS").map_or(40, |count| count.parse().unwrap());
    let (mut visits, mut ballooned, mut spilling, mut most_swings) = (0, 0, 0, 0);
    // In 938 a fast balloon makes a guest look starved that is not.
    for seed in (0..seeds).chain([938]) {
        let host = Host::new(seed).run();
        visits += host.visits;
        for (block, swings) in host.blocks.iter().zip(host.swings) {
            let context = format!("seed {seed}: {:?} {:?}", block.control, block.guest);
            assert_eq!(block.claim.returning, 0, "it never shrank; {context}");
            assert!(swings.count <= 2, "{} swings; {context}", swings.count);
            most_swings = most_swings.max(swings.count);
            ballooned += u64::from(block.guest.driver == Driver::Honest && block.guest.balloon > 0);
            spilling += u64::from(block.supply().spilled > 0);
        }
    }
    println!("{visits} visits; {ballooned} ballooned, {spilling} spilling; {most_swings} swings");
    assert!(visits > seeds && ballooned > seeds / 4 && spilling > seeds / 4);
}

#[test]
fn a_seed_decides_everything() {
    let outcome = |seed| {
        let blocks = Host::new(seed).run().blocks;
        let each = blocks
            .iter()
            .map(|b| format!("{:?} {:?}", b.control, b.guest));
        each.collect::<Vec<_>>()
    };
    assert_eq!(outcome(1), outcome(1));
    assert_ne!(outcome(1), outcome(2));
}
