//! The folder with a file for each day's usage.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::civil::Date;

use super::day::Day;
use crate::state::{Draft, create_private};

/// Files are counted, not aged, so that a clock which is set wrong deletes nothing.
const KEPT_DAYS: usize = 400;
const KEPT_BYTES: u64 = 1 << 30;

pub struct Archive(pub PathBuf);

impl Archive {
    /// The days that have a file, each with its size.
    pub fn days(&self) -> Result<BTreeMap<Date, u64>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeMap::new()),
            entries => entries.with_context(|| format!("cannot list {:?}", self.0))?,
        };
        let mut days = BTreeMap::new();
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name();
            let date = (name.to_str()).and_then(|name| name.strip_suffix(".json")?.parse().ok());
            if let Some(date) = date.filter(|&date| self.path_of(date) == entry.path()) {
                days.insert(date, entry.metadata()?.len());
            }
        }
        Ok(days)
    }

    /// A day without a file is empty.
    pub fn read(&self, date: Date) -> Result<Day> {
        let path = self.path_of(date);
        let day = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Day::default()),
            bytes => (bytes.map_err(Into::into)).and_then(|bytes| Day::decode(&bytes)),
        };
        day.with_context(|| format!("cannot read {path:?}"))
    }

    pub fn write(&self, date: Date, day: &Day) -> Result<()> {
        create_private(&self.0)?;
        Draft::write(&self.0, self.path_of(date), &day.encode()?)?.commit()
    }

    /// Deletes the oldest days, as far as there are too many or they are too large.
    pub fn prune(&self) -> Result<()> {
        let mut bytes = 0;
        for (newer, (date, size)) in self.days()?.into_iter().rev().enumerate() {
            bytes += size;
            if newer >= KEPT_DAYS || (newer > 0 && bytes > KEPT_BYTES) {
                let path = self.path_of(date);
                fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))?;
                tracing::info!(%date, "dropped the oldest day of usage");
            }
        }
        Ok(())
    }

    fn path_of(&self, date: Date) -> PathBuf {
        self.0.join(format!("{date}.json"))
    }
}
