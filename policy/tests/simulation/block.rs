//! A block with one guest, whose pager does as the ladder says.

use std::time::Duration;

use bellows_policy::{
    BATCH_PAGES, BalloonController, Claim, ControlBlock, GraceClock, Objectives, PAGE_BYTES, Step,
    Supply,
};
use fastrand::Rng;

use crate::MIB;
use crate::guest::Guest;

pub const BATCH: u64 = BATCH_PAGES as u64 * PAGE_BYTES;
const FIXED: u64 = 7 * MIB;
/// What a pager gets done in one tick.
const STEPS_PER_TICK: u32 = 400;
const FAULTS_PER_TICK: u64 = 24 * MIB;

pub struct Block {
    pub control: ControlBlock,
    pub claim: Claim,
    pub guest: Guest,
    pub controller: BalloonController,
    pub spill_works: bool,
    /// What it has used beyond its ceiling at the worst instant.
    pub breach: u64,
    /// Ticks in a row in which a fault has waited and none was served.
    pub stuck_for: u64,
    clock: GraceClock,
    supply: Supply,
    incompressible: u64,
    /// The arena's pages at their full size.
    stored: u64,
}

impl Block {
    pub fn new(claim: Claim, rng: &mut Rng) -> Self {
        let mut control = ControlBlock::new(Objectives::new(claim.sold));
        control.charge(FIXED);
        let guest = Guest::new(rng);
        Self {
            control,
            claim,
            controller: BalloonController::new(guest.memory),
            guest,
            spill_works: true,
            breach: 0,
            stuck_for: 0,
            clock: GraceClock::default(),
            supply: Supply {
                fixed: FIXED,
                paced: true,
                ..Supply::default()
            },
            incompressible: 0,
            stored: 0,
        }
    }

    pub fn supply(&self) -> &Supply {
        &self.supply
    }

    /// The DRAM that it really holds, counted without the control block.
    pub fn dram(&self) -> u64 {
        FIXED + self.supply.listed + self.incompressible + self.supply.arena
    }

    fn footprint(&self) -> u64 {
        self.supply.listed + self.incompressible + self.stored + self.supply.spilled
    }

    fn charge(&mut self, bytes: u64) {
        self.control.charge(bytes);
        self.check();
    }

    fn check(&mut self) {
        let allowed = self.claim.sold + self.claim.returning + self.control.grace_lent();
        self.breach = self.breach.max(self.control.used().saturating_sub(allowed));
    }

    /// A new pager takes over, and knows only what its supervisor and the files tell it.
    pub fn replace_pager(&mut self) {
        let (objectives, rung) = (self.control.objectives(), self.control.rung());
        self.control = ControlBlock::new(Objectives {
            dram_bytes: objectives.dram_bytes + self.control.overdraft(),
            ..objectives
        });
        self.control.resume_at(rung);
        self.control.charge(self.dram());
        self.control.set_objectives(objectives);
    }

    pub fn tick(&mut self, now: Duration) {
        self.discard(self.footprint().saturating_sub(self.guest.footprint()));
        let missing = self.guest.footprint().saturating_sub(self.footprint());
        let mut new = missing.min(FAULTS_PER_TICK) / BATCH;
        let mut again = self.guest.refaults / BATCH;
        let (mut waited, mut served) = (false, false);
        self.clock.observe(now, &self.control, 0);
        self.supply.overdrawn_for = self.clock.read(now);
        for _ in 0..STEPS_PER_TICK {
            let stepped = self.climb();
            let away = self.stored.max(self.supply.spilled) >= BATCH;
            if new == 0 && (again == 0 || !away) {
                if stepped {
                    continue;
                }
                break;
            }
            if self.control.room() < BATCH {
                waited = true;
                continue;
            }
            self.charge(BATCH);
            self.supply.listed += BATCH;
            served = true;
            if new > 0 {
                new -= 1;
            } else if self.stored > self.supply.spilled {
                again -= 1;
                self.unstore(BATCH);
            } else {
                again -= 1;
                self.supply.spilled -= BATCH;
            }
        }
        let is_stuck = waited && !served && self.spill_works;
        self.stuck_for = if is_stuck { self.stuck_for + 1 } else { 0 };
    }

    /// Takes one step of the ladder, and says whether that changed anything.
    fn climb(&mut self) -> bool {
        match self.control.next_step(&self.supply) {
            Step::Compress => self.compress(),
            Step::Spill if self.spill_works => {
                let from_ram = self.incompressible.min(BATCH);
                let from_store = self.stored.min(BATCH - from_ram);
                self.incompressible -= from_ram;
                self.control.credit(from_ram);
                self.unstore(from_store);
                self.supply.spilled += from_ram + from_store;
            }
            Step::Unspill if self.spill_works => {
                let bytes = self.supply.spilled.min(BATCH);
                self.charge(bytes);
                self.supply.spilled -= bytes;
                self.supply.listed += bytes;
            }
            _ => return false,
        }
        true
    }

    /// A batch enters the store before it leaves RAM.
    pub fn compress(&mut self) {
        self.supply.listed -= BATCH;
        let stored = BATCH * self.guest.percent / 100;
        self.control
            .record_saving(BATCH_PAGES as u64, BATCH - stored);
        if stored == BATCH {
            self.incompressible += BATCH;
            return;
        }
        self.control.charge_for_move(stored);
        self.check();
        self.control.credit(BATCH);
        self.supply.arena += stored;
        self.stored += BATCH;
    }

    fn unstore(&mut self, bytes: u64) {
        let freed = (u128::from(self.supply.arena) * u128::from(bytes))
            .checked_div(self.stored.into())
            .map_or(0, |freed| u64::try_from(freed).unwrap());
        self.stored -= bytes;
        self.supply.arena -= freed;
        self.control.credit(freed);
    }

    /// The guest gives up its oldest pages first.
    fn discard(&mut self, mut bytes: u64) {
        let mut take = |held: u64| {
            let part = held.min(bytes);
            bytes -= part;
            part
        };
        self.supply.spilled -= take(self.supply.spilled);
        self.unstore(take(self.stored));
        for held in [&mut self.incompressible, &mut self.supply.listed] {
            let part = take(*held);
            *held -= part;
            self.control.credit(part);
        }
    }
}
