//! Standard output and error, whose readers may be gone.

use std::io::{self, Write};

pub fn print(text: &str) -> Result<(), String> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot print: {error}"))
        }
        _ => Ok(()),
    }
}

pub fn warn(text: &str) {
    // The agent outlives whatever reads its messages.
    let _ = writeln!(io::stderr(), "bellows-guest: {text}");
}
