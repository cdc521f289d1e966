//! Carries a guest's serial output to its reader, and notices its kernel's last words on the way.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PANIC_MARKER: &str = "Kernel panic - not syncing: ";
/// How Linux's last line ends when it has shut down, and found no way to cut the power.
const HALT_MARKERS: [&str; 3] = [
    "reboot: System halted",
    "System halted instead",
    "reboot: Power down",
];
const RESET_MARKERS: [&str; 2] = ["reboot: Restarting system", "reboot: machine restart"];
const MAX_LINE_BYTES: usize = 512;

/// Cuts a guest's output into lines, keeping a bounded start of each.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    /// Shows `on_line` each line that `bytes` complete.
    pub fn feed(&mut self, bytes: &[u8], mut on_line: impl FnMut(&str)) {
        for &byte in bytes {
            if byte == b'\n' {
                on_line(String::from_utf8_lossy(&self.0).trim_end());
                self.0.clear();
            } else if self.0.len() < MAX_LINE_BYTES {
                self.0.push(byte);
            }
        }
    }
}

/// The host's end of a serial console.
pub struct Console {
    last_panic: Arc<Mutex<Option<(String, Instant)>>>,
    has_spoken: Arc<AtomicBool>,
    last_line: Arc<Mutex<String>>,
    pump: JoinHandle<()>,
}

impl Console {
    /// Copies from `pipe` to `output` until the VMM closes it.
    pub fn start(mut pipe: File, mut output: Box<dyn Write + Send>) -> io::Result<Self> {
        let last_panic = Arc::new(Mutex::new(None));
        let shared = Arc::clone(&last_panic);
        let has_spoken = Arc::<AtomicBool>::default();
        let spoken = Arc::clone(&has_spoken);
        let last_line = Arc::<Mutex<String>>::default();
        let last = Arc::clone(&last_line);
        let pump = thread::Builder::new()
            .name("console".into())
            .spawn(move || {
                let (mut buffer, mut lines) = ([0; 4096], Lines::default());
                loop {
                    let bytes = match pipe.read(&mut buffer) {
                        Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                        Ok(0) | Err(_) => return,
                        Ok(length) => &buffer[..length],
                    };
                    spoken.store(true, Ordering::Relaxed);
                    lines.feed(bytes, |line| {
                        line.clone_into(&mut last.lock());
                        if let Some((_, message)) = line.split_once(PANIC_MARKER) {
                            let message = message.trim_end_matches(" ]---").to_owned();
                            *shared.lock() = Some((message, Instant::now()));
                        }
                    });
                    // A reader that went away must not stop the guest.
                    let _ = output.write_all(bytes).and_then(|()| output.flush());
                }
            })?;
        Ok(Self {
            last_panic,
            has_spoken,
            last_line,
            pump,
        })
    }

    /// The message of a kernel panic printed no longer than `age` ago. Any program in the guest
    /// can print one, so this alone proves nothing.
    pub fn panic_within(&self, age: Duration) -> Option<String> {
        let (message, at) = self.last_panic.lock().clone()?;
        (at.elapsed() <= age).then_some(message)
    }

    /// Whether its last line says that it has shut down. This alone proves nothing either.
    pub fn tells_of_halt(&self) -> bool {
        HALT_MARKERS
            .iter()
            .any(|it| self.last_line.lock().ends_with(it))
    }

    /// The same for a reset.
    pub fn tells_of_reset(&self) -> bool {
        RESET_MARKERS
            .iter()
            .any(|it| self.last_line.lock().ends_with(it))
    }

    /// Whether the guest has printed anything at all.
    pub fn has_spoken(&self) -> bool {
        self.has_spoken.load(Ordering::Relaxed)
    }

    /// Whether the VMM has gone and all that it wrote has been passed on.
    pub fn is_drained(&self) -> bool {
        self.pump.is_finished()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_joined_across_reads_and_bounded() {
        let (mut lines, mut seen) = (Lines::default(), Vec::new());
        for bytes in [&b"on"[..], b"e\r\n", &[b'x'; 10_000], b"\nunfinished"] {
            lines.feed(bytes, |line| seen.push(line.to_owned()));
        }
        assert_eq!(seen, ["one".to_owned(), "x".repeat(MAX_LINE_BYTES)]);
    }

    #[test]
    fn a_panic_is_noticed_even_when_the_reader_has_gone() {
        let (ours, mut guest) = io::pipe().unwrap();
        let (_, closed) = io::pipe().unwrap();
        let console =
            Console::start(std::os::fd::OwnedFd::from(ours).into(), Box::new(closed)).unwrap();
        guest
            .write_all(b"hello\r\n[ 1.5] Kernel panic - not syncing: No init\r\n")
            .unwrap();
        drop(guest);
        while !console.is_drained() {
            thread::yield_now();
        }
        assert_eq!(
            console.panic_within(Duration::MAX).as_deref(),
            Some("No init")
        );
    }
}
