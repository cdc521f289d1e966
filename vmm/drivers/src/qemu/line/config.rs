//! The files of `-readconfig`.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use crate::findings::Findings;
use crate::options::Options;

/// Far more than any stack writes.
const MAX_BYTES: u64 = 1 << 20;
/// QEMU takes the rest of a longer line for a line of its own.
const MAX_LINE_BYTES: usize = 1023;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A `[group "id"]` and the keys below it.
pub struct Section {
    pub group: String,
    pub options: Options,
    /// The indices of its lines, from the heading to the last key.
    pub lines: Range<usize>,
    /// The heading, and where it is.
    pub shown: String,
}

#[derive(Default)]
pub struct Config {
    /// Each with its line break.
    pub lines: Vec<Vec<u8>>,
    pub sections: Vec<Section>,
}

/// Why a line cannot be read, and the fix.
type Fault = (&'static str, &'static str);

impl Config {
    /// Reads the file once, so it may be a pipe.
    pub fn read(path: &Path, findings: &mut Findings) -> Self {
        let (subject, mut text) = (format!("-readconfig {}", path.display()), Vec::new());
        let read = File::open(path).and_then(|it| it.take(MAX_BYTES + 1).read_to_end(&mut text));
        let (why, fix) = match read {
            Err(error) => (format!("cannot be read: {error}"), "check the path"),
            Ok(length) if length as u64 > MAX_BYTES => {
                ("is longer than 1 MiB".into(), "check the path")
            }
            Ok(_) if text.contains(&0) => ("is not plain text".into(), "save it as UTF-8"),
            Ok(_) => return Self::parse(&text, path, findings),
        };
        findings.refuse(subject, why, fix);
        Self::default()
    }

    /// Each kind of fault is refused once, where it first occurs. The rest is read all the same.
    fn parse(text: &[u8], path: &Path, findings: &mut Findings) -> Self {
        let (mut config, mut faults) = (Self::default(), Vec::new());
        for (index, line) in text.split_inclusive(|&byte| byte == b'\n').enumerate() {
            let place = format!("{}:{}", path.display(), index + 1);
            if let Err(fault @ (why, fix)) = config.add(line, &place) {
                let meant = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
                let _ = config.add(meant.trim_ascii(), &place);
                if !faults.contains(&fault) {
                    faults.push(fault);
                    findings.refuse(place, why, fix);
                }
            }
            config.lines.push(line.to_vec());
        }
        config
    }

    fn add(&mut self, line: &[u8], place: &str) -> Result<(), Fault> {
        let index = self.lines.len();
        match line {
            _ if line.trim_ascii_end().contains(&b'\r') => {
                return Err((
                    "has carriage returns, at which QEMU does not end a line",
                    "save the file with line feeds",
                ));
            }
            _ if line.strip_suffix(b"\n").unwrap_or(line).len() > MAX_LINE_BYTES => {
                return Err(("is too long for QEMU", "shorten it"));
            }
            [b'\n' | b'#', ..] => {}
            _ if line.starts_with(BYTE_ORDER_MARK) => {
                return Err((
                    "starts with a byte order mark, which QEMU rejects",
                    "save the file without one",
                ));
            }
            [b'[', heading @ ..] => {
                let (group, id) = split_heading(heading);
                let mut options = Options::default();
                id.into_iter().for_each(|id| options.push("id", id));
                self.sections.push(Section {
                    group: String::from_utf8_lossy(group).into_owned(),
                    options,
                    lines: index..index + 1,
                    shown: format!("{} at {place}", String::from_utf8_lossy(line).trim_end()),
                });
            }
            _ => {
                let (key, value) = split_pair(line)?;
                let section = (self.sections.last_mut())
                    .ok_or(("comes before any [group]", "put a heading above it"))?;
                section.options.push(&String::from_utf8_lossy(key), value);
                section.lines.end = index + 1;
            }
        }
        Ok(())
    }
}

fn until(text: &[u8], end: u8) -> &[u8] {
    text.split(|&byte| byte == end).next().unwrap_or_default()
}

/// The first word, and what follows the space after it.
fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    let end = text.iter().position(u8::is_ascii_whitespace);
    let (word, rest) = text.split_at(end.unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}

fn split_heading(heading: &[u8]) -> (&[u8], Option<&[u8]>) {
    match split_word(heading) {
        (group, [b'"', id @ ..]) => (group, Some(until(id, b'"'))),
        _ => (until(heading, b']'), None),
    }
}

fn split_pair(line: &[u8]) -> Result<(&[u8], &[u8]), Fault> {
    const FORM: &str = "write key = \"value\", with the spaces and the double quotes";
    match split_word(line) {
        ([], _) => Err((
            "is blank but not empty, which QEMU rejects",
            "remove its spaces or its carriage return",
        )),
        ([b'#' | b'[', ..], _) => Err((
            "is an indented comment or heading, which QEMU rejects",
            "start it in the first column",
        )),
        (key, [b'=', value @ ..]) => match value.trim_ascii_start() {
            [] => Ok((key, b"")),
            [b'"', value @ ..] => Ok((key, until(value, b'"'))),
            _ => Err(("has a value that QEMU would read as empty", FORM)),
        },
        _ => Err(("is not a heading, a comment or a key", FORM)),
    }
}
