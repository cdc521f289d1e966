use std::fs;

use bellows_api::AccountKind;
use jiff::ToSpan;
use tempfile::TempDir;

use super::*;

const GIB: u64 = 1 << 30;

/// A day and a time in December 2026, as in `01T10:00`.
fn at(time: &str) -> Timestamp {
    format!("2026-12-{time}Z").parse().unwrap()
}

fn vm(created: &str, [memory, bought, used]: [u64; 3]) -> Reading {
    let account = Account {
        name: "web".into(),
        created: Some(at(created)),
        kind: AccountKind::Vm,
        block: "web".into(),
        labels: BTreeMap::new(),
    };
    let levels = Levels {
        memory: memory * GIB,
        bought: bought * GIB,
        used: Some(used * GIB),
    };
    vec![(account, levels)]
}

fn open(folder: &TempDir, now: &str) -> History {
    History::open(folder.path().join("usage"), at(now)).unwrap()
}

fn fresh() -> (TempDir, History) {
    let folder = tempfile::tempdir().unwrap();
    let history = open(&folder, "01T00:00");
    (folder, history)
}

fn record(history: &History, from: &str, to: &str, reading: &Reading) {
    history.record(at(from)..at(to), reading).unwrap();
}

/// Each row's hours, unmeasured hours, memory, DRAM bought and DRAM used.
fn figures(history: &History, from: &str, to: &str) -> Vec<[f64; 5]> {
    let rows = history.usage(at(from)..at(to)).unwrap().rows.into_iter();
    let figures = rows.map(|row| {
        [
            row.hours,
            row.unmeasured_hours,
            row.memory_gib_hours,
            row.dram_bought_gib_hours,
            row.dram_used_gib_hours,
        ]
    });
    let rounded = |row: [f64; 5]| row.map(|figure| (figure * 1e4).round() / 1e4);
    figures.map(rounded).collect()
}

#[test]
fn a_change_of_memory_or_purchase_counts_from_its_instant() {
    let (_folder, history) = fresh();
    record(&history, "01T22:00", "01T23:30", &vm("01T23:00", [4, 2, 1]));
    record(&history, "01T23:30", "02T01:00", &vm("01T23:00", [8, 4, 3]));
    history.save().unwrap();
    let whole = figures(&history, "01T00:00", "03T00:00");
    assert_eq!(whole, [[2.0, 0.0, 14.0, 7.0, 5.0]]);
    let part = figures(&history, "01T23:15", "02T00:00");
    assert_eq!(part, [[0.75, 0.0, 5.0, 2.5, 1.75]]);
    assert!(figures(&history, "02T01:00", "03T00:00").is_empty());
}

#[test]
fn a_day_of_readings_takes_a_span_an_hour_and_keeps_each_hours_use() {
    let (folder, history) = fresh();
    for step in 0..24 * 360_i64 {
        let from = at("01T00:00") + (10 * step).seconds();
        let used = (step / 360 + 2 * (step % 2)).unsigned_abs();
        let reading = vm("01T00:00", [64, 32, used]);
        history.record(from..from + 10.seconds(), &reading).unwrap();
    }
    history.save().unwrap();
    let file = folder.path().join("usage/2026-12-01.json");
    assert!(file.metadata().unwrap().len() < 3000);
    let hour = figures(&history, "01T07:00", "01T08:00");
    assert_eq!(hour, [[1.0, 0.0, 64.0, 32.0, 8.0]]);
}

#[test]
fn a_reused_name_and_new_labels_each_get_a_row() {
    let (_folder, history) = fresh();
    record(&history, "01T00:00", "01T01:00", &vm("01T00:00", [1, 1, 1]));
    let mut second = vm("01T01:00", [1, 1, 1]);
    record(&history, "01T01:00", "01T03:00", &second);
    second[0].0.labels.insert("team".into(), "b".into());
    record(&history, "01T03:00", "01T06:00", &second);
    let rows = figures(&history, "01T00:00", "02T00:00");
    assert_eq!(
        rows.iter().map(|row| row[0]).collect::<Vec<_>>(),
        [1., 2., 3.]
    );
}

#[test]
fn the_next_daemon_counts_what_is_certain_once_and_guesses_no_use() {
    let (folder, history) = fresh();
    record(&history, "01T10:00", "01T12:00", &vm("01T10:00", [4, 2, 1]));
    history.save().unwrap();
    record(&history, "01T12:00", "01T12:01", &vm("01T10:00", [4, 2, 1]));
    // The first of these is killed before it has saved, and the last finds nothing left to enter.
    for saves in [false, true, true] {
        let history = open(&folder, "03T12:00");
        let plugged = vm("01T10:00", [16, 2, 2]);
        (history.catch_up(at("01T00:00")..at("03T12:00"), plugged)).unwrap();
        let whole = figures(&history, "01T00:00", "04T00:00");
        assert_eq!(whole, [[50.0, 48.0, 200.0, 100.0, 2.0]]);
        if saves {
            history.save().unwrap();
        }
    }
}

#[test]
fn nothing_counts_while_the_host_was_off_or_before_the_first_record() {
    let (folder, history) = fresh();
    let mut older = vm("01T00:00", [0, 2, 0]);
    older[0].0.created = None;
    (history.catch_up(at("01T00:00")..at("01T10:00"), older.clone())).unwrap();
    record(&history, "01T10:00", "01T11:00", &older);
    history.save().unwrap();
    let (history, booted) = (open(&folder, "09T01:00"), at("09T00:00"));
    history.catch_up(booted..at("09T01:00"), older).unwrap();
    let whole = figures(&history, "01T00:00", "10T00:00");
    assert_eq!(whole, [[2.0, 1.0, 0.0, 4.0, 0.0]]);
}

#[test]
fn a_clock_that_is_set_back_loses_no_time() {
    let (_folder, history) = fresh();
    let reading = vm("20T00:00", [1, 1, 1]);
    for (from, to) in [("20T00:00", "20T01:00"), ("02T00:00", "02T02:00")] {
        record(&history, from, to, &reading);
        history.save().unwrap();
    }
    assert_eq!(figures(&history, "01T00:00", "30T00:00")[0][0], 3.0);
}

#[test]
fn what_cannot_be_written_is_kept_until_it_can() {
    let (folder, history) = fresh();
    let obstacle = folder.path().join("usage/.draft");
    fs::create_dir_all(&obstacle).unwrap();
    record(&history, "01T23:00", "02T01:00", &vm("01T00:00", [1, 1, 1]));
    assert!(history.save().is_err());
    fs::remove_dir(obstacle).unwrap();
    history.save().unwrap();
    let next = open(&folder, "05T00:00");
    assert_eq!(figures(&next, "01T00:00", "05T00:00")[0][0], 2.0);
}

#[test]
fn the_oldest_days_go_when_there_are_too_many_or_they_are_too_large() {
    let (folder, history) = fresh();
    record(&history, "01T00:00", "01T01:00", &vm("01T00:00", [1, 1, 1]));
    history.save().unwrap();
    let days_ago = |days: i64| jiff::civil::date(2026, 12, 1) - days.days();
    let file =
        |days| fs::File::create(folder.path().join(format!("usage/{}.json", days_ago(days))));
    let oldest_after_saving = || {
        history.save().unwrap();
        history.archive.days().unwrap().into_keys().next().unwrap()
    };
    (1..410).for_each(|days| drop(file(days).unwrap()));
    assert_eq!(oldest_after_saving(), days_ago(399));
    file(7).unwrap().set_len(GIB).unwrap();
    assert_eq!(oldest_after_saving(), days_ago(6));
}
