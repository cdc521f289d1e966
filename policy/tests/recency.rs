//! The recency list against plain queues.

use std::collections::VecDeque;
use std::time::Duration;

use bellows_policy::{Node, PageId, Place, Recency};
use bytemuck::Zeroable;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const PLACES: [Place; 4] = [
    Place::Fresh,
    Place::Watched,
    Place::Hot,
    Place::Incompressible,
];

fn recency(pages: usize) -> Recency<Vec<Node>> {
    Recency::new(vec![Node::zeroed(); pages])
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

    #[test]
    fn queues_keep_their_order(moves in prop::collection::vec((0..24_u32, 0..4_usize, 0..5_u8), 0..300)) {
        let mut list = recency(24);
        let mut model: [VecDeque<u32>; 4] = Default::default();
        for (page, place, how) in moves {
            if how == 4 {
                // Rechecks that find nothing change no order.
                list.renew_rechecks();
                let batch: Vec<_> = std::iter::from_fn(|| list.take_next_to_recheck()).take(place).collect();
                batch.into_iter().for_each(|page| list.put_rechecked(page));
                continue;
            }
            model.iter_mut().for_each(|queue| queue.retain(|&other| other != page));
            match how {
                0 => list.evicted(PageId(page), Duration::ZERO),
                1 => {
                    list.put_oldest(PageId(page), PLACES[place]);
                    model[place].push_front(page);
                }
                _ => {
                    list.put(PageId(page), PLACES[place]);
                    model[place].push_back(page);
                }
            }
        }
        for (place, queue) in PLACES.into_iter().zip(model) {
            prop_assert_eq!(list.count(place) as usize, queue.len());
            let order: VecDeque<_> = std::iter::from_fn(|| list.take_oldest(place)).map(|id| id.0).collect();
            prop_assert_eq!(order, queue);
        }
    }
}

#[test]
fn rechecks_come_back_to_a_cold_page_while_others_keep_changing() {
    let mut list = recency(3);
    (0..3).for_each(|page| list.put(PageId(page), Place::Incompressible));
    let rechecked = [(); 7].map(|()| {
        list.renew_rechecks();
        let page = list.take_next_to_recheck().unwrap();
        match page {
            PageId(0) => list.put_rechecked(page),
            _ => list.put(page, Place::Incompressible),
        }
        page.0
    });
    assert_eq!(rechecked, [0, 1, 2, 0, 1, 2, 0]);
}

#[test]
fn a_quick_refault_is_hot_and_a_late_one_is_not() {
    let mut list = recency(200);
    (0..200).for_each(|page| assert_eq!(list.admit(PageId(page)), None));
    (0..100).for_each(|page| list.evicted(PageId(page), Duration::ZERO));
    assert_eq!(
        (list.admit(PageId(95)), list.place(PageId(95))),
        (Some(4), Place::Hot)
    );
    assert_eq!(
        (list.admit(PageId(0)), list.place(PageId(0))),
        (Some(99), Place::Fresh)
    );
}

#[test]
fn a_page_that_was_hot_is_watched_twice() {
    let mut list = recency(1);
    list.admit(PageId(0));
    list.touched(PageId(0));
    assert_eq!(list.next_to_watch(), Some(PageId(0)));
    let verdicts = [(); 2].map(|()| {
        list.take_oldest(Place::Watched)
            .map(|page| list.confirm_cold(page))
    });
    assert_eq!(verdicts, [Some(false), Some(true)]);
}

#[test]
fn fewer_pages_are_watched_as_hot_ones_prove_hot() {
    let mut list = recency(2100);
    (0..2100).for_each(|page| _ = list.admit(PageId(page)));
    let mut watch_all = || {
        let watched: Vec<_> = std::iter::from_fn(|| list.next_to_watch()).collect();
        watched.iter().for_each(|&page| list.touched(page));
        watched.len()
    };
    let counts: Vec<_> = std::iter::repeat_with(&mut watch_all).take(20).collect();
    assert_eq!((counts[0], counts[19]), (700, 300));
}
