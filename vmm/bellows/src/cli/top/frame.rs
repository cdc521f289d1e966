//! Lays out one view of `top`. Bars are ASCII, so they need no locale and read without colour.

use crossterm::style::{Color, Stylize};

use crate::cli::output::Column::{self, Left, Right};
use crate::cli::output::{padded_table, printable, size};
use crate::cli::view::{Host, Vm};

/// What a bar is made of, in order.
const PARTS: [(&str, &str, Color); 5] = [
    ("resident", "#", Color::DarkGreen),
    ("compressed", "=", Color::DarkCyan),
    ("on disk", "!", Color::DarkRed),
    ("free", ".", Color::DarkGrey),
    ("balloon", "o", Color::DarkYellow),
];
const COLUMNS: [Column; 7] = [
    Left("NAME"),
    Left("STATE"),
    Right("USED"),
    Right("DRAM"),
    Right("RATIO"),
    Right("FAULTS/S"),
    Right("CMF"),
];
/// The order in which a narrow terminal loses columns.
const EXPENDABLE: [usize; 6] = [6, 4, 1, 3, 2, 5];
const MIN_BAR: usize = 10;
/// The host's line, the headings and the legend, which a very low terminal goes without.
const TRIM_ROWS: usize = 3;

pub(super) struct Sample {
    pub host: Option<Host>,
    pub vms: Vec<Vm>,
    /// For each VM, its accesses to compressed pages in a second.
    pub fault_rates: Vec<Option<f64>>,
}

pub(super) struct Canvas {
    pub width: usize,
    /// Absent for output that scrolls.
    pub height: Option<usize>,
    pub color: bool,
}

impl Canvas {
    /// How many VMs fit.
    pub(super) fn rows(&self) -> usize {
        match self.height {
            Some(height) if height > TRIM_ROWS => height - TRIM_ROWS,
            height => height.unwrap_or(usize::MAX),
        }
    }

    /// The lines of a view that starts at VM `first`, which is pulled back if it is too far down.
    pub(super) fn draw(
        &self,
        sample: &Sample,
        first: &mut usize,
        trouble: Option<&str>,
    ) -> Vec<String> {
        let (count, rows) = (sample.vms.len(), self.rows());
        let shown = count.min(rows);
        *first = (*first).min(count - shown);
        let mut table = self.table(sample);
        let mut lines: Vec<_> = table.drain(1..).skip(*first).take(shown).collect();
        if count == 0 {
            lines.push(self.clip("no VMs"));
        }
        if self.height.is_some() {
            lines.resize(rows, String::new());
        }
        if self.height != Some(rows) {
            let host = sample.host.as_ref().map(Host::to_string);
            lines.splice(
                0..0,
                [self.clip(&host.unwrap_or_default()), table.remove(0)],
            );
            let place = (shown < count)
                .then(|| format!("{}-{} of {count} (j, k)", *first + 1, *first + shown));
            lines.push(self.footer(place));
        }
        if let Some(trouble) = trouble {
            lines[0] = self.paint(&self.clip(&format!("stale: {trouble}")), Color::Red);
        }
        lines
    }

    fn table(&self, sample: &Sample) -> Vec<String> {
        let row = |(vm, rate): (&Vm, &Option<f64>)| {
            [
                shorten(&vm.name, (self.width / 4).max(8)),
                vm.state.clone(),
                size(vm.used_bytes),
                size(vm.dram_bytes),
                vm.ratio(),
                rate.map_or("-".into(), |rate| format!("{rate:.0}")),
                vm.compressed_memory_faults.to_string(),
            ]
        };
        let cells = padded_table(COLUMNS, sample.vms.iter().zip(&sample.fault_rates).map(row));
        let memories = sample.vms.iter().map(|vm| [size(vm.memory_bytes)]);
        let memories = padded_table([Right("MEMORY")], memories);
        let mut columns: Vec<_> = (0..COLUMNS.len()).collect();
        let text = |line: usize, columns: &[usize]| {
            let cells = columns.iter().map(|&column| cells[line][column].as_str());
            cells.collect::<Vec<_>>().join("  ")
        };
        let room = |columns: &[usize]| {
            let taken = text(0, columns).len() + memories[0][0].len() + "   []".len();
            self.width.saturating_sub(taken)
        };
        for column in EXPENDABLE {
            if room(&columns) < MIN_BAR {
                columns.retain(|&kept| kept != column);
            }
        }
        let room = room(&columns);
        let line = |line: usize| {
            let text = self.clip(&format!("{}  {}", text(line, &columns), memories[line][0]));
            match line.checked_sub(1) {
                Some(vm) if room > 0 => format!("{text} [{}]", self.bar(&sample.vms[vm], room)),
                _ => text,
            }
        };
        (0..cells.len()).map(line).collect()
    }

