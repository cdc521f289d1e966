//! The page states against a model. `BELLOWS_TEST_SEED` runs one seed in place of the usual ones.

mod model;

use std::iter::from_fn;
use std::time::Duration;

use bellows_compressor::Encoded;
use bellows_policy::Place;

use self::model::{FIXED_BYTES, Rig, ZEROS};
use super::states::State::{self, *};
use super::states::{Destination, OldCopy, PageStates, Picks, Seeking};
use super::table::PageTable;

const STATES: [State; 8] = [
    Absent,
    Stored,
    Spilled,
    Resident,
    Incompressible,
    Leaving,
    Pinned,
    Lent,
];

#[test]
fn random_moves_keep_states_counts_and_bytes_true() {
    let one = std::env::var("BELLOWS_TEST_SEED").map(|seed| seed.parse().unwrap());
    for seed in one.map_or(0..=7, |seed| seed..=seed) {
        println!("seed {seed}");
        let (mut rig, mut seen) = (Rig::new(seed), [false; 8]);
        for _ in 0..1000 {
            rig.step();
            rig.check();
            for (seen, state) in seen.iter_mut().zip(STATES) {
                *seen |= rig.count(state) > 0;
            }
        }
        assert_eq!(seen, [true; 8], "some state was never reached");
        rig.states.detach(&rig.table).unwrap();
        assert_eq!(
            (rig.states.budget.used(), rig.states.recency().listed()),
            (FIXED_BYTES, 0)
        );
    }
}

#[test]
fn a_page_that_appears_in_the_place_of_an_evicted_one_is_reported() {
    for state in [Stored, Spilled] {
        let mut rig = Rig::with(state);
        rig.fill_ram(0, &ZEROS);
        assert_eq!(rig.states.audit(&mut rig.table).unwrap(), Some(0));
    }
}

#[test]
fn a_recheck_delays_the_spill_only_of_pages_that_were_touched() {
    let mut rig = Rig::new(0);
    let (states, table) = (&mut rig.states, &mut rig.table);
    states.add_stretch(table, 0);
    states.install(table, 0..8, OldCopy::Dropped);
    let (passed_over, touched) = ([1, 3], [2, 3]);
    for page in 0..8 {
        assert!(states.pick(table.id(page)));
        match passed_over.contains(&page) {
            true => states.pass_over(table.id(page)),
            false => states.reject(table.id(page)),
        }
    }
    states.renew_rechecks();
    for page in 0..5 {
        let id = table.id(page);
        assert_eq!(states.pick_candidate(Seeking::Changed), Some(id));
        let tried = states.judge(id, Seeking::Changed, touched.contains(&page));
        assert_eq!(tried, (1..=3).contains(&page));
        if tried {
            states.reject_again(id);
        }
        assert!(!states.recency().is_untried(id));
    }
    let spilled: Vec<_> = from_fn(|| states.pick_candidate(Seeking::ColdIncompressible)).collect();
    assert_eq!(spilled, [0, 1, 4, 5, 6, 7, 2, 3].map(|page| table.id(page)));
}

#[test]
#[cfg(debug_assertions)]
fn a_move_from_the_wrong_state_panics_and_changes_nothing() {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    type Move = fn(&mut PageStates, &mut PageTable);
    let in_ram = [Resident, Incompressible, Leaving, Pinned, Lent];
    let moves: [(&str, &[State], Move); 13] = [
        ("install", &[Absent, Stored, Spilled], |it, table| {
            it.install(table, 0..1, OldCopy::Dropped)
        }),
        ("lend", &[Stored], |it, table| {
            it.install(table, 0..1, OldCopy::Lent)
        }),
        ("touch", &in_ram, |it, table| it.touch(table.id(0))),
        ("judge", &[Leaving], |it, table| {
            _ = it.judge(table.id(0), Seeking::Cold, true)
        }),
        ("put back", &[Leaving], |it, table| {
            it.put_back(table.id(0), Place::Watched)
        }),
        ("reject", &[Leaving], |it, table| it.reject(table.id(0))),
        ("reject again", &[Leaving], |it, table| {
            it.reject_again(table.id(0))
        }),
        ("pass over", &[Leaving], |it, table| {
            it.pass_over(table.id(0))
        }),
        ("pin", &[Leaving, Resident], |it, table| it.pin(table, 0)),
        ("copy", &[Leaving], |it, table| {
            it.begin_copying(&Picks::from_iter([table.id(0)]), Destination::Store)
        }),
        ("store", &[Leaving], |it, table| {
            _ = it.store(table, 0..1, &[Encoded::default()])
        }),
        ("spill", &[Leaving, Stored], |it, table| {
            _ = it.begin_spill(table, &[0], &mut [ZEROS])
        }),
        // The page that is leaving has no copy yet.
        ("evict", &[], |it, table| {
            _ = it.evict(table, 0..1, Duration::ZERO)
        }),
    ];
    for state in STATES {
        let mut rig = Rig::with(state);
        for (name, _, attempt) in moves.iter().filter(|(_, from, _)| !from.contains(&state)) {
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                attempt(&mut rig.states, &mut rig.table)
            }));
            assert!(outcome.is_err(), "{name} was allowed from {state:?}");
            rig.check();
        }
    }
}
