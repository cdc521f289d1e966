//! Sizes one guest's balloon.
//!
//! The loop is closed on the block's real shortfall, never on what the guest claims to have freed,
//! and nothing the guest reports can move the target outside `0..=memory - guaranteed`.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::shared_balloon::{SharedBalloon, marked};
use crate::units::{MIB, PAGE_BYTES};

/// How far the target leads the balloon at least, and at most when the guest's need is unknown.
const STEP: u64 = 16 * MIB;
/// Statistics older than this are ignored.
const STALE: Duration = Duration::from_secs(5);
/// A balloon that is behind its target and has not grown for this long is stalled, not slow.
const STALL: Duration = Duration::from_secs(3);
/// A guest that is stalled on memory for this share of its time has nothing to spare.
const THRASHING_PERCENT: u8 = 25;
/// For this many ticks the guest may still be acting on a target that has been replaced.
const LAG_TICKS: usize = 8;
const DEFLATE_EVERY: Duration = Duration::from_millis(500);
/// The quiet time before a change of direction. It doubles whenever one proves premature.
const MIN_HOLD: Duration = Duration::from_secs(3);
const MAX_HOLD: Duration = Duration::from_secs(96);

/// What a block needs from one VM's balloon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pressure {
    /// DRAM that must be freed to end the compressed-memory fault and empty the spill file.
    pub shortfall_bytes: u64,
    /// DRAM that the guest could still fill.
    pub surplus_bytes: u64,
    /// Memory that the balloon must leave the guest.
    pub guaranteed_bytes: u64,
}

impl Pressure {
    /// Divides a block's pressure among VMs that hold `footprints` bytes of DRAM and spill.
    ///
    /// Each is guaranteed an equal share, and only those above their share bear the shortfall.
    pub fn split(self, footprints: &[u64]) -> impl Iterator<Item = Self> {
        let count = footprints.len().max(1) as u64;
        let share = self.guaranteed_bytes / count;
        // With nobody above an equal share of the DRAM, those above the mean bear it.
        let line = share
            .min(footprints.iter().sum::<u64>() / count)
            .saturating_sub(1);
        let excess = move |footprint: &u64| u128::from(footprint.saturating_sub(line));
        let total = footprints.iter().map(excess).sum::<u128>().max(1);
        let part = move |footprint| u128::from(self.shortfall_bytes) * excess(footprint) / total;
        footprints.iter().map(move |footprint| Self {
            shortfall_bytes: u64::try_from(part(footprint)).expect("it is at most the whole"),
            surplus_bytes: self.surplus_bytes / count,
            guaranteed_bytes: share,
        })
    }
}

/// What the VMM says about its guest. None of it is trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BalloonReport {
    /// The balloon's size.
    pub size_bytes: u64,
    /// Memory that the guest could give up without swapping, if it says.
    pub available_bytes: Option<u64>,
    /// How long ago the guest said so.
    pub available_age: Duration,
    /// The share of recent time that all of the guest's tasks waited for memory, if it says.
    pub stall_percent: Option<u8>,
}

impl BalloonReport {
    /// Whether the guest has sent statistics, and then stopped.
    pub fn is_stale(self) -> bool {
        self.available_bytes.is_some() && self.available_age > STALE
    }
}

/// Why the balloon is not covering a shortfall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hindrance {
    /// It has never moved and the guest sends no statistics.
    NoDriver,
    /// It has stopped short of its target.
    Stalled,
    /// The guest needs all the memory that it has left.
    NothingToSpare,
    /// The guest is down to the memory that it bought.
    AtGuarantee,
    /// It grows in small steps, because the guest's need is unknown.
    NoStatistics,
    /// The guest's driver has stopped sending statistics.
    SilentDriver,
    /// The guest could not take pages back when it runs out, so none are taken from it.
    NoDeflateOnOom,
}

impl fmt::Display for Hindrance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoDriver => "the guest has no balloon driver, or it does not answer",
            Self::Stalled => "the balloon has stalled short of its target",
            Self::NothingToSpare => "the guest has no memory to spare",
            Self::AtGuarantee => "the guest is down to the memory that it bought",
            Self::NoStatistics => {
                "the guest's memory statistics are missing or stale, so the balloon grows slowly"
            }
            Self::SilentDriver => {
                "the guest's memory statistics are stale: its balloon driver was removed, or hangs"
            }
            Self::NoDeflateOnOom => {
                "the balloon has no deflate-on-OOM and is never inflated, so page cache and freed \
                 memory are compressed or spilled instead of dropped; give it deflate-on-oom=on \
                 (libvirt: autodeflate='on')"
            }
        })
    }
}

