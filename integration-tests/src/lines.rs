//! The lines of a pipe, read with a timeout.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

pub(crate) struct Lines {
    incoming: Receiver<String>,
    pub seen: Vec<String>,
}

impl Lines {
    pub fn follow(pipe: impl Read + Send + 'static) -> Self {
        let (sender, incoming) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                let _ = sender.send(String::from_utf8_lossy(&line).trim_end().to_owned());
            }
        });
        let seen = Vec::new();
        Self { incoming, seen }
    }

    pub fn next(&mut self, patience: Duration) -> Option<String> {
        let line = self.incoming.recv_timeout(patience).ok()?;
        self.seen.push(line.clone());
        Some(line)
    }

    /// Takes lines until the pipe closes, or is silent for `patience`.
    pub fn drain(&mut self, patience: Duration) {
        while self.next(patience).is_some() {}
    }
}
