//! A list of the host's cores, such as `2,4-7`.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde::Deserialize;

/// Cores that this process may run on.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Cores(pub(crate) CpuSet);

impl FromStr for Cores {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut set = CpuSet::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let [first, last] = [first, last].map(|number| number.trim().parse::<usize>().ok());
            let (first, last) = (first.zip(last).filter(|(first, last)| first <= last))
                .with_context(|| format!("{text:?} is not a list of cores such as \"2,4-7\""))?;
            for core in first..=last {
                let known = set.set(core).is_ok() && is_usable(core);
                ensure!(known, "this process has no core {core} to use");
            }
        }
        Ok(Self(set))
    }
}

impl TryFrom<String> for Cores {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// Our own affinity does not tell, since the operator may keep us off the cores that are named.
fn is_usable(core: usize) -> bool {
    let (this_thread, mut alone) = (Pid::from_raw(0), CpuSet::new());
    let tried = sched_getaffinity(this_thread).and_then(|before| {
        alone.set(core)?;
        sched_setaffinity(this_thread, &alone)?;
        sched_setaffinity(this_thread, &before)
    });
    tried.is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_names_cores_that_exist() {
        let core = nix::sched::sched_getcpu().unwrap();
        let Cores(set) = format!("{core}, {core}-{core}").parse().unwrap();
        let members = (0..CpuSet::count()).filter(|&other| set.is_set(other) == Ok(true));
        assert_eq!(members.collect::<Vec<_>>(), [core]);
        for (text, cause) in [
            ("", "not a list"),
            ("3-1", "not a list"),
            ("-1", "not a list"),
            ("1023", "no core 1023"),
            ("99999", "no core 99999"),
        ] {
            let error = text.parse::<Cores>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
