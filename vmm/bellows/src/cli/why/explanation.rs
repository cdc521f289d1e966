//! Says what a measurement means, and what to do.

use bellows_api::{IMPLICIT_BLOCK, Size};
use serde::Serialize;

use super::measurement::Shares;
use crate::cli::view::{Block, Vm};

/// The slowdown that `advise` accepts by default.
const SLOW_PERCENT: f64 = 5.0;
/// Less would be printed as 0.0%.
const SHOWN_PERCENT: f64 = 0.05;
/// What `advise` takes a fault to cost beyond the pager's own time, which no counter sees.
const ROUND_TRIP_MICROS: f64 = bellows_policy::tuning::ROUND_TRIP.as_micros() as f64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Blocked,
    Paused,
    Slow,
    /// Only with what its faults are estimated to cost.
    ProbablySlow,
    NotSlow,
    /// The host does not slow it, but a balloon may, and the guest does not say.
    Unknown,
}

#[derive(Serialize)]
pub(super) struct Explanation {
    name: String,
    verdict: Verdict,
    reason: Option<String>,
    #[serde(flatten)]
    shares: Shares,
    balloon_bytes: u64,
    unknown: Vec<String>,
    advice: Vec<String>,
}

impl Shares {
    fn for_want_of_dram(&self) -> f64 {
        self.blocked_percent + self.room_percent + self.spill_percent + self.compressed_percent
    }

    fn on_the_host(&self) -> f64 {
        self.for_want_of_dram() + self.other_percent + self.unattributed_percent
    }

    fn round_trips(&self) -> f64 {
        let estimate = self.faults_per_second * ROUND_TRIP_MICROS / 1e4;
        estimate.min(100.0 - self.on_the_host()).max(0.0)
    }

    fn host_is_slow(&self) -> bool {
        self.on_the_host() + self.round_trips() >= SLOW_PERCENT
    }

    fn guest_stalls(&self) -> bool {
        self.guest_stall_percent >= Some(SLOW_PERCENT)
    }
}

impl Explanation {
    /// The VM of a `bellows run` has no block.
    pub(super) fn of(shares: &Shares, vm: &Vm, block: Option<&Block>) -> Self {
        let verdict = if vm.blocked {
            Verdict::Blocked
        } else if vm.state == "paused" {
            Verdict::Paused
        } else if shares.on_the_host() >= SLOW_PERCENT || shares.guest_stalls() {
            Verdict::Slow
        } else if shares.host_is_slow() {
            Verdict::ProbablySlow
        } else if vm.balloon_bytes > 0 && shares.guest_stall_percent.is_none() {
            Verdict::Unknown
        } else {
            Verdict::NotSlow
        };
        Self {
            name: vm.name.clone(),
            verdict,
            reason: vm.reason.clone(),
            shares: *shares,
            balloon_bytes: vm.balloon_bytes,
            unknown: unknown(shares, vm),
            advice: advice(verdict, shares, vm, block),
        }
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let (name, shares) = (&self.name, &self.shares);
        let verdict = match self.verdict {
            Verdict::Blocked => "stands still for memory",
            Verdict::Paused => "is paused, and not for memory",
            Verdict::Slow => "is slow for memory",
            Verdict::ProbablySlow => "is probably slow for memory",
            Verdict::NotSlow => "is not slow for memory",
            Verdict::Unknown => "hardly waits for the host, but its balloon may slow it",
        };
        let reason = (self.reason.as_ref()).map_or(String::new(), |reason| format!(" ({reason})"));
        let mut lines = vec![format!(
            "{name} {verdict}{reason}. In {:.0} s it waited for the host {:.1}% of the time.",
            shares.seconds,
            shares.on_the_host()
        )];
        let mut causes = [
            (shares.blocked_percent, "blocked"),
            (
                shares.room_percent,
                "waiting for room, while other pages left RAM",
            ),
            (shares.spill_percent, "waiting for the spill file"),
            (shares.compressed_percent, "waiting for compressed pages"),
            (
                shares.other_percent,
                "waiting for new or write-protected pages",
            ),
            (shares.unattributed_percent, "waiting for the pager"),
            (shares.paused_percent, "paused, which is not counted above"),
        ];
        causes.sort_by(|a, b| b.0.total_cmp(&a.0));
        let shown = causes.into_iter().filter(|it| it.0 >= SHOWN_PERCENT);
        lines.extend(shown.map(|(percent, cause)| format!("{percent:7.1}%  {cause}")));
        if let Some(percent) = shares.guest_stall_percent {
            let balloon = match self.balloon_bytes {
                0 => "with no balloon".to_owned(),
                bytes => format!("under a balloon of {}", Size(bytes)),
            };
            lines.push(format!(
                "The guest says that it stalled for memory {percent:.1}% of the time, {balloon}."
            ));
        }
        lines.extend(self.unknown.iter().map(|it| format!("Not measured: {it}")));
        lines.extend(self.advice.iter().map(|it| format!("To do: {it}")));
        lines
    }
}

