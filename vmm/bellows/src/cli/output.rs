//! What commands print.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use bellows_api::Size;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};

use super::client::Reply;

/// Nobody reads standard output any more, which ends a command without being a failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(super) struct Closed;

#[derive(clap::Args)]
pub(super) struct Output {
    /// Print the API's JSON
    #[arg(long)]
    pub json: bool,
}

impl Output {
    /// Prints a reply as JSON, or as the lines that `describe` makes of it.
    pub(super) fn print<T: DeserializeOwned>(
        &self,
        reply: &Reply,
        describe: impl FnOnce(T) -> Result<Vec<String>>,
    ) -> Result<()> {
        if self.json {
            return print_json(reply);
        }
        let lines = describe(reply.parse()?)?;
        let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
        write(text.as_bytes())
    }
}

pub(super) fn print_json(reply: &Reply) -> Result<()> {
    reply.parse::<IgnoredAny>()?;
    write((escape_controls(&reply.0) + "\n").as_bytes())
}

/// CSV needs its line ends, and a label may have a tab.
pub(super) fn print_csv(reply: &Reply) -> Result<()> {
    let is_harmful = |c: char| c.is_control() && !"\r\n\t".contains(c);
    write(reply.0.replace(is_harmful, " ").as_bytes())
}

pub(super) fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints one line on standard error. Parts of it may come from a guest or a VMM.
pub(super) fn say(message: impl Display) {
    let line = printable(&message.to_string());
    // With standard error gone there is nobody left to tell.
    let _ = io::stderr().write_all(format!("bellows: {line}\n").as_bytes());
}

pub(super) fn complain(error: anyhow::Error) {
    say(format_args!("error: {error:#}"));
}

pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The same JSON value on one line. JSON lets DEL and the C1 controls stand bare in a string.
fn escape_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\n' | '\r' | '\t' => {}
            c if c.is_control() => escaped += &format!("\\u{:04x}", u32::from(c)),
            c => escaped.push(c),
        }
    }
    escaped
}

pub(super) fn size(bytes: u64) -> String {
    Size(bytes).to_string()
}

/// Labels on one line. A value is quoted unless it is plainly one word.
pub(super) fn labels(labels: &BTreeMap<String, String>) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./@:".contains(c);
    let label = |(key, value): (&String, &String)| match value.chars().all(is_plain) {
        true => format!("{key}={value}"),
        false => format!("{key}={value:?}"),
    };
    labels.iter().map(label).collect::<Vec<_>>().join(" ")
}

/// A share from 0 to 1, at a fixed width.
pub(super) fn bar(share: f64) -> String {
    const WIDTH: usize = 40;
    let filled = |cell: usize| cell as f64 + 0.5 <= share * WIDTH as f64;
    (0..WIDTH)
        .map(|cell| if filled(cell) { '#' } else { ' ' })
        .collect()
}

#[derive(Clone, Copy)]
pub(super) enum Column {
    Left(&'static str),
    Right(&'static str),
}

/// The headings and then the rows, with each cell as wide as its column.
pub(super) fn padded_table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<[String; N]> {
    let headings = columns.map(|(Column::Left(text) | Column::Right(text))| text.to_owned());
    let mut rows: Vec<_> = [headings].into_iter().chain(rows).collect();
    for (index, column) in columns.into_iter().enumerate() {
        let widths = rows.iter().map(|row| row[index].chars().count());
        let width = widths.max().unwrap_or(0);
        for cell in rows.iter_mut().map(|row| &mut row[index]) {
            *cell = match column {
                Column::Left(_) => format!("{cell:<width$}"),
                Column::Right(_) => format!("{cell:>width$}"),
            };
        }
    }
    rows
}

pub(super) fn table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let line = |row: [String; N]| row.join("  ").trim_end().to_owned();
    padded_table(columns, rows).into_iter().map(line).collect()
}

/// A line for each field that has a value, whether or not this version knows the field.
pub(super) fn fields(object: Map<String, Value>) -> Result<Vec<String>> {
    const FIRST: [&str; 8] = [
        "name",
        "state",
        "reason",
        "block",
        "labels",
        "memory_bytes",
        "dram_bytes",
        "used_bytes",
    ];
    let mut fields: Vec<_> = object.iter().collect();
    fields.sort_by_key(|(key, _)| FIRST.iter().take_while(|first| first != key).count());
    let fields: Vec<_> = fields
        .into_iter()
        .filter_map(|(key, value)| field(key, value))
        .collect();
    let width = fields.iter().map(|(key, _)| key.len()).max().unwrap_or(0);
    let line = |(key, value): (&str, String)| format!("{:width$}  {value}", key.replace('_', " "));
    Ok(fields.into_iter().map(line).collect())
}

fn field<'a>(key: &'a str, value: &Value) -> Option<(&'a str, String)> {
    if let (Some(key), Some(bytes)) = (key.strip_suffix("_bytes"), value.as_i64()) {
        let sign = if bytes < 0 { "-" } else { "" };
        return Some((key, format!("{sign}{}", Size(bytes.unsigned_abs()))));
    }
    if let (Some(key), Some(seconds)) = (key.strip_suffix("_seconds"), value.as_f64()) {
        return Some((key, format!("{seconds:.1} s")));
    }
    let text = match value {
        Value::Object(_) if key == "labels" => labels(&Deserialize::deserialize(value).ok()?),
        Value::Null | Value::Object(_) => return None,
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            let items = items.iter().filter_map(|item| Some(field("", item)?.1));
            items.collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    };
    (!text.is_empty()).then_some((key, text))
}
