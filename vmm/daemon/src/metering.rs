//! Reads the books once a second, and enters in the history who has what.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_api::{Account, AccountKind, IMPLICIT_BLOCK, Labels, Refusal, Usage, failed, period};
use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};

use crate::books::Books;
use crate::daemon::Daemon;
use crate::entries::BlockEntry;
use crate::usage::{Levels, Reading};

const POLL: Duration = Duration::from_millis(100);
const READ_EVERY: Duration = Duration::from_secs(1);
const SAVE_EVERY: Duration = Duration::from_secs(60);
/// While accounts come, go or change. A kill can lose or misplace this much of such a change.
const SAVE_CHANGES_EVERY: Duration = Duration::from_secs(5);
/// A daemon that stood still for longer does not know what was used meanwhile.
const LONGEST_WATCHED: Duration = Duration::from_secs(10);
/// If the two clocks differ by more, the calendar's has been set.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

impl Books {
    /// A purchase is on the account of the VM that it was made for, or else on its block's.
    fn reading(&self) -> Reading {
        let mut reading = Reading::new();
        for (block, entry) in &self.blocks {
            let account = |kind, name: &String, created, own: &Labels| Account {
                name: name.clone(),
                created,
                kind,
                block: block.clone(),
                labels: (entry.labels.iter().chain(own.iter()))
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect(),
            };
            let (sold, buyer) = (entry.purchase(&entry.terms), buyer(block, entry));
            if buyer.is_none() && block != IMPLICIT_BLOCK {
                let levels = Levels {
                    memory: 0,
                    bought: sold,
                    used: Some(0),
                };
                let none = &Labels::default();
                let account = account(AccountKind::Block, block, entry.created, none);
                reading.push((account, levels));
            }
            for (name, vm) in (entry.vms.keys()).filter_map(|name| self.vms.get_key_value(name)) {
                // Without a record it is being created or deleted.
                let Some(record) = &vm.record else { continue };
                let status = vm.status();
                let (ended, buys) = (status.state.has_ended(), buyer == Some(name));
                let levels = Levels {
                    memory: if ended { 0 } else { status.memory_bytes },
                    // A wrapped VM's purchase ends with its VMM, whether or not a daemon sees that.
                    bought: if buys && !(ended && record.wrapped) {
                        sold
                    } else {
                        0
                    },
                    used: Some(status.used_bytes),
                };
                if levels.memory > 0 || levels.bought > 0 {
                    let account = account(AccountKind::Vm, name, record.created, &record.labels);
                    reading.push((account, levels));
                }
            }
        }
        reading
    }
}

fn buyer<'a>(name: &'a String, block: &BlockEntry) -> Option<&'a String> {
    (block.ephemeral && block.vms.contains_key(name)).then_some(name)
}

impl Daemon {
    /// Accounts for the time since the last daemon, as far back as this host has been up.
    pub fn start_metering(&self) -> Result<()> {
        let uptime = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?);
        let mut metered_to = self.metered_to.lock();
        *metered_to = (Instant::now(), Timestamp::now());
        let (now, reading) = (metered_to.1, self.books.lock().reading());
        (self.history).catch_up(now.checked_sub(uptime)?..now, reading)
    }

    /// Enters the time since the last reading. Its length is by the clock that cannot be set.
    fn meter(&self) -> Result<Reading> {
        let mut metered_to = self.metered_to.lock();
        let mut reading = self.books.lock().reading();
        let (instant, now) = (Instant::now(), Timestamp::now());
        let (last_instant, last) = std::mem::replace(&mut *metered_to, (instant, now));
        let elapsed = instant - last_instant;
        let mut start = now.checked_sub(elapsed)?;
        if start.duration_since(last).unsigned_abs() < CLOCK_SLACK {
            start = last;
        }
        if elapsed > LONGEST_WATCHED {
            (reading.iter_mut()).for_each(|(_, levels)| levels.used = None);
        }
        self.history.record(start..now, &reading)?;
        Ok(reading)
    }

    /// Runs until the books close, and saves once more then.
    pub fn keep_metering(&self) {
        let (mut saved, mut saved_at) = (Reading::new(), None::<Instant>);
        loop {
            let next = Instant::now() + READ_EVERY;
            let closing = || self.books.lock().closing;
            while Instant::now() < next && !closing() {
                thread::sleep(POLL);
            }
            let is_last = closing();
            let outcome = self.meter().and_then(|mut reading| {
                (reading.iter_mut()).for_each(|(_, levels)| levels.used = None);
                let every = match reading == saved {
                    true => SAVE_EVERY,
                    false => SAVE_CHANGES_EVERY,
                };
                if !is_last && saved_at.is_some_and(|at| at.elapsed() < every) {
                    return Ok(());
                }
                (saved, saved_at) = (reading, Some(Instant::now()));
                self.history.save()
            });
            if let Err(error) = outcome {
                tracing::warn!("cannot keep the record of usage: {error:#}");
            }
            if is_last {
                return;
            }
        }
    }

    /// The usage of a period, up to this instant.
    pub fn usage(&self, from: Option<&str>, to: Option<&str>) -> Result<Usage, Refusal> {
        let period = period(from, to, Timestamp::now())?;
        self.meter().map_err(failed)?;
        self.history.usage(period).map_err(failed)
    }
}
