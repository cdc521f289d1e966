//! The daemon's log, on standard error.

use std::{io, thread};

use anyhow::Result;
use bellows_api::Event;
use serde_json::json;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::config::LogFormat;

pub fn start(format: LogFormat) {
    let log = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .with_ansi(false)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}

/// Logs events on a thread of its own.
pub fn follow(mut events: Receiver<Event>) -> Result<()> {
    thread::Builder::new().name("log".into()).spawn(move || {
        loop {
            match events.blocking_recv() {
                Ok(event) => record(&event),
                Err(RecvError::Lagged(missed)) => {
                    tracing::warn!(missed, "the log fell behind the events")
                }
                Err(RecvError::Closed) => return,
            }
        }
    })?;
    Ok(())
}

fn record(event: &Event) {
    let event = json!(event);
    let (text, number) = (|key| event[key].as_str(), |key| event[key].as_u64());
    tracing::info!(
        event = text("event"),
        vm = text("vm"),
        block = text("block"),
        state = text("state"),
        reason = text("reason"),
        rung = text("rung"),
        count = number("count"),
        dram_bytes = number("dram_bytes"),
        keep_unused_bytes = number("keep_unused_bytes"),
        min_uncompressed_bytes = number("min_uncompressed_bytes"),
        pages_per_visit = number("pages_per_visit"),
        promotion_target_percent = event["promotion_target_percent"].as_f64(),
        "event"
    );
}
