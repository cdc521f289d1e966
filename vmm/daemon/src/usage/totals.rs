//! Adds up the spans that fall in a period.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use bellows_api::{Account, UsageRow};
use jiff::Timestamp;

use super::day::{Day, HOUR, Millis};

const GIB: f64 = (1u64 << 30) as f64;

pub struct Totals {
    period: Range<Millis>,
    rows: BTreeMap<Account, UsageRow>,
}

impl Totals {
    pub fn over(period: &Range<Timestamp>) -> Self {
        Self {
            period: period.start.as_millisecond()..period.end.as_millisecond(),
            rows: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, day: &Day) -> Result<()> {
        for (account, spans) in &day.accounts {
            for span in spans {
                let time = span.from.max(self.period.start)..span.to.min(self.period.end);
                if time.is_empty() {
                    continue;
                }
                let row = self.row_covering(account, &time)?;
                let hours = (time.end - time.start) as f64 / HOUR as f64;
                let gib_hours = |bytes: u64| bytes as f64 / GIB * hours;
                row.hours += hours;
                row.memory_gib_hours += gib_hours(span.levels.memory);
                row.dram_bought_gib_hours += gib_hours(span.levels.bought);
                match span.levels.used {
                    Some(used) => row.dram_used_gib_hours += gib_hours(used),
                    None => row.unmeasured_hours += hours,
                }
            }
        }
        Ok(())
    }

    fn row_covering(&mut self, account: &Account, time: &Range<Millis>) -> Result<&mut UsageRow> {
        let from = Timestamp::from_millisecond(time.start)?;
        let to = Timestamp::from_millisecond(time.end)?;
        if !self.rows.contains_key(account) {
            let row = UsageRow {
                account: account.clone(),
                from,
                to,
                hours: 0.0,
                unmeasured_hours: 0.0,
                memory_gib_hours: 0.0,
                dram_bought_gib_hours: 0.0,
                dram_used_gib_hours: 0.0,
            };
            self.rows.insert(account.clone(), row);
        }
        let row = self.rows.get_mut(account).expect("it has been inserted");
        (row.from, row.to) = (row.from.min(from), row.to.max(to));
        Ok(row)
    }

    pub fn into_rows(self) -> Vec<UsageRow> {
        let mut rows: Vec<_> = self.rows.into_values().collect();
        rows.sort_by(|a, b| (&a.account.name, a.from).cmp(&(&b.account.name, b.from)));
        rows
    }
}
