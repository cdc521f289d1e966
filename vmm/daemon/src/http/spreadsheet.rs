//! Usage as CSV, in which a name or a label stays text.

use std::collections::BTreeSet;

use anyhow::Result;
use bellows_api::UsageRow;
use csv::{QuoteStyle, Terminator, WriterBuilder};
use jiff::Timestamp;

pub const MEDIA_TYPE: &str = "text/csv; charset=utf-8; header=present";

const HEADINGS: [&str; 11] = [
    "kind",
    "name",
    "block",
    "created",
    "from",
    "to",
    "hours",
    "unmeasured_hours",
    "memory_gib_hours",
    "dram_bought_gib_hours",
    "dram_used_gib_hours",
];

/// The fixed columns, and then one for each key that any row has a label for.
pub fn render(rows: &[UsageRow]) -> Result<Vec<u8>> {
    let keys = rows.iter().flat_map(|row| row.account.labels.keys());
    let keys: BTreeSet<_> = keys.collect();
    let mut sheet = WriterBuilder::new()
        .quote_style(QuoteStyle::NonNumeric)
        .terminator(Terminator::CRLF)
        .from_writer(Vec::new());
    let labels = keys.iter().map(|key| format!("label:{key}"));
    sheet.write_record(HEADINGS.map(str::to_owned).into_iter().chain(labels))?;
    for row in rows {
        let account = &row.account;
        let names = [account.kind.as_str(), &account.name, &account.block].map(text);
        let time = |time: Option<Timestamp>| time.map(|it| format!("{it:.3}")).unwrap_or_default();
        let times = [account.created, Some(row.from), Some(row.to)].map(time);
        let figures = [
            row.hours,
            row.unmeasured_hours,
            row.memory_gib_hours,
            row.dram_bought_gib_hours,
            row.dram_used_gib_hours,
        ];
        let labels = (keys.iter()).map(|&key| text(account.labels.get(key).map_or("", |it| it)));
        let cells = names.into_iter().chain(times);
        let cells = cells.chain(figures.map(|figure| format!("{figure:.6}")));
        sheet.write_record(cells.chain(labels))?;
    }
    Ok(sheet.into_inner()?)
}

/// Quotes do not stop a spreadsheet from running `=1+1`, or from making 7 of `007`. An apostrophe
/// does. A value that starts with one gets another, so a program can always drop the first.
fn text(value: &str) -> String {
    let is_truth = ["true", "false"].map(|word| value.eq_ignore_ascii_case(word));
    match value.starts_with(|c: char| !c.is_alphabetic()) || is_truth.contains(&true) {
        true => format!("'{value}"),
        false => value.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_left_for_a_spreadsheet_to_work_out() {
        for value in [
            "=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\n=1", " =1", "＝1", "007", "1e5", "TRUE",
            "'a",
        ] {
            assert_eq!(text(value), format!("'{value}"));
        }
        for value in ["", "web-1", "Zoë", "a=b"] {
            assert_eq!(text(value), value);
        }
    }
}
