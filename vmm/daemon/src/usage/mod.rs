//! The history of what each VM and block has had. It knows neither the books nor the clock.

mod archive;
mod day;
#[cfg(test)]
mod tests;
mod totals;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use bellows_api::{Account, Usage};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use parking_lot::Mutex;

use self::archive::Archive;
pub use self::day::Levels;
use self::day::{Day, HOUR, Millis};
use self::totals::Totals;

/// Every account that has anything, at one instant.
pub type Reading = Vec<(Account, Levels)>;

pub struct History {
    archive: Archive,
    /// The latest day, and any that are ahead of their files. Not locked while they are written.
    open: Mutex<BTreeMap<Date, Day>>,
}

fn date_of(time: Millis) -> Result<Date> {
    let instant = Timestamp::from_millisecond(time)?;
    Ok(TimeZone::UTC.to_datetime(instant).date())
}

impl History {
    /// Reads the latest day up to `now`, and changes nothing.
    pub fn open(folder: PathBuf, now: Timestamp) -> Result<Self> {
        let (archive, today) = (Archive(folder), date_of(now.as_millisecond())?);
        let latest = archive.days()?.into_keys().rfind(|&date| date <= today);
        let open = latest.map(|date| archive.read(date).map(|day| (date, day)));
        Ok(Self {
            open: Mutex::new(open.into_iter().collect::<Result<_>>()?),
            archive,
        })
    }

    /// Enters the part of `absence` that the last daemon did not. `reading` is what the accounts are
    /// known to have kept. Memory may have been plugged at any time, so the lesser amount counts.
    pub fn catch_up(&self, absence: Range<Timestamp>, mut reading: Reading) -> Result<()> {
        let open = self.open.lock();
        let latest = open.values().next_back();
        for (account, levels) in &mut reading {
            let before = latest.and_then(|day| day.accounts.get(account)?.last());
            let memory = before.map_or(u64::MAX, |span| span.levels.memory);
            (levels.memory, levels.used) = (levels.memory.min(memory), None);
        }
        let start = match latest {
            Some(day) => Timestamp::from_millisecond(day.until)?.max(absence.start),
            None => {
                // Nothing says since when the others have been there.
                reading.retain(|(account, _)| account.created.is_some());
                absence.start
            }
        };
        drop(open);
        self.record(start..absence.end, &reading)
    }

    /// Enters `reading` for all of `time`, but no account for a time before it was created.
    pub fn record(&self, time: Range<Timestamp>, reading: &Reading) -> Result<()> {
        let (mut from, end) = (time.start.as_millisecond(), time.end.as_millisecond());
        let mut open = self.open.lock();
        while from < end {
            let (date, to) = (date_of(from)?, end.min((from / HOUR + 1) * HOUR));
            for (account, levels) in reading {
                let created = account.created.map_or(from, Timestamp::as_millisecond);
                // One that is created after the end has seen the clock set back.
                let from = if created > end {
                    from
                } else {
                    from.max(created)
                };
                if from < to {
                    let day = match open.entry(date) {
                        Entry::Occupied(day) => day.into_mut(),
                        Entry::Vacant(place) => place.insert(self.archive.read(date)?),
                    };
                    day.add(account, from..to, *levels);
                }
            }
            from = to;
        }
        Ok(())
    }

    /// Writes the open days, oldest first, so that a kill leaves no hole before the latest file.
    /// What cannot be written stays open for the next try. One thread calls this.
    pub fn save(&self) -> Result<()> {
        let days = self.open.lock().clone();
        for (&date, day) in &days {
            self.archive.write(date, day)?;
        }
        let latest = days.keys().next_back();
        (self.open.lock()).retain(|date, day| Some(date) == latest || days.get(date) != Some(day));
        self.archive.prune()
    }

    pub fn usage(&self, period: Range<Timestamp>) -> Result<Usage> {
        let open = self.open.lock().clone();
        let mut dates: Vec<_> = self.archive.days()?.into_keys().collect();
        dates.extend(open.keys());
        dates.sort_unstable();
        dates.dedup();
        let day = |date| (open.get(date).cloned()).map_or_else(|| self.archive.read(*date), Ok);
        let wanted =
            date_of(period.start.as_millisecond())?..=date_of(period.end.as_millisecond())?;
        let mut totals = Totals::over(&period);
        for date in dates.iter().filter(|date| wanted.contains(date)) {
            totals.add(&day(date)?)?;
        }
        let oldest = dates.first().map(day).transpose()?.unwrap_or_default();
        let since = oldest.accounts.values().flatten().map(|it| it.from).min();
        Ok(Usage {
            from: period.start,
            to: period.end,
            recorded_since: since.map(Timestamp::from_millisecond).transpose()?,
            rows: totals.into_rows(),
        })
    }
}