fn unknown(shares: &Shares, vm: &Vm) -> Vec<String> {
    let mut unknown = Vec::new();
    if shares.round_trips() >= 1.0 {
        unknown.push(format!(
            "the way to the pager and back, for {:.0} faults a second. At {ROUND_TRIP_MICROS} µs \
             each, that is {:.0}% more.",
            shares.faults_per_second,
            shares.round_trips()
        ));
    }
    if shares.unattributed_percent > 0.0 {
        unknown.push("the causes, which an older daemon or pager does not count.".into());
    }
    if shares.guest_stall_percent.is_none() {
        let balloon = match vm.balloon_bytes {
            0 => String::new(),
            bytes => format!(" under a balloon of {}", Size(bytes)),
        };
        let lack = match vm.agent_connected {
            true => "its kernel has no /proc/pressure",
            false => "no agent reports from it",
        };
        unknown.push(format!("the guest's own stalls{balloon}, as {lack}."));
    }
    unknown
}

fn advice(verdict: Verdict, shares: &Shares, vm: &Vm, block: Option<&Block>) -> Vec<String> {
    let (name, more) = (&vm.name, more_dram(vm, block));
    let mut advice = Vec::new();
    match verdict {
        Verdict::Blocked => {
            advice.push(format!(
                "mend that. If it lacks DRAM or spill space, {more}"
            ));
        }
        Verdict::Paused if vm.wrapped => advice.push("resume it through its monitor.".into()),
        Verdict::Paused => advice.push(format!("`bellows resume {name}`.")),
        Verdict::NotSlow => advice.push(
            "nothing about its DRAM. If it is slow all the same, look at CPUs and disks.".into(),
        ),
        Verdict::Unknown => advice.push(format!(
            "run bellows-guest in the guest to learn more. To deflate the balloon, {more}"
        )),
        Verdict::Slow | Verdict::ProbablySlow => {
            if shares.host_is_slow() {
                advice.push(for_the_host(shares, vm, block));
            }
            if shares.guest_stalls() && vm.balloon_bytes == 0 {
                advice.push(
                    "if the guest's stalls go on with DRAM to spare, give it more memory.".into(),
                );
            }
            if shares.guest_stalls() && !shares.host_is_slow() && vm.balloon_bytes > 0 {
                advice.push(format!("to deflate the balloon, {more}"));
            }
        }
    }
    advice
}

fn for_the_host(shares: &Shares, vm: &Vm, block: Option<&Block>) -> String {
    let (dram, used) = block.map_or((vm.dram_bytes, vm.used_bytes), |block| {
        (block.dram_bytes, block.used_bytes)
    });
    let has_room = used < dram - dram / 10 && vm.balloon_bytes == 0;
    match block {
        _ if shares.other_percent > shares.for_want_of_dram() => {
            "ask again in a minute. It is mostly touching new pages, which passes.".into()
        }
        Some(block) if block.keep_unused_bytes > 0 || block.reclaimed_bytes > 0 => format!(
            "the host compresses it on purpose. Stop that with \
             `bellows block set {} --keep-unused 0 --promotion-target 0`.",
            block.name
        ),
        _ if has_room => format!(
            "ask again in a minute. {} of its DRAM is unused, so its pages are coming back.",
            Size(dram - used)
        ),
        _ => more_dram(vm, block),
    }
}

