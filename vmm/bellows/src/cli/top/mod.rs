//! `bellows top`.

mod frame;

use std::collections::HashMap;
use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{env, thread};

use anyhow::Result;
use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::queue;
use crossterm::style::Print;
use crossterm::terminal::{
    Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen, LeaveAlternateScreen,
};

use self::frame::{Canvas, Sample};
use super::client::{Client, Reply, Route};
use super::output::{self, Output};
use super::signals;
use super::terminal::{self, CtrlC, RawTerminal};
use super::view::{Host, Vm};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How soon a signal or a new size is noticed.
const TICK: Duration = Duration::from_millis(50);
const WIDTH_WITHOUT_TERMINAL: usize = 120;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one view and exit, as happens anyway without a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
}

enum Event {
    Sample(Result<Sample>),
    Scroll(isize),
    Page(isize),
    Quit,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let client = &args.client;
    if args.output.json {
        let host = client.find(Route::Host)?;
        let host = host.as_ref().map_or("null", |host| &host.0);
        let vms = client.get(Route::Vms)?.0;
        return output::print_json(&Reply(format!(r#"{{"host":{host},"vms":{vms}}}"#)));
    }
    let mut sample = take_sample(client, &[])?;
    let capable =
        io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|term| term != "dumb");
    let color = capable && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if capable && !args.once && !terminal::in_background() {
        return live(client, sample, color);
    }
    if !sample.vms.is_empty() {
        thread::sleep(SAMPLE_INTERVAL);
        sample = take_sample(client, &sample.vms)?;
    }
    let canvas = Canvas {
        width: if capable {
            size().0
        } else {
            WIDTH_WITHOUT_TERMINAL
        },
        height: None,
        color,
    };
    output::write((canvas.draw(&sample, &mut 0, None).join("\n") + "\n").as_bytes())
}

fn take_sample(client: &Client, before: &[Vm]) -> Result<Sample> {
    let vms: Vec<Vm> = client.get(Route::Vms)?.parse()?;
    let before: HashMap<_, _> = before.iter().map(|vm| (&vm.name, vm)).collect();
    let rate = |vm: &Vm| fault_rate(before.get(&vm.name)?, vm);
    Ok(Sample {
        host: Host::fetch(client)?,
        fault_rates: vms.iter().map(rate).collect(),
        vms,
    })
}

/// There is none across a restart of the pager or of the VM, which begins the count again.
fn fault_rate(before: &Vm, now: &Vm) -> Option<f64> {
    let seconds = now.uptime_seconds - before.uptime_seconds;
    let faults = now
        .compressed_page_accesses
        .checked_sub(before.compressed_page_accesses)?;
    (seconds > 0.0).then(|| faults as f64 / seconds)
}

/// Columns and rows. A serial line often reports none.
fn size() -> (usize, usize) {
    match crossterm::terminal::window_size() {
        Ok(size) if size.columns > 0 && size.rows > 0 => (size.columns.into(), size.rows.into()),
        _ => (80, 24),
    }
}

fn live(client: &Client, mut sample: Sample, color: bool) -> Result<()> {
    signals::catch()?;
    let raw = RawTerminal::enter(CtrlC::IsInput)?;
    let _screen = Screen::enter()?;
    let (sender, events) = mpsc::channel();
    if raw.is_some() {
        let sender = sender.clone();
        thread::Builder::new().spawn(move || read_keys(&sender))?;
    }
    let (client, vms) = (client.clone(), sample.vms.clone());
    thread::Builder::new().spawn(move || keep_sampling(&client, vms, &sender))?;

    let (mut first, mut trouble, mut drawn_at) = (0_usize, None, None);
    loop {
        signals::check()?;
        let (width, height) = size();
        let canvas = Canvas {
            width,
            height: Some(height),
            color,
        };
        if drawn_at.replace((width, height)) != Some((width, height)) {
            Screen::show(&canvas.draw(&sample, &mut first, trouble.as_deref()))?;
        }
        match events.recv_timeout(TICK) {
            Ok(Event::Sample(Ok(new))) => (sample, trouble) = (new, None),
            Ok(Event::Sample(Err(error))) => trouble = Some(format!("{error:#}")),
            Ok(Event::Scroll(rows)) => first = first.saturating_add_signed(rows),
            Ok(Event::Page(pages)) => {
                first = first.saturating_add_signed(pages * canvas.rows().cast_signed());
            }
            Ok(Event::Quit) => return Ok(()),
            Err(_) => continue,
        }
        drawn_at = None;
    }
}

/// On a thread of its own, so that keys work while a daemon hangs.
fn keep_sampling(client: &Client, mut before: Vec<Vm>, events: &Sender<Event>) {
    loop {
        thread::sleep(SAMPLE_INTERVAL);
        let sample = take_sample(client, &before);
        before = sample.as_ref().map_or(Vec::new(), |new| new.vms.clone());
        if events.send(Event::Sample(sample)).is_err() {
            return;
        }
    }
}

/// crossterm's reader would not do: it has no event for a terminal that has hung up.
fn read_keys(events: &Sender<Event>) {
    let mut last = [0; 4];
    for byte in io::stdin().lock().bytes().map_while(Result::ok) {
        last = [last[1], last[2], last[3], byte];
        let event = match last {
            [.., 0x1b, b'[' | b'O', b'A'] | [.., b'k'] => Event::Scroll(-1),
            [.., 0x1b, b'[' | b'O', b'B'] | [.., b'j'] => Event::Scroll(1),
            [0x1b, b'[', b'5', b'~'] => Event::Page(-1),
            [0x1b, b'[', b'6', b'~'] | [.., b' '] => Event::Page(1),
            [.., b'q' | 0x03] => break,
            _ => continue,
        };
        // This fails only when the view has ended.
        let _ = events.send(event);
    }
    let _ = events.send(Event::Quit);
}

/// The terminal's alternate screen, until dropped.
struct Screen;

impl Screen {
    fn enter() -> Result<Self> {
        let mut bytes = Vec::new();
        queue!(bytes, EnterAlternateScreen, Hide, DisableLineWrap)?;
        output::write(&bytes).map(|()| Self)
    }

    fn show(lines: &[String]) -> Result<()> {
        let mut bytes = Vec::new();
        for (line, row) in lines.iter().zip(0..=u16::MAX) {
            queue!(
                bytes,
                MoveTo(0, row),
                Clear(ClearType::CurrentLine),
                Print(line)
            )?;
        }
        output::write(&bytes)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // This fails only for a terminal that has hung up.
        let _ = crossterm::execute!(io::stdout(), EnableLineWrap, Show, LeaveAlternateScreen);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_began_again_has_no_rate() {
        let vm = |uptime_seconds, compressed_page_accesses| Vm {
            uptime_seconds,
            compressed_page_accesses,
            ..Vm::default()
        };
        assert_eq!(fault_rate(&vm(1.0, 100), &vm(3.0, 500)), Some(200.0));
        assert_eq!(fault_rate(&vm(1.0, 100), &vm(3.0, 50)), None);
        assert_eq!(fault_rate(&vm(9.0, 100), &vm(3.0, 500)), None);
    }
}
