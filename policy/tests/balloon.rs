//! The balloon controller against guests that help, need, stall and lie.

use std::time::Duration;

use bellows_policy::{
    BalloonController, BalloonDecision, BalloonReport, Hindrance, Pressure, SharedBalloon,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const MIB: u64 = 1 << 20;
const MEMORY: u64 = 1024 * MIB;
const DRAM: u64 = 256 * MIB;

/// A guest whose balloon moves by `speed` a tick, and who reports once a second.
struct Guest {
    controller: BalloonController,
    ticks: u64,
    size: u64,
    speed: u64,
    needs: u64,
    reports: bool,
    reported: u64,
    stall_percent: Option<u8>,
    shared: Option<SharedBalloon>,
}

impl Guest {
    fn new(needs: u64) -> Self {
        Self {
            controller: BalloonController::new(MEMORY),
            ticks: 0,
            size: 0,
            speed: 8 * MIB,
            needs,
            reports: true,
            reported: 0,
            stall_percent: None,
            shared: None,
        }
    }

    fn run(&mut self, seconds: u64, shortfall_bytes: u64, surplus_bytes: u64) -> BalloonDecision {
        let pressure = Pressure {
            shortfall_bytes,
            surplus_bytes,
            guaranteed_bytes: DRAM,
        };
        let decisions = (0..seconds * 10).map(|_| {
            if self.ticks.is_multiple_of(10) {
                self.reported = MEMORY.saturating_sub(self.needs + self.size);
            }
            let report = BalloonReport {
                size_bytes: self.size,
                available_bytes: self.reports.then_some(self.reported),
                available_age: Duration::from_millis(self.ticks % 10 * 100),
                stall_percent: self.stall_percent,
            };
            if let Some(terms) = self.shared {
                self.controller.share(terms);
            }
            let decision =
                self.controller
                    .step(Duration::from_millis(self.ticks * 100), pressure, report);
            let own = decision.target_bytes;
            let target = self.shared.map_or(own, |terms| terms.target_bytes(own));
            self.size = target.clamp(
                self.size.saturating_sub(8 * self.speed),
                self.size + self.speed,
            );
            self.ticks += 1;
            decision
        });
        decisions.collect::<Vec<_>>().pop().unwrap()
    }
}

#[test]
fn it_leaves_the_guest_what_it_bought_and_deflates_when_there_is_room() {
    let mut guest = Guest::new(100 * MIB);
    assert_eq!(
        guest.run(30, 20 * MIB, 0),
        BalloonDecision {
            target_bytes: MEMORY - DRAM,
            hindrance: Some(Hindrance::AtGuarantee)
        }
    );
    assert_eq!(guest.run(30, 0, 0).target_bytes, MEMORY - DRAM);
    assert_eq!(guest.run(10, 0, 200 * MIB).target_bytes, 0);
}

#[test]
fn it_takes_only_what_the_guest_can_spare_and_stays_there() {
    let mut guest = Guest::new(600 * MIB);
    let decision = guest.run(30, 300 * MIB, 0);
    assert_eq!(decision.hindrance, Some(Hindrance::NothingToSpare));
    assert!(
        (360 * MIB..400 * MIB).contains(&guest.size),
        "{}",
        guest.size / MIB
    );
    assert!((0..60).all(|_| guest.run(1, 300 * MIB, 0) == decision));
}

#[test]
fn it_lets_go_within_two_seconds_of_a_burst() {
    let mut guest = Guest::new(100 * MIB);
    guest.run(30, 20 * MIB, 0);
    guest.needs = 500 * MIB;
    guest.run(2, 20 * MIB, 0);
    assert!(guest.size + guest.needs < MEMORY, "{}", guest.size / MIB);
}

#[test]
fn it_follows_a_guest_that_takes_pages_back_without_statistics() {
    let mut guest = Guest::new(0);
    guest.reports = false;
    assert_eq!(
        guest.run(5, 20 * MIB, 0).hindrance,
        Some(Hindrance::NoStatistics)
    );
    let before = guest.size;
    guest.size -= 16 * MIB;
    assert!(guest.run(1, 20 * MIB, 0).target_bytes < before / 2);
}

#[test]
fn a_guest_that_obeys_late_has_taken_nothing_back() {
    for lag in 2..=6 {
        let mut controller = BalloonController::new(MEMORY);
        let mut targets = vec![0; lag];
        for tick in 0..400 {
            let pressure = Pressure {
                shortfall_bytes: 20 * MIB - tick as u64 * 4096,
                surplus_bytes: 0,
                guaranteed_bytes: DRAM,
            };
            let size_bytes = targets[tick];
            let report = BalloonReport {
                size_bytes,
                available_bytes: Some(MEMORY - size_bytes),
                ..BalloonReport::default()
            };
            let now = Duration::from_millis(tick as u64 * 100);
            let target = controller.step(now, pressure, report).target_bytes;
            assert!(target + MIB > size_bytes, "it let go at tick {tick}");
            targets.push(target);
        }
        assert_eq!(targets.pop(), Some(MEMORY - DRAM));
    }
}

#[test]
fn it_takes_nothing_from_a_guest_that_is_thrashing() {
    let mut guest = Guest {
        stall_percent: Some(60),
        ..Guest::new(100 * MIB)
    };
    assert_eq!(
        guest.run(5, 20 * MIB, 0),
        BalloonDecision {
            target_bytes: 0,
            hindrance: Some(Hindrance::NothingToSpare)
        }
    );
}

#[test]
fn it_tells_slow_from_stalled_from_absent() {
    let mut guest = Guest::new(100 * MIB);
    guest.speed = 4096;
    assert_eq!(guest.run(20, 20 * MIB, 0).hindrance, None);
    guest.speed = 0;
    assert_eq!(
        guest.run(4, 20 * MIB, 0).hindrance,
        Some(Hindrance::Stalled)
    );
    let mut absent = Guest {
        speed: 0,
        reports: false,
        ..Guest::new(0)
    };
    assert_eq!(
        absent.run(4, 20 * MIB, 0).hindrance,
        Some(Hindrance::NoDriver)
    );
}

fn terms(deflates_on_oom: bool, floor_bytes: u64) -> SharedBalloon {
    let mut terms = SharedBalloon::default();
    (terms.deflates_on_oom, terms.floor_bytes) = (Some(deflates_on_oom), floor_bytes);
    terms
}

#[test]
fn a_balloon_without_deflate_on_oom_holds_only_what_the_operator_wants() {
    let mut guest = Guest::new(100 * MIB);
    guest.controller = BalloonController::resuming(MEMORY, 500 * MIB, Duration::ZERO);
    guest.shared = Some(terms(false, 8 * MIB));
    for shortfall in [0, 20 * MIB, MEMORY] {
        let decision = guest.run(10, shortfall, 0);
        assert_eq!((decision.target_bytes, guest.size), (0, 8 * MIB));
        assert_eq!(decision.hindrance, Some(Hindrance::NoDeflateOnOom));
    }
}

#[test]
fn the_operators_size_is_a_floor_that_they_can_lower() {
    let mut guest = Guest::new(100 * MIB);
    guest.shared = Some(terms(true, 300 * MIB));
    assert_eq!(
        guest.run(30, 20 * MIB, 0).hindrance,
        Some(Hindrance::AtGuarantee)
    );
    assert_eq!(guest.size / MIB, (MEMORY - DRAM) / MIB - 1);
    // They get back what was theirs, with no surplus to ask for it.
    guest.shared = Some(terms(true, 200 * MIB));
    guest.run(10, 0, 0);
    assert_eq!(guest.size / MIB, (MEMORY - DRAM) / MIB - 101);
    guest.run(30, 0, 200 * MIB);
    assert_eq!(guest.size, 200 * MIB);
    // Theirs may pass the guarantee, and is not halved for a guest in need.
    guest.shared = Some(terms(true, 920 * MIB));
    guest.run(30, 20 * MIB, 0);
    assert_eq!(guest.size, 920 * MIB);
    guest.shared = Some(terms(true, 0));
    guest.run(2, 0, 0);
    assert_eq!(guest.size, 0);
}

#[test]
fn only_vms_above_their_share_bear_a_shortfall() {
    let pressure = Pressure {
        shortfall_bytes: 30 * MIB,
        surplus_bytes: 0,
        guaranteed_bytes: 200 * MIB,
    };
    let shares: Vec<_> = pressure
        .split(&[40 * MIB, 190 * MIB])
        .map(|share| (share.shortfall_bytes, share.guaranteed_bytes))
        .collect();
    assert_eq!(shares, [(0, 100 * MIB), (30 * MIB, 100 * MIB)]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_target_says_whose_it_is(own in 0..MEMORY, ram_pairs in 0..1u64 << 20, left_mib in 0..1024u64) {
        let mut shared = terms(true, 0);
        let theirs = (ram_pairs * 8192).saturating_sub(left_mib * MIB);
        shared.note_target(theirs);
        let target = shared.target_bytes(own);
        shared.note_target(target);
        prop_assert_eq!(shared.floor_bytes, theirs);
        prop_assert!(target == theirs || target > theirs && own - target < MIB);
    }

    #[test]
    fn no_report_moves_the_target_past_the_guarantee(
        ticks in prop::collection::vec((prop_oneof![any::<u64>(), 0..MEMORY], any::<Option<u64>>(), 0..MEMORY, any::<bool>()), 1..100),
    ) {
        let mut controller = BalloonController::new(MEMORY);
        for (tick, (size_bytes, available_bytes, bytes, short)) in (0..).zip(ticks) {
            let (shortfall_bytes, surplus_bytes) = if short { (bytes, 0) } else { (0, bytes) };
            let pressure = Pressure { shortfall_bytes, surplus_bytes, guaranteed_bytes: DRAM };
            let report = BalloonReport { size_bytes, available_bytes, ..BalloonReport::default() };
            prop_assert!(controller.step(Duration::from_secs(tick), pressure, report).target_bytes <= MEMORY - DRAM);
        }
    }
}