    /// Where the guest's memory is.
    fn bar(&self, vm: &Vm, width: usize) -> String {
        let mut parts = [
            vm.resident_bytes,
            vm.compressed_original_bytes,
            vm.spilled_bytes.saturating_add(vm.snapshot_bytes),
            0,
            vm.balloon_bytes,
        ]
        .map(u128::from);
        // A guest can claim a balloon that it has not emptied, so the parts may exceed its memory.
        let known: u128 = parts.iter().sum();
        let total = known.max(vm.memory_bytes.into()).max(1);
        parts[3] = total - known;
        let (mut bar, mut bytes, mut drawn) = (String::new(), 0, 0);
        for (part, (_, symbol, color)) in parts.into_iter().zip(PARTS) {
            bytes += part;
            let end = ((bytes * width as u128 + total / 2) / total) as usize;
            bar += &self.paint(&symbol.repeat(end - drawn), color);
            drawn = end;
        }
        bar
    }

    fn footer(&self, place: Option<String>) -> String {
        let legend = PARTS.map(|(name, symbol, color)| (format!("{symbol} {name}"), color));
        let items = (place.map(|text| (text, Color::Reset)).into_iter())
            .chain(legend)
            .chain(self.height.map(|_| ("q quits".into(), Color::Reset)));
        let mut end = 0;
        let fitting = items.take_while(|(text, _)| {
            end += text.len() + 2;
            end <= self.width + 2
        });
        let items = fitting.map(|(text, color)| self.paint(&text, color));
        items.collect::<Vec<_>>().join("  ")
    }

    fn clip(&self, text: &str) -> String {
        printable(text).chars().take(self.width).collect()
    }

    fn paint(&self, text: &str, color: Color) -> String {
        if self.color && !text.is_empty() {
            text.with(color).to_string()
        } else {
            text.to_owned()
        }
    }
}

/// Cuts out the middle, because names in a series differ at the end.
fn shorten(name: &str, width: usize) -> String {
    let mut chars: Vec<char> = name.chars().collect();
    if chars.len() > width {
        chars.splice((width - 1) / 2..chars.len() - width / 2, ['~']);
    }
    chars.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(count: usize) -> Sample {
        let vm = |index| Vm {
            name: format!("a-tenant-with-a-very-long-name-\x1b[2J-{index}"),
            state: "running".into(),
            memory_bytes: 1000,
            resident_bytes: 200,
            compressed_original_bytes: 300,
            spilled_bytes: 100,
            balloon_bytes: if index == 1 { u64::MAX } else { 100 },
            ..Vm::default()
        };
        Sample {
            host: Some(Host::default()),
            vms: (0..count).map(vm).collect(),
            fault_rates: vec![Some(1234.0); count],
        }
    }

    fn canvas(width: usize, height: usize) -> Canvas {
        Canvas {
            width,
            height: Some(height),
            color: false,
        }
    }

    #[test]
    fn a_bar_divides_the_guests_memory() {
        assert_eq!(canvas(80, 24).bar(&sample(1).vms[0], 10), "##===!...o");
    }

    #[test]
    fn a_view_fills_any_terminal_exactly() {
        for (sample, trouble) in [(sample(0), None), (sample(9), Some("gone\x07"))] {
            for (width, height) in (1..130).flat_map(|width| (1..14).map(move |rows| (width, rows)))
            {
                let lines = canvas(width, height).draw(&sample, &mut 3, trouble);
                assert_eq!(lines.len(), height);
                for line in lines {
                    assert!(line.len() <= width, "{line:?} in {width}");
                    assert!(!line.contains(char::is_control), "{line:?}");
                }
            }
        }
    }

    #[test]
    fn scrolling_stops_at_the_last_vm() {
        let mut first = 100;
        let lines = canvas(80, 8).draw(&sample(30), &mut first, None);
        assert_eq!(first, 25);
        assert!(lines[6].contains("-29 "), "{lines:?}");
        assert!(lines[7].starts_with("26-30 of 30"), "{lines:?}");
    }
}
