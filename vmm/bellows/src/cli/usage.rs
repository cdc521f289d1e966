//! `bellows usage`.

use anyhow::{Result, bail};
use bellows_api::{Usage, UsageRow, period};
use jiff::Timestamp;

use super::client::{Client, Route};
use super::output::Column::{Left, Right};
use super::output::{self, Output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A month or a day in UTC: 2026-12, 2026-12-31, today, yesterday or last-month [default: this
    /// month so far]
    #[arg(conflicts_with_all = ["from", "to"])]
    period: Option<String>,
    /// The first month or day, or a time such as 2026-12-01T00:00:00+01:00
    #[arg(long, value_name = "WHEN", visible_alias = "since")]
    from: Option<String>,
    /// The last month or day, which counts whole, or a time [default: now]
    #[arg(long, value_name = "WHEN", visible_alias = "until")]
    to: Option<String>,
    /// Print CSV, with a column for each label
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let [from, to] = [&args.from, &args.to].map(|it| it.as_deref().or(args.period.as_deref()));
    let period = period(from, to, Timestamp::now())?;
    let route = Route::Usage {
        period: &period,
        format: if args.csv { "csv" } else { "json" },
    };
    let Some(reply) = args.client.find(route)? else {
        bail!("this socket keeps no usage: it is a `bellows run`'s, or an older daemon's");
    };
    match args.csv {
        true => output::print_csv(&reply),
        false => args.output.print(&reply, |usage| Ok(describe(&usage))),
    }
}

fn describe(usage: &Usage) -> Vec<String> {
    let Usage { from, to, rows, .. } = usage;
    let columns = [
        Left("NAME"),
        Left("KIND"),
        Right("HOURS"),
        Right("MEMORY"),
        Right("DRAM-BOUGHT"),
        Right("DRAM-USED"),
        Left("LABELS"),
    ];
    let amounts = |rows: &[UsageRow]| {
        let figures: [fn(&UsageRow) -> f64; 3] = [
            |row| row.memory_gib_hours,
            |row| row.dram_bought_gib_hours,
            |row| row.dram_used_gib_hours,
        ];
        figures.map(|figure| format!("{:.3}", rows.iter().map(figure).fold(0.0, |a, b| a + b)))
    };
    let row = |row: &UsageRow| {
        let (account, [memory, bought, used]) = (&row.account, amounts(std::slice::from_ref(row)));
        let (name, kind) = (account.name.clone(), account.kind.as_str().to_owned());
        let (hours, labels) = (format!("{:.3}", row.hours), output::labels(&account.labels));
        [name, kind, hours, memory, bought, used, labels]
    };
    let ([memory, bought, used], none) = (amounts(rows), String::new);
    let total = ["total".into(), none(), none(), memory, bought, used, none()];
    let mut lines = vec![format!("GiB-hours from {from:.0} to {to:.0}")];
    lines.extend(output::table(columns, rows.iter().map(row).chain([total])));
    if let Some(since) = usage.recorded_since.filter(|since| since > from) {
        lines.push(format!("This host has no records from before {since:.0}."));
    }
    let unmeasured = rows.iter().map(|row| row.unmeasured_hours);
    if let Some(hours) = unmeasured.filter(|&hours| hours > 0.0).reduce(f64::max) {
        let seconds = (hours * 3600.0).ceil();
        lines.push(format!(
            "DRAM-USED leaves out up to {seconds} s of a row, in which no daemon watched."
        ));
    }
    lines
}
