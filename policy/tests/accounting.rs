//! The control block and the ladder, against their invariants.

use bellows_policy::{ControlBlock, GRACE_BYTES, Objectives, PAGE_BYTES, Rung, Step, Supply};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const MIB: u64 = 1 << 20;
const BATCH: u64 = 64 * PAGE_BYTES;

/// A block whose pages are plain byte counts, and which does as the ladder says at once.
struct Model {
    block: ControlBlock,
    supply: Supply,
    incompressible: u64,
    /// The share of its size, in percent, that a page now compresses to.
    percent: u64,
}

impl Model {
    fn new(objectives: Objectives) -> Self {
        let mut block = ControlBlock::new(objectives);
        block.charge(4 * MIB);
        Self {
            block,
            supply: Supply {
                fixed: 4 * MIB,
                ..Supply::default()
            },
            incompressible: 0,
            percent: 25,
        }
    }

    fn settle(&mut self) {
        for _ in 0..100_000 {
            match self.block.next_step(&self.supply) {
                Step::Compress if self.percent == 100 => {
                    self.supply.listed -= BATCH;
                    self.incompressible += BATCH;
                }
                Step::Compress => {
                    let stored = BATCH * self.percent / 100;
                    self.block.charge_for_move(stored);
                    self.check_limit();
                    self.block.credit(BATCH);
                    self.supply.listed -= BATCH;
                    self.supply.arena += stored;
                }
                Step::Spill => {
                    let from = if self.incompressible > 0 {
                        &mut self.incompressible
                    } else {
                        &mut self.supply.arena
                    };
                    let bytes = BATCH.min(*from);
                    assert!(bytes > 0, "the floor left nothing to spill");
                    *from -= bytes;
                    self.supply.spilled += bytes;
                    self.block.credit(bytes);
                }
                Step::Unspill => {
                    let bytes = BATCH.min(self.supply.spilled);
                    self.supply.spilled -= bytes;
                    self.incompressible += bytes;
                    self.block.charge(bytes);
                }
                _ => return,
            }
        }
        panic!("the ladder never rests");
    }

    fn touch(&mut self, bytes: u64) {
        for _ in 0..bytes / BATCH {
            self.settle();
            assert!(self.block.room() >= BATCH, "a fault would wait for ever");
            self.block.charge(BATCH);
            self.supply.listed += BATCH;
            self.check_limit();
        }
        self.settle();
    }

    fn discard(&mut self, percent: u64) {
        for held in [
            &mut self.supply.listed,
            &mut self.supply.arena,
            &mut self.incompressible,
        ] {
            let bytes = *held * percent / 100;
            *held -= bytes;
            self.block.credit(bytes);
        }
        self.supply.spilled -= self.supply.spilled * percent / 100;
        self.settle();
    }

    fn check_limit(&self) {
        let block = &self.block;
        assert!(
            block.used() <= block.objectives().dram_bytes + block.overdraft() + block.grace_lent(),
            "{block:?}"
        );
    }
}

#[derive(Clone, Debug)]
enum Event {
    Touch { mib: u64, percent: u64 },
    Discard { percent: u64 },
    Buy { mib: u64, uncompressed_percent: u64 },
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (1..200_u64, prop_oneof![0..85_u64, Just(100)]).prop_map(|(mib, percent)| Event::Touch { mib, percent }),
        1 => (0..=100_u64).prop_map(|percent| Event::Discard { percent }),
        1 => (36..900_u64, 0..=100_u64).prop_map(|(mib, uncompressed_percent)| Event::Buy { mib, uncompressed_percent }),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_books_balance_and_the_limit_holds(events in prop::collection::vec(event(), 1..30)) {
        let mut model = Model::new(Objectives::new(128 * MIB));
        for event in events {
            match event {
                Event::Touch { mib, percent } => {
                    model.percent = percent;
                    model.touch(mib * MIB);
                }
                Event::Discard { percent } => model.discard(percent),
                Event::Buy { mib, uncompressed_percent } => {
                    let min_uncompressed_bytes = mib * MIB * uncompressed_percent / 100;
                    model.block.set_objectives(Objectives { min_uncompressed_bytes, ..Objectives::new(mib * MIB) });
                    // A lowered purchase starts with no room held back for a batch.
                    model.percent = 0;
                    model.settle();
                }
            }
            let Model { block, supply, incompressible, .. } = &model;
            let dram = block.objectives().dram_bytes;
            prop_assert_eq!(block.used(), supply.fixed + supply.listed + supply.arena + incompressible);
            prop_assert_eq!(i128::from(block.unused()), i128::from(dram + block.grace_lent()) - i128::from(block.used()));
            prop_assert!(block.used() <= dram + GRACE_BYTES);
            prop_assert!(block.rung() != Rung::Within || block.used() <= dram);
        }
    }
}