fn more_dram(vm: &Vm, block: Option<&Block>) -> String {
    let (name, dram) = (&vm.name, Size(vm.dram_bytes));
    match block {
        None => format!("run it with more --dram than its {dram}."),
        Some(block) if block.name == IMPLICIT_BLOCK => {
            "create it anew with --dram, or sell less: it has only what is unsold.".into()
        }
        Some(Block {
            name: block, vms, ..
        }) if vms.len() > 1 => format!(
            "raise the {dram} that it shares with other VMs: `bellows block set {block} --dram SIZE`."
        ),
        Some(Block { name: block, .. }) => {
            let set = if block == name { "set" } else { "block set" };
            format!(
                "raise its {dram} of DRAM with `bellows {set} {block} --dram SIZE`. \
                 `bellows advise {name}` estimates the size."
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// What is said of a VM that fills a block of its own, after `change`.
    fn said(change: impl FnOnce(&mut Shares, &mut Vm, &mut Block)) -> String {
        let mut vm = Vm {
            name: "web".into(),
            state: "running".into(),
            dram_bytes: 256 * MIB,
            ..Vm::default()
        };
        let mut block = Block {
            name: "web".into(),
            dram_bytes: 256 * MIB,
            used_bytes: 250 * MIB,
            vms: vec!["web".into()],
            ..Block::default()
        };
        let mut shares = Shares {
            seconds: 5.0,
            ..Shares::default()
        };
        change(&mut shares, &mut vm, &mut block);
        (Explanation::of(&shares, &vm, Some(&block)).lines()).join("\n")
    }

    #[track_caller]
    fn assert_has(text: &str, parts: &[&str]) {
        assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    }

    #[test]
    fn causes_come_largest_first_with_what_is_unknown_and_what_to_do() {
        let text = said(|shares, _, _| {
            (shares.compressed_percent, shares.spill_percent) = (20.0, 3.5);
            (shares.other_percent, shares.faults_per_second) = (0.01, 5000.0);
        });
        let expected = "\
web is slow for memory. In 5 s it waited for the host 23.5% of the time.
   20.0%  waiting for compressed pages
    3.5%  waiting for the spill file
Not measured: the way to the pager and back, for 5000 faults a second. At 40 µs each, that is 20% more.
Not measured: the guest's own stalls, as no agent reports from it.
To do: raise its 256 MiB of DRAM with `bellows set web --dram SIZE`. `bellows advise web` estimates the size.";
        assert_eq!(text, expected);
    }

    #[test]
    fn an_estimate_or_a_silent_guest_never_makes_a_firm_verdict() {
        assert_has(&said(|_, _, _| ()), &["is not slow", "nothing about"]);
        let text = said(|it, _, _| (it.compressed_percent, it.faults_per_second) = (2.0, 1000.0));
        assert_has(&text, &["is probably slow", "host 2.0%"]);
        let text = said(|_, vm, _| (vm.balloon_bytes, vm.agent_connected) = (MIB, true));
        assert_has(&text, &["balloon may slow it", "/proc/pressure"]);
    }

    #[test]
    fn a_guests_own_stalls_are_the_balloons_only_if_there_is_one() {
        for (balloon, advice) in [(MIB, "deflate the balloon, raise"), (0, "more memory")] {
            let text = said(|shares, vm, _| {
                (shares.guest_stall_percent, vm.balloon_bytes) = (Some(30.0), balloon);
            });
            assert_has(&text, &["is slow", "host 0.0%", "memory 30.0%", advice]);
        }
    }

    #[test]
    fn more_dram_is_advised_only_where_it_helps_and_in_a_way_that_works() {
        type Change = fn(&mut Shares, &mut Vm, &mut Block);
        let cases: [(Change, &str); 7] = [
            (
                |it, _, _| it.other_percent = 30.0,
                "new pages, which passes",
            ),
            (|_, _, it| it.reclaimed_bytes = MIB, "--promotion-target 0"),
            (
                |_, _, it| it.used_bytes = 156 * MIB,
                "100 MiB of its DRAM is unused",
            ),
            (
                |_, _, it| it.vms.push("db".into()),
                "`bellows block set web --dram",
            ),
            (|_, _, it| it.name = IMPLICIT_BLOCK.into(), "sell less"),
            (|_, it, _| it.blocked = true, "stands still for memory"),
            (
                |_, it, _| it.state = "paused".into(),
                "`bellows resume web`",
            ),
        ];
        for (change, advice) in cases {
            let text = said(|shares, vm, block| {
                shares.compressed_percent = 10.0;
                change(shares, vm, block);
            });
            assert_has(&text, &[advice]);
        }
    }
}
