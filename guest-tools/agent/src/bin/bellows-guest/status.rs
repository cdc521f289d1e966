//! `bellows-guest status`.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use bellows_guest::Figures;

use crate::output::{print, warn};
use crate::state;

const STALE: Duration = Duration::from_secs(3);

pub fn show(dir: &Path, json: bool) -> Result<ExitCode, String> {
    let unreadable = |error| format!("cannot read {}: {error}", dir.display());
    let running = state::agent_is_running(dir).map_err(unreadable)?;
    let saved = state::load(dir).map_err(unreadable)?;
    let (state, problem) = match (running, saved) {
        (true, Some((_, age))) if age <= STALE => ("current", None),
        (true, Some(_)) => ("stale", Some("the host has stopped answering")),
        (true, None) => ("waiting", Some("the host has not answered the agent yet")),
        (false, _) => (
            "not_running",
            Some("the agent is not running; start bellows-guest.service or `bellows-guest agent`"),
        ),
    };
    if json {
        let members = saved.map(members).unwrap_or_default();
        print(&format!("{{\"state\":\"{state}\"{members}}}\n"))?;
    } else if let Some((figures, age)) = saved {
        if problem.is_some() {
            print(&format!("Stale       these are {} s old\n", age.as_secs()))?;
        }
        print(&table(figures))?;
    }
    Ok(problem.map_or(ExitCode::SUCCESS, |problem| {
        warn(problem);
        ExitCode::FAILURE
    }))
}

fn ratio(figures: Figures) -> Option<f64> {
    (figures.compressed_bytes > 0 && figures.compressed_original_bytes > 0)
        .then(|| figures.compressed_original_bytes as f64 / figures.compressed_bytes as f64)
}

fn members((figures, age): (Figures, Duration)) -> String {
    let ratio = ratio(figures).map_or("null".to_owned(), |ratio| format!("{ratio:.2}"));
    let fields: String = figures
        .fields()
        .map(|(key, value)| format!(",\"{key}\":{value}"))
        .collect();
    let age = age.as_secs_f64();
    format!(",\"age_seconds\":{age:.1}{fields},\"compression_ratio\":{ratio}")
}

fn table(figures: Figures) -> String {
    let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let bought = match figures.dram_bytes {
        0 => "no DRAM of its own".to_owned(),
        bytes => format!("{} of DRAM", mib(bytes)),
    };
    let (memory, used) = (mib(figures.memory_bytes), mib(figures.used_bytes));
    let resident = mib(figures.resident_bytes);
    let compressed = ratio(figures).map_or("nothing".to_owned(), |ratio| {
        let original = mib(figures.compressed_original_bytes);
        let stored = mib(figures.compressed_bytes);
        format!("{original} into {stored} ({ratio:.1}x)")
    });
    let stalled = Duration::from_nanos(figures.stalled_ns).as_secs_f64();
    let faults = format!("{}, stalled for {stalled:.3} s in all", figures.faults);
    [
        ("Bought", format!("{bought}, for {memory} of memory")),
        ("Used", format!("{used}, of which {resident} uncompressed")),
        ("Compressed", compressed),
        ("Spilled", mib(figures.spilled_bytes)),
        ("Balloon", mib(figures.balloon_bytes)),
        ("Faults", faults),
    ]
    .map(|(label, text)| format!("{label:<12}{text}\n"))
    .concat()
}
