//! Turns a VM's successive statuses into shares of its time.

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::cli::view::Vm;

/// Where the time went, in percent of it. No instant is in two of the host's causes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(super) struct Shares {
    pub seconds: f64,
    pub faults_per_second: f64,
    pub blocked_percent: f64,
    pub room_percent: f64,
    pub spill_percent: f64,
    pub compressed_percent: f64,
    pub other_percent: f64,
    /// Faults of a pager that does not count causes.
    pub unattributed_percent: f64,
    /// By someone's wish, and so not for memory.
    pub paused_percent: f64,
    /// The guest's own claim. It may overlap the others.
    pub guest_stall_percent: Option<f64>,
}

pub(super) struct Measurement {
    pub last: Vm,
    seconds: f64,
    faults: u64,
    blocked: f64,
    paused: f64,
    /// For room, spilled pages, compressed pages and others.
    waits: [f64; 4],
    in_faults: f64,
    stalls: Vec<u8>,
}

fn waits(vm: &Vm) -> [f64; 4] {
    [
        vm.room_wait_seconds,
        vm.spill_wait_seconds,
        vm.compressed_wait_seconds,
        vm.other_wait_seconds,
    ]
}

fn expect_alive(vm: &Vm) -> Result<()> {
    ensure!(
        vm.is_alive(),
        "only a VM that runs or is paused can be measured; {}",
        vm.headline()
    );
    Ok(())
}

impl Measurement {
    pub(super) fn from(first: Vm) -> Result<Self> {
        expect_alive(&first)?;
        Ok(Self {
            last: first,
            seconds: 0.0,
            faults: 0,
            blocked: 0.0,
            paused: 0.0,
            waits: [0.0; 4],
            in_faults: 0.0,
            stalls: Vec::new(),
        })
    }

    pub(super) fn add(&mut self, now: Vm) -> Result<()> {
        expect_alive(&now)?;
        let last = &self.last;
        let (seconds, faults) = (now.uptime_seconds - last.uptime_seconds, now.faults());
        ensure!(
            seconds >= 0.0 && faults >= last.faults() && now.vmm_pid == last.vmm_pid,
            "{:?} or its daemon was started anew meanwhile; ask again",
            now.name
        );
        self.seconds += seconds;
        self.faults += faults - last.faults();
        self.stalls.extend(now.guest_stall_percent);
        if now.blocked {
            // Its held faults count as waiting too.
            self.blocked += seconds;
        } else {
            if now.state == "paused" {
                self.paused += seconds;
            }
            for ((total, now), last) in self.waits.iter_mut().zip(waits(&now)).zip(waits(last)) {
                *total += (now - last).max(0.0);
            }
            let nanos = (now.fault_latency.total_ns).saturating_sub(last.fault_latency.total_ns);
            self.in_faults += nanos as f64 / 1e9;
        }
        self.last = now;
        Ok(())
    }

    pub(super) fn shares(&self) -> Result<Shares> {
        let (seconds, name) = (self.seconds, &self.last.name);
        ensure!(seconds > 0.0, "the status of {name:?} is not being updated");
        let counts_causes = waits(&self.last) != [0.0; 4];
        let unattributed = if counts_causes { 0.0 } else { self.in_faults };
        // Counters are a moment older than the clock, and those of a VM's several parts are summed.
        let waited = self.waits.iter().sum::<f64>() + unattributed;
        let scale = ((seconds - self.blocked) / waited).min(1.0);
        let percent = |part: f64| 100.0 * part / seconds;
        let [room, spill, compressed, other] = self.waits.map(|wait| percent(wait * scale));
        let stalled: f64 = self.stalls.iter().copied().map(f64::from).sum();
        Ok(Shares {
            seconds,
            faults_per_second: self.faults as f64 / seconds,
            blocked_percent: percent(self.blocked),
            room_percent: room,
            spill_percent: spill,
            compressed_percent: compressed,
            other_percent: other,
            unattributed_percent: percent(unattributed * scale),
            paused_percent: percent(self.paused),
            guest_stall_percent: (!self.stalls.is_empty())
                .then(|| stalled / self.stalls.len() as f64),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Statuses a second apart, each with these fields.
    fn measure(statuses: Value) -> Result<Shares> {
        let mut vms = (statuses.as_array().unwrap().iter().zip(0..)).map(|(fields, second)| {
            let mut vm = json!({"name": "a", "state": "running", "uptime_seconds": second});
            (vm.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
            serde_json::from_value::<Vm>(vm).unwrap()
        });
        let mut measurement = Measurement::from(vms.next().unwrap())?;
        vms.try_for_each(|vm| measurement.add(vm))?;
        measurement.shares()
    }

    #[test]
    fn only_what_happened_meanwhile_counts_and_blocked_time_once() {
        let shares = measure(json!([
            {"room_wait_seconds": 70, "spill_wait_seconds": 5},
            {"room_wait_seconds": 70, "spill_wait_seconds": 5.5, "guest_stall_percent": 10},
            {"room_wait_seconds": 71, "spill_wait_seconds": 5.5, "guest_stall_percent": 30,
             "blocked": true, "state": "paused", "fault_latency": {"buckets": [2, 6]}},
        ]));
        let expected = Shares {
            seconds: 2.0,
            faults_per_second: 4.0,
            blocked_percent: 50.0,
            spill_percent: 25.0,
            guest_stall_percent: Some(20.0),
            ..Shares::default()
        };
        assert_eq!(shares.unwrap(), expected);
    }

    #[test]
    fn an_older_pagers_time_has_no_cause_and_no_more_than_the_whole() {
        let shares = measure(json!([{}, {"fault_latency": {"total_ns": 4_000_000_000_u64}}]));
        assert_eq!(shares.unwrap().unattributed_percent, 100.0);
    }

    #[test]
    fn what_cannot_be_measured_is_said() {
        for (statuses, cause) in [
            (json!([{}, {"state": "failed", "reason": "x"}]), "failed: x"),
            (json!([{"vmm_pid": 7}, {"vmm_pid": 8}]), "started anew"),
            (json!([{}, {"uptime_seconds": 0}]), "not being updated"),
        ] {
            let error = measure(statuses).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
