//! Picks the workload's words out of a command line that may also be meant for Linux.

use crate::power::crash;

/// The balloon's driver.
#[derive(Debug, PartialEq)]
pub enum Driver {
    Off,
    Honest,
    Lying,
}

pub struct Cmdline<'a>(&'a str);

impl<'a> Cmdline<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(text)
    }

    pub fn balloon(&self) -> Driver {
        let values = self
            .words()
            .filter_map(|word| word.strip_prefix("bellows.balloon="));
        match values.last() {
            None | Some("on") => Driver::Honest,
            Some("off") => Driver::Off,
            Some("lie") => Driver::Lying,
            Some(other) => crash(format_args!(
                "bellows.balloon takes on, off or lie, not {other:?}"
            )),
        }
    }

    pub fn workload(&self) -> impl Iterator<Item = &'a str> + Clone + use<'a> {
        self.words().filter(|word| !is_for_linux(word))
    }

    fn words(&self) -> impl Iterator<Item = &'a str> + Clone + use<'a> {
        self.0
            .split(|c: char| c.is_ascii_whitespace() || c == '"')
            .filter(|word| !word.is_empty())
    }
}

fn is_for_linux(word: &str) -> bool {
    match word.split_once('=') {
        Some((name, _)) => !name.contains(':') && !name.starts_with('-'),
        None => matches!(word, "quiet" | "bellows-workload"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn linux_parameters_are_skipped_and_misspelled_steps_are_not() {
        let cmdline = Cmdline::new(
            "quiet virtio_mmio.device=4K@0xd0000000:5 bellows.balloon=off \
             bellows.run=\"bellows-workload --seed=2 fill:size=4K verfy\"",
        );
        assert_eq!(
            cmdline.workload().collect::<Vec<_>>(),
            ["--seed=2", "fill:size=4K", "verfy"]
        );
        assert_eq!(cmdline.balloon(), Driver::Off);
    }
}
