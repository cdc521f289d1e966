//! The surface of a command line, read from clap's help.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::surface::Surface;
use crate::programs::output;

/// Every command of `bellows`, with its arguments, flags, variables, values and defaults.
pub fn command_line(bellows: &Path) -> Result<Surface> {
    let ask = |words: &[&str]| output(Command::new(bellows).env_clear().args(words));
    // Only the completions name the commands that help hides.
    let completions = ask(&["completions", "bash"])?;
    let mut pending: BTreeSet<String> = (completions.lines())
        .filter_map(|line| line.trim().strip_prefix("bellows,")?.strip_suffix(')'))
        .map(|name| format!("bellows {name}"))
        .chain(["bellows".to_owned()])
        .collect();
    let mut surface = Surface::default();
    while let Some(command) = pending.pop_first() {
        if !command.ends_with(" help") {
            let words: Vec<_> = command.split(' ').skip(1).chain(["--help"]).collect();
            pending.extend(read(&mut surface, &command, &ask(&words)?));
        }
    }
    Ok(surface)
}

/// Adds one page of help, and returns the commands that it lists.
fn read(surface: &mut Surface, command: &str, help: &str) -> Vec<String> {
    surface.offer(command, "");
    let (mut commands, mut heading, mut argument) = (Vec::new(), "", String::new());
    let mut position = 0;
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        let text = line.trim_start();
        // Two spaces part a name from its description.
        let head = text.split("  ").next().unwrap_or(text);
        match line.len() - text.len() {
            0 => {
                heading = text;
                if let Some(usage) = text.strip_prefix("Usage: ") {
                    read_usage(surface, command, usage);
                }
                continue;
            }
            2 if heading == "Commands:" => {
                commands.push(format!("{command} {head}"));
                continue;
            }
            2 if heading == "Arguments:" => {
                position += 1;
                argument = format!("{command} argument {position}");
                if head.starts_with('<') {
                    surface.demand(command, format!("argument {position}"));
                }
                offer(surface, &argument, head, "");
            }
            2 | 6 if head.starts_with('-') => {
                let (short, long) = head.split_once(", ").unwrap_or(("", head));
                let (flag, value) = long.split_once(' ').unwrap_or((long, ""));
                argument = format!("{command} {flag}");
                let takes = match value.chars().next() {
                    None => "a switch",
                    Some('[') => "a flag that may have a value",
                    Some(_) => "a flag with a value",
                };
                offer(surface, &argument, value, takes);
                if !short.is_empty() {
                    surface.offer(format!("{command} {short}"), flag);
                }
            }
            _ => {}
        }
        read_details(surface, &argument, text);
    }
    commands
}

/// A flag in the usage is required. Of a group, `<--a <A>|--b>`, any one will do, so it may grow.
fn read_usage(surface: &mut Surface, command: &str, usage: &str) {
    for group in 1..=usage.matches("<--").count() {
        surface.demand(command, format!("one flag of group {group}"));
    }
    for (at, _) in usage.match_indices("--") {
        let (before, rest) = usage.split_at(at);
        let flag = rest.split([' ', '|', '>']).next().unwrap_or(rest);
        match before.ends_with(['<', '|']) {
            true => surface.offer(format!("{command} {flag} for its group"), ""),
            false => surface.demand(command, flag),
        }
    }
}

fn offer(surface: &mut Surface, argument: &str, placeholder: &str, shape: &str) {
    surface.offer(argument, shape);
    if placeholder.ends_with("...") {
        surface.offer(format!("{argument} repeated"), "");
    }
}

fn read_details(surface: &mut Surface, argument: &str, text: &str) {
    let bracket = |name| Some(text.split_once(&format!("[{name}: "))?.1.split_once(']')?.0);
    for name in ["env", "default"] {
        if let Some(value) = bracket(name) {
            surface.offer(format!("{argument} {name}"), value);
        }
    }
    let listed = (text.strip_prefix("- ")).and_then(|rest| rest.split(':').next());
    let values = bracket("possible values").or(listed);
    for value in values.into_iter().flat_map(|list| list.split(", ")) {
        surface.offer(format!("{argument} value {value}"), "");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELP: &str = "Runs one

Usage: b run [OPTIONS] --dram <SIZE> <--a <A>|--b> [NAME]...

Commands:
  now  At once

Arguments:
  [NAME]...  Its name

Options:
      --dram <SIZE>  What it buys [env: DRAM=]
      --log <KIND>   How [default: text] [possible values: text, json]
  -q, --quiet        Say less
      --vmm <VMM>
          Possible values:
          - auto: The best
          - qemu: QEMU

          [default: auto]
";

    fn breaks(from: &str, to: &str) -> String {
        assert!(HELP.contains(from), "{from}");
        let [was, is] = [HELP, &HELP.replace(from, to)].map(|help| {
            let mut surface = Surface::default();
            assert_eq!(read(&mut surface, "run", help), ["run now"]);
            surface
        });
        was.breaks(&is).join("\n")
    }

    #[test]
    fn what_would_break_a_script_is_found() {
        for (from, to, found) in [
            ("--log", "--logs", "gone: run --log"),
            ("-q,", "   ", "gone: run -q"),
            ("--quiet", "--quiet <N>", "changed: run --quiet"),
            ("DRAM=", "RAM=", "changed: run --dram env"),
            (", json", "", "gone: run --log value json"),
            ("- qemu", "- kvm", "gone: run --vmm value qemu"),
            (": text]", ": json]", "changed: run --log default"),
            (": auto]", ": qemu]", "changed: run --vmm default"),
            ("[OPTIONS]", "--log <KIND>", "required: run: --log"),
            ("|--b", "|--c", "gone: run --b for its group"),
            ("<--a <A>|--b>", "--a <A>", "required: run: --a"),
            (
                "[OPTIONS]",
                "<--c|--d>",
                "required: run: one flag of group 2",
            ),
            ("[NAME]", "<NAME>", "required: run: argument 1"),
            ("...", "", "gone: run argument 1 repeated"),
        ] {
            assert!(breaks(from, to).contains(found), "{}", breaks(from, to));
        }
    }

    #[test]
    fn additions_and_prose_are_free() {
        for (from, to) in [
            ("What it buys", "Its DRAM"),
            ("SIZE", "BYTES"),
            ("[OPTIONS] --dram <SIZE>", "[OPTIONS]"),
            (", json", ", xml, json"),
            ("|--b", "|--b|--c <C>"),
            ("Options:", "Options:\n      --new  More"),
        ] {
            assert_eq!(breaks(from, to), "");
        }
    }
}
