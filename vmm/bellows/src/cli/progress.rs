//! The demo's live display: bars redrawn in place on a terminal, plain lines elsewhere.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use bellows_api::{MIB, VmStatus};

use super::output;

const BAR_WIDTH: u64 = 32;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const LINE_INTERVAL: Duration = Duration::from_secs(1);

/// One moment of the demo.
pub(super) struct Frame<'a> {
    pub(super) elapsed: Duration,
    pub(super) phase: &'a str,
    pub(super) guest_used_bytes: u64,
    pub(super) status: &'a VmStatus,
}

pub(super) struct Progress {
    on_terminal: bool,
    shown_at: Option<Instant>,
    rows_drawn: usize,
}

impl Progress {
    pub(super) fn new() -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self {
            on_terminal: io::stdout().is_terminal() && !is_dumb,
            shown_at: None,
            rows_drawn: 0,
        }
    }

    /// Shows the frame, unless one was shown a moment ago.
    pub(super) fn show(&mut self, frame: &Frame<'_>) {
        let interval = if self.on_terminal {
            REDRAW_INTERVAL
        } else {
            LINE_INTERVAL
        };
        if self.shown_at.is_some_and(|at| at.elapsed() < interval) {
            return;
        }
        self.shown_at = Some(Instant::now());
        let text = if self.on_terminal {
            self.redraw(&rows(frame))
        } else {
            line(frame)
        };
        print(&text);
    }

    fn redraw(&mut self, rows: &[String]) -> String {
        let up = "\x1b[A".repeat(std::mem::replace(&mut self.rows_drawn, rows.len()));
        let rows: String = rows.iter().map(|row| format!("\r{row}\x1b[K\n")).collect();
        // Wrapping is off meanwhile, or a narrow terminal would throw off the count of rows.
        format!("\x1b[?7l{up}{rows}\x1b[?7h")
    }
}

/// Writes to standard output. A reader that has gone away does not change the verdict.
pub(super) fn print(text: &str) {
    let _ = output::write(text.as_bytes());
}

/// Whole MiB, to the nearest.
pub(super) fn mib(bytes: u64) -> u64 {
    bytes.saturating_add(MIB / 2) / MIB
}

fn line(frame: &Frame<'_>) -> String {
    let (elapsed, phase, status) = (frame.elapsed, frame.phase, frame.status);
    format!(
        "{:3}s {phase:<6}  guest {:4}  resident {:3}  compressed {:3}  balloon {:3}  \
         spilled {:3}  DRAM {:3} of {} MiB\n",
        elapsed.as_secs(),
        mib(frame.guest_used_bytes),
        mib(status.resident_bytes),
        mib(status.compressed_bytes),
        mib(status.balloon_bytes),
        mib(status.spilled_bytes),
        mib(status.used_bytes),
        mib(status.dram_bytes),
    )
}

fn rows(frame: &Frame<'_>) -> Vec<String> {
    let (elapsed, phase, status) = (frame.elapsed, frame.phase, frame.status);
    let (memory, dram) = (status.memory_bytes, status.dram_bytes);
    let row = |label: &str, bytes: u64, whole: u64, note: &str| {
        format!(
            "  {label:<12} {} {:5} MiB{note}",
            bar(bytes, whole),
            mib(bytes)
        )
    };
    let holding = format!(", holding {}", mib(status.compressed_original_bytes));
    vec![
        format!("  {phase}, {:.1} s", elapsed.as_secs_f64()),
        row(
            "guest uses",
            frame.guest_used_bytes,
            memory,
            &format!(" of {}", mib(memory)),
        ),
        row("  balloon", status.balloon_bytes, memory, ""),
        row("  spilled", status.spilled_bytes, memory, ""),
        row(
            "host DRAM",
            status.used_bytes,
            dram,
            &format!(" of {}, the limit", mib(dram)),
        ),
        row("  resident", status.resident_bytes, dram, ""),
        row("  compressed", status.compressed_bytes, dram, &holding),
    ]
}

fn bar(part: u64, whole: u64) -> String {
    let filled = (part.min(whole) * BAR_WIDTH + whole / 2) / whole.max(1);
    (0..BAR_WIDTH)
        .map(|cell| if cell < filled { '█' } else { '░' })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_keeps_its_width_whatever_the_guest_claims() {
        for (part, filled) in [(0, 0), (50, 16), (100, 32), (u64::MAX, 32)] {
            let bar = bar(part, 100);
            assert_eq!(
                (bar.matches('█').count(), bar.chars().count()),
                (filled, 32)
            );
        }
    }
}
