//! Periods of time, as people write them. What names no offset is in UTC.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::refusal::{Refusal, invalid};

const FORMS: &str = "write a month (2026-12), a day (2026-12-31), a time (2026-12-31T18:00:00+01:00), \
                     now, today, yesterday, this-month or last-month";

/// From the start of what `from` names to the end of what `to` names. Without `to` it ends now, and
/// without `from` it starts with the month in which it ends.
pub fn period(
    from: Option<&str>,
    to: Option<&str>,
    now: Timestamp,
) -> Result<Range<Timestamp>, Refusal> {
    let read = |field, text: &str| {
        let shown: String = text.chars().take(64).collect();
        let named = named_by(text, now).with_context(|| format!("cannot read {shown:?} as a time"));
        named.map_err(|error| invalid(field, error))
    };
    let start = from.map(|text| read("from", text)).transpose()?;
    let end = to.map_or(Ok(now), |text| read("to", text).map(|named| named.end))?;
    let start = match start {
        Some(named) => named.start,
        None => {
            let last = end.checked_sub(1.nanosecond()).unwrap_or(end);
            midnight(day_of(last).first_of_month()).map_err(|error| invalid("to", error))?
        }
    };
    if start >= end {
        let detail = format!("the period from {start:.0} to {end:.0} is empty");
        return Err(invalid("from", detail));
    }
    Ok(start..end)
}

/// A whole month or day, or an instant.
fn named_by(text: &str, now: Timestamp) -> Result<Range<Timestamp>> {
    let day = |date: Date| Ok(midnight(date)?..midnight(date.tomorrow()?)?);
    let month = |date: Date| -> Result<_> {
        Ok(day(date.first_of_month())?.start..day(date.last_of_month())?.end)
    };
    let (text, today) = (text.trim().to_ascii_uppercase(), day_of(now));
    match &*text.replace([' ', '_'], "-") {
        "NOW" => return Ok(now..now),
        "TODAY" => return day(today),
        "YESTERDAY" => return day(today.yesterday()?),
        "THIS-MONTH" => return month(today),
        "LAST-MONTH" => return month(today.first_of_month().yesterday()?),
        _ => {}
    }
    // 01/02/2026 is a different day in different countries.
    let year_first = text.bytes().take_while(u8::is_ascii_digit).count() == 4;
    ensure!(year_first, "the year comes first; {FORMS}");
    let (date, time) = text.split_once(['T', ' ']).unwrap_or((&text, ""));
    let date = date.replace(['/', '.'], "-");
    let parse = |date: &str| Date::strptime("%Y-%m-%d", date);
    match (
        date.matches('-').count(),
        time.trim_end_matches("UTC").trim(),
    ) {
        (1, "") => month(parse(&format!("{date}-01"))?),
        (2, "") => day(parse(&date)?),
        (2, time) => instant(parse(&date)?, time).map(|instant| instant..instant),
        _ => anyhow::bail!(FORMS),
    }
}

fn instant(date: Date, time: &str) -> Result<Timestamp> {
    let time = time.replace(" +", "+").replace(" -", "-");
    ensure!(
        !time.contains(' '),
        "a time has 24 hours, and may end in Z or an offset such as +01:00, whose + is %2B in a URL"
    );
    let padding = if time.find(':') == Some(1) { "0" } else { "" };
    let text = format!("{date}T{padding}{time}");
    if time.contains(['Z', '+', '-', '[']) {
        return Ok(text.parse()?);
    }
    Ok(TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?)?)
}

fn day_of(instant: Timestamp) -> Date {
    TimeZone::UTC.to_datetime(instant).date()
}

fn midnight(date: Date) -> Result<Timestamp> {
    Ok(TimeZone::UTC.to_timestamp(date.into())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(from: Option<&str>, to: Option<&str>) -> String {
        match period(from, to, "2027-01-15T10:00:00Z".parse().unwrap()) {
            Ok(period) => format!("{} {}", period.start, period.end).replace("T00:00:00Z", ""),
            Err(refusal) => refusal.to_string(),
        }
    }

    #[test]
    fn a_month_or_a_day_counts_whole_at_both_ends() {
        for (texts, expected) in [
            (
                &["2026-12", "2026/12", "last-month", " Last month\r\n"][..],
                "2026-12-01 2027-01-01",
            ),
            (&["2024-2"], "2024-02-01 2024-03-01"),
            (&["this-month"], "2027-01-01 2027-02-01"),
            (
                &[
                    "2027-01-14",
                    "2027-1-14",
                    "2027/01/14",
                    "2027.01.14",
                    "yesterday",
                ],
                "2027-01-14 2027-01-15",
            ),
        ] {
            for &text in texts {
                assert_eq!(read(Some(text), Some(text)), expected, "{text}");
            }
        }
    }

    #[test]
    fn every_spelling_of_an_instant_is_the_same_instant() {
        for text in [
            "2027-01-02T08:30:00Z",
            "2027-01-02t08:30:00.000z",
            "2027-01-02 08:30",
            "2027-01-02 8:30",
            "2027-01-02 08:30:00 UTC",
            "2027-01-02T14:00:00+05:30",
            "2027-01-02 09:30:00 +0100",
            "2027-01-01T23:30-09:00",
        ] {
            let expected = "2027-01-02T08:30:00Z 2027-01-15T10:00:00Z";
            assert_eq!(read(Some(text), None), expected, "{text}");
        }
    }

    #[test]
    fn the_default_start_is_that_of_the_last_month() {
        assert_eq!(read(None, None), "2027-01-01 2027-01-15T10:00:00Z");
        assert_eq!(read(None, Some("2026-11-30")), "2026-11-01 2026-12-01");
    }

    #[test]
    fn what_is_unclear_or_impossible_is_refused_by_name() {
        for (text, cause) in [
            ("01/02/2026", "the year comes first"),
            ("26-01-02", "the year comes first"),
            ("", "write a month"),
            ("2026", "write a month"),
            ("2026-02-30", "day"),
            ("2026-13", "month"),
            ("2026-12-01T10:00:00 01:00", "%2B"),
            ("2026-12-01 10:00 PM", "24 hours"),
            ("2026-12-01 10:00[Europe/Paris]", "offset"),
            ("2027-02", "is empty"),
            ("9999-12-31", "cannot read"),
        ] {
            let answer = read(Some(text), None);
            assert!(answer.contains(cause), "{text}: {answer}");
        }
    }
}