/// The controller's answer for one tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BalloonDecision {
    /// The size that the balloon should have: the amount taken from the guest.
    pub target_bytes: u64,
    /// Set while something keeps the balloon from covering a shortfall, or from covering any.
    pub hindrance: Option<Hindrance>,
}

/// Inflates a balloon under a shortfall and lets go when there is room or the guest is in need.
#[derive(Clone, Debug)]
pub struct BalloonController {
    memory: u64,
    /// The terms, if someone else sets the balloon too.
    shared: Option<SharedBalloon>,
    target: u64,
    /// For each of the latest ticks, the target if that tick lowered it.
    lowered: [Option<u64>; LAG_TICKS],
    size: u64,
    /// No report has come since it was resumed.
    unheard: bool,
    ever_moved: bool,
    /// When the balloon last grew, or was not behind its target.
    progressed_at: Duration,
    /// The latest statistic, and the balloon's size just before it came.
    statistic: Option<(u64, u64)>,
    hold: Duration,
    inflate_after: Duration,
    deflate_after: Duration,
    deflated_at: Option<Duration>,
    last_surplus: u64,
}

impl BalloonController {
    /// A controller for a guest that sees `memory_bytes`, with its balloon empty.
    pub fn new(memory_bytes: u64) -> Self {
        Self {
            memory: memory_bytes,
            shared: None,
            target: 0,
            lowered: [None; LAG_TICKS],
            size: 0,
            unheard: false,
            ever_moved: false,
            progressed_at: Duration::ZERO,
            statistic: None,
            hold: MIN_HOLD,
            inflate_after: Duration::ZERO,
            deflate_after: Duration::ZERO,
            deflated_at: None,
            last_surplus: 0,
        }
    }

    /// Carries on from a controller that had asked for `target_bytes`.
    pub fn resuming(memory_bytes: u64, target_bytes: u64, now: Duration) -> Self {
        Self {
            target: target_bytes,
            unheard: true,
            progressed_at: now,
            deflate_after: now + MIN_HOLD,
            ..Self::new(memory_bytes)
        }
    }

    /// The guest now sees `memory_bytes`, since memory was plugged or unplugged.
    pub fn resize(&mut self, memory_bytes: u64) {
        self.memory = memory_bytes;
    }

    /// Keeps to the latest terms of a shared balloon. The target is then only what Bellows wants of
    /// it, and is 0 while the operator's size is enough.
    pub fn share(&mut self, terms: SharedBalloon) {
        // What the operator gives back is the guest's, until a shortfall asks for it.
        if let Some(before) = self.shared.replace(terms) {
            let given = before.floor_bytes.saturating_sub(terms.floor_bytes);
            self.target = self.target.saturating_sub(given);
        }
    }

    /// Decides the target. Call it about ten times a second; `now` counts from any fixed instant.
    pub fn step(
        &mut self,
        now: Duration,
        pressure: Pressure,
        report: BalloonReport,
    ) -> BalloonDecision {
        if let Some(decision) = self.abstention(pressure) {
            return decision;
        }
        let size = report.size_bytes.min(self.memory);
        if std::mem::take(&mut self.unheard) {
            self.size = size;
        }
        // A balloon that shrinks further than it was told to was raided by the guest's OOM handler.
        let previous = self.target;
        let told = self.lowered.into_iter().flatten().fold(previous, u64::min);
        let raided = size < self.size.min(told);
        if size > self.size || size >= self.target {
            self.progressed_at = now;
        }
        let available = self.available(size, report);
        self.ever_moved |= size > 0;
        self.size = size;

        // The correction errs on the low side, which must not pass for the guest's own word.
        let starved = available
            .zip(report.available_bytes)
            .is_some_and(|(corrected, said)| corrected.max(said) < self.margin() / 2);
        if (raided || starved) && self.target >= size.saturating_sub(MIB) && self.target > 0 {
            self.target = (size / 2).saturating_sub(self.margin()).min(self.target);
            self.inflate_after = now + self.hold;
            self.deflated_at = Some(now);
        }

        let limit = self.round(self.memory.saturating_sub(pressure.guaranteed_bytes));
        let hindrance = if pressure.shortfall_bytes > 0 {
            // Page cache counts as available even while the guest thrashes for want of it.
            let thrashing = report
                .stall_percent
                .is_some_and(|percent| percent >= THRASHING_PERCENT);
            let available = if thrashing { Some(0) } else { available };
            self.inflate(now, pressure.shortfall_bytes, available, limit)
        } else {
            self.deflate(now, pressure.surplus_bytes);
            None
        };
        self.target = self.round(self.target.min(limit));
        if (self.shared).is_some_and(|terms| self.target <= terms.floor_bytes) {
            self.target = 0;
        }
        self.lowered.rotate_right(1);
        self.lowered[0] = (self.target < previous).then_some(self.target);
        BalloonDecision {
            target_bytes: self.target,
            hindrance,
        }
    }