#[test]
fn nothing_is_compressed_while_it_fits_and_no_more_than_needed_after() {
    let mut model = Model::new(Objectives::new(256 * MIB));
    model.touch(248 * MIB);
    assert_eq!(model.supply.arena, 0);
    model.touch(352 * MIB);
    assert!((251 * MIB..=252 * MIB).contains(&model.block.used()));
    assert_eq!(model.block.compressed_memory_faults(), 0);
}

#[test]
fn each_rung_raises_one_fault_and_the_grace_is_repaid_at_twice_its_size() {
    let mut model = Model::new(Objectives::new(256 * MIB));
    model.percent = 100;
    let state = |model: &Model| {
        (
            model.block.rung(),
            model.block.compressed_memory_faults(),
            model.supply.spilled > 0,
        )
    };
    model.touch(252 * MIB);
    assert_eq!(state(&model), (Rung::Ballooning, 1, false));
    model.touch(5 * MIB);
    assert_eq!(state(&model), (Rung::Ballooning, 1, false));
    assert_eq!(
        model.block.pressure(&model.supply).shortfall_bytes,
        16 * MIB
    );
    model.touch(100 * MIB);
    assert_eq!(state(&model), (Rung::Spilling, 2, true));

    model.supply.spilled = 0;
    model.block.credit(model.block.used() - 246 * MIB);
    model.block.next_step(&model.supply);
    assert_eq!(
        (model.block.unused(), model.block.grace_lent()),
        (20 << 20, GRACE_BYTES)
    );
    model.block.credit(PAGE_BYTES);
    model.block.next_step(&model.supply);
    assert_eq!(model.block.grace_lent(), 0);
}

#[test]
fn min_uncompressed_raises_a_fault_sooner_than_be_broken() {
    let mut model = Model::new(Objectives {
        min_uncompressed_bytes: 200 * MIB,
        ..Objectives::new(256 * MIB)
    });
    model.touch(420 * MIB);
    assert_eq!(model.block.rung(), Rung::Ballooning);
    assert!(model.supply.listed >= 200 * MIB);
}

#[test]
fn loans_do_not_count_towards_min_uncompressed() {
    let mut model = Model::new(Objectives {
        min_uncompressed_bytes: 200 * MIB,
        ..Objectives::new(256 * MIB)
    });
    model.touch(300 * MIB);
    model.block.charge(2 * BATCH);
    (model.supply.listed, model.supply.lent) = (200 * MIB, 8 * MIB);
    assert_eq!(model.block.next_step(&model.supply), Step::Rest);
    assert!(model.block.can_lend(&model.supply));
    model.supply.listed -= PAGE_BYTES;
    assert!(!model.block.can_lend(&model.supply));
}

#[test]
fn a_block_that_the_balloon_cannot_help_does_not_keep_living_on_its_grace() {
    let mut model = Model::new(Objectives::new(256 * MIB));
    model.percent = 100;
    model.touch(256 * MIB);
    assert!(model.block.used() > 256 * MIB && model.supply.spilled == 0);
    model.supply.overdrawn_for = std::time::Duration::from_secs(21);
    model.settle();
    assert!(model.block.used() <= 256 * MIB);
}

#[test]
fn the_cold_tier_and_loans_come_before_the_disk() {
    let mut model = Model::new(Objectives::new(256 * MIB));
    model.percent = 100;
    model.touch(256 * MIB);
    model.block.charge(model.block.room());
    (model.supply.can_densify, model.supply.lent) = (true, PAGE_BYTES);
    assert_eq!(model.block.next_step(&model.supply), Step::Recall);
    model.supply.lent = 0;
    assert_eq!(model.block.next_step(&model.supply), Step::Densify);
    assert_eq!(model.block.rung(), Rung::Ballooning);
    model.supply.can_densify = false;
    assert_eq!(model.block.next_step(&model.supply), Step::Spill);
}

#[test]
fn a_block_with_the_smallest_reserve_never_leaves_a_fault_waiting() {
    let mut model = Model::new(Objectives::new(40 * MIB));
    model.percent = 100;
    // Off a batch's boundary, so that the room passes through sizes under one batch.
    model.block.charge(BATCH * 3 / 4);
    model.touch(100 * MIB);
    assert_eq!(model.block.rung(), Rung::Spilling);
}

#[test]
fn a_shrink_that_gains_little_still_leaves_half_of_the_gain_to_faults() {
    let mut block = ControlBlock::new(Objectives::new(256 * MIB));
    block.charge(250 * MIB);
    block.set_objectives(Objectives::new(64 * MIB));
    let (room, overdraft) = (block.room(), block.overdraft());
    block.charge(room);
    block.charge_for_move(BATCH * 3 / 4);
    block.credit(BATCH);
    assert_eq!(
        (block.room(), overdraft - block.overdraft()),
        (BATCH / 8, BATCH / 8)
    );
}
