//! The ledger and the ring.

use std::time::Duration;

use bellows_policy::{Claim, Ledger, Ring, Shortage};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn sold(sold: u64) -> Claim {
    Claim {
        sold,
        ..Claim::default()
    }
}

#[test]
fn the_last_byte_is_sold_and_no_more() {
    let (mut ledger, mut first, mut second) =
        (Ledger::new(100), Claim::default(), Claim::default());
    ledger
        .amend(
            &mut first,
            Claim {
                reserved: 10,
                ..sold(60)
            },
        )
        .unwrap();
    assert_eq!(
        ledger.amend(&mut second, sold(31)),
        Err(Shortage {
            needed_bytes: 31,
            available_bytes: 30
        })
    );
    ledger.amend(&mut second, sold(30)).unwrap();
    ledger
        .amend(
            &mut first,
            Claim {
                reserved: 10,
                returning: 40,
                ..sold(20)
            },
        )
        .unwrap();
    assert_eq!(
        ledger.available(),
        0,
        "what has not been given back is not for sale"
    );
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn dram_is_conserved(changes in prop::collection::vec((0..6_usize, prop::array::uniform4(prop_oneof![9 => 0..90_u64, 1 => any::<u64>()])), 0..60)) {
        let (mut ledger, mut claims) = (Ledger::new(1000), [Claim::default(); 6]);
        for (block, [sold, returning, reserved, unsellable]) in changes {
            let (before, wanted) = (claims[block], Claim { sold, returning, reserved, unsellable });
            let granted = ledger.amend(&mut claims[block], wanted).is_ok();
            prop_assert_eq!(claims[block], if granted { wanted } else { before });
            let taken: u64 = claims.iter().map(|claim| claim.sold + claim.returning + claim.reserved).sum();
            prop_assert_eq!(taken + ledger.unallocated(), 1000);
            prop_assert_eq!(claims.iter().map(|claim| claim.unsellable).sum::<u64>() + ledger.available(), ledger.unallocated());
        }
    }
}

#[test]
fn the_ring_takes_turns_within_its_budget() {
    let (mut ring, mut now, mut visits) = (Ring::new(25), Duration::ZERO, [0; 3]);
    let cost = |block: usize| Duration::from_millis([1, 2, 7][block]);
    while now < Duration::from_secs(4) {
        // The first asks twice as often, and gains nothing by it.
        [0, 1, 0, 2].into_iter().for_each(|block| ring.join(block));
        match ring.next(now) {
            Ok(block) => {
                ring.spend(now, cost(block));
                now += cost(block);
                visits[block] += 1;
            }
            Err(rest) => now += rest.unwrap(),
        }
    }
    assert_eq!(visits, [100; 3], "a round costs 10 ms, and so takes 40");
}