    /// The decision for a shared balloon that is not to be moved.
    fn abstention(&mut self, pressure: Pressure) -> Option<BalloonDecision> {
        let hindrance = match self.shared?.deflates_on_oom {
            Some(true) => return None,
            Some(false) => {
                self.target = 0;
                Some(Hindrance::NoDeflateOnOom)
            }
            None => (pressure.shortfall_bytes > 0).then_some(Hindrance::NoDriver),
        };
        Some(BalloonDecision {
            target_bytes: self.target,
            hindrance,
        })
    }

    /// The largest target up to `bytes`.
    fn round(&self, bytes: u64) -> u64 {
        match self.shared {
            Some(_) => marked(bytes),
            None => bytes / PAGE_BYTES * PAGE_BYTES,
        }
    }

    /// Available memory that the balloon always leaves the guest.
    fn margin(&self) -> u64 {
        (self.memory / 24).clamp(24 * MIB, 1024 * MIB)
    }

    /// The guest's available memory, corrected for what the balloon has done since it reported.
    fn available(&mut self, size: u64, report: BalloonReport) -> Option<u64> {
        let fresh = report.available_bytes.filter(|_| !report.is_stale());
        let reported = fresh?.min(self.memory);
        let size_then = match self.statistic {
            Some((known, size_then)) if known == reported => size_then,
            _ => self.size.min(size),
        };
        self.statistic = Some((reported, size_then));
        Some((reported + size_then).saturating_sub(size))
    }

    fn inflate(
        &mut self,
        now: Duration,
        shortfall: u64,
        available: Option<u64>,
        limit: u64,
    ) -> Option<Hindrance> {
        self.deflate_after = now + self.hold;
        if now < self.inflate_after {
            return Some(Hindrance::NothingToSpare);
        }
        let lead = match available {
            Some(available) => shortfall
                .max(STEP)
                .min(available.saturating_sub(self.margin())),
            None => STEP,
        };
        if self.size + PAGE_BYTES > limit {
            self.target = limit;
            return Some(Hindrance::AtGuarantee);
        }
        if lead < MIB {
            self.target = self.target.min(self.size);
            return Some(Hindrance::NothingToSpare);
        }
        if let Some(deflated_at) = self.deflated_at.take() {
            let premature = now.saturating_sub(deflated_at) < MAX_HOLD * 2;
            self.hold = if premature {
                (self.hold * 2).min(MAX_HOLD)
            } else {
                MIN_HOLD
            };
        }
        self.target = self.size + lead;
        match (now.saturating_sub(self.progressed_at) >= STALL, available) {
            (true, None) if !self.ever_moved => Some(Hindrance::NoDriver),
            (true, _) => Some(Hindrance::Stalled),
            (false, None) => Some(Hindrance::NoStatistics),
            (false, Some(_)) => None,
        }
    }

    fn deflate(&mut self, now: Duration, surplus: u64) {
        self.target = self.target.min(self.size);
        if now < self.deflate_after {
            return;
        }
        self.deflate_after = now + DEFLATE_EVERY;
        // A guest that is still filling what it was given gets no more until it has finished.
        let filling = surplus + MIB / 2 < std::mem::replace(&mut self.last_surplus, surplus);
        if self.target > 0 && surplus >= 2 * MIB && !filling {
            self.target = self.target.saturating_sub(surplus / 2);
            self.deflated_at = Some(now);
        }
    }
}
