//! Statuses in Prometheus' text format. The figures already exist and are read once for a scrape,
//! so a client library's registry would only be a second copy.

use std::fmt::{self, Display, Write};

use bellows_api::{BlockStatus, FaultLatency, HostStatus, Labels, State, VmStatus};
use bellows_policy::Rung;
use serde::Serialize;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const STATES: [State; 5] = [
    State::Starting,
    State::Running,
    State::Paused,
    State::Stopped,
    State::Failed,
];
const RUNGS: [Rung; 3] = [Rung::Within, Rung::Ballooning, Rung::Spilling];

/// A status field, and the metric of the same name.
struct Field<T> {
    kind: &'static str,
    name: &'static str,
    help: &'static str,
    read: fn(&T) -> Option<f64>,
}

macro_rules! fields {
    ($($kind:ident $name:ident $help:literal)*) => {
        &[$(Field {
            kind: stringify!($kind),
            name: stringify!($name),
            help: $help,
            read: |status| status.$name.figure(),
        }),*]
    };
}

const HOST: &[Field<HostStatus>] = fields! {
    gauge dram_bytes "DRAM that the daemon manages."
    gauge sold_bytes "The blocks' purchases."
    gauge reserved_bytes "DRAM set aside for the VMs' overhead, grace and kernel tables."
    gauge returning_bytes "DRAM still held by blocks whose purchase was lowered."
    gauge unallocated_bytes "DRAM that the implicit block owns."
    gauge available_bytes "DRAM for sale."
    gauge borrowed_bytes "What blocks use above their purchases."
    gauge used_bytes "What all blocks use."
    gauge reclaimed_bytes "DRAM that the automatic mode has taken back."
    gauge reserved_per_vm_bytes "DRAM set aside for each VM, at least."
    gauge vms "VMs, in any state."
    counter vm_failures "VMs that have failed under this daemon."
    gauge blocks "Blocks, besides the implicit one."
    counter ring_visits "Visits that the ring has made."
    counter ring_cpu_seconds "CPU time of the ring's visits."
};

const BLOCK: &[Field<BlockStatus>] = fields! {
    gauge dram_bytes "The purchase."
    gauge keep_unused_bytes "DRAM to keep free by compressing."
    gauge min_uncompressed_bytes "Recently used memory that stays uncompressed."
    gauge pages_per_visit "Pages compressed in one visit of the ring."
    gauge promotion_target_percent "The share of the purchase that may be promoted in a minute."
    gauge reclaimed_bytes "DRAM that the automatic mode has taken back."
    gauge used_bytes "What the block's VMs use together."
    gauge unused_bytes "The purchase and any grace, less what is used."
    gauge borrowed_bytes "What the block uses above its purchase."
    gauge grace_bytes "The grace, while it is lent."
    counter compressed_page_accesses "Faults on compressed pages."
    counter compressed_memory_faults "Times that compression was not enough."
    counter promoted_pages "Pages made uncompressed again."
    counter passed_over_pages "Pages that were expected not to compress, and not tried."
    counter offloaded_batches "Batches that went through the offload queue."
    counter offload_fallbacks "Batches that found the offload queue full."
    counter pager_cpu_seconds "CPU time of the block's pagers."
};

const VM: &[Field<VmStatus>] = fields! {
    gauge blocked "1 while the guest stands still for want of DRAM, a spill disk or a pager."
    gauge wrapped "1 if someone else started the VMM, through bellows wrap."
    gauge autostart "1 if it starts with the daemon."
    gauge suspended "1 while its memory is saved, and waits for a start."
    gauge uptime_seconds "Time since the VMM started."
    counter reboots "Reboots of the guest."
    gauge memory_bytes "Memory that the guest sees."
    gauge dram_bytes "The purchase of the VM's block."
    gauge grace_bytes "DRAM lent on top of the purchase."
    gauge used_bytes "Resident, compressed, shared, metadata and staging bytes together."
    gauge peak_used_bytes "The most that has been used."
    gauge resident_bytes "Uncompressed guest pages."
    gauge huge_bytes "The part of those that is on huge pages."
    gauge pinned_bytes "The part of the uncompressed pages that stays because a device holds it."
    gauge compressed_bytes "DRAM that compressed pages take."
    gauge compressed_original_bytes "The compressed pages' size uncompressed, without pages of zeros."
    gauge cold_original_bytes "The part of that which is in the cold tier."
    gauge zero_bytes "Pages of zeros that have left RAM, and take no DRAM."
    gauge snapshot_bytes "Memory that is still only in the snapshot from which the VM came."
    gauge shared_bytes "The VM's share of the DRAM that holds its snapshot's compressed pages."
    gauge fragmentation_bytes "The part of the compressed pages' DRAM that holds no payload."
    gauge metadata_bytes "Per-page tables."
    gauge staging_bytes "The pager's buffers."
    gauge overhead_bytes "The VM's share of the fixed cost of Bellows' processes."
    gauge vmm_overhead_bytes "The fixed cost of the VMM."
    gauge host_cache_bytes "The host's page cache of the VM's disks."
    gauge kernel_table_bytes "The most that the host's kernel takes in tables for the VM's memory."
    gauge reserved_bytes "DRAM set aside for the VM, beside its purchase."
    gauge spilled_bytes "Pages in the spill file."
    gauge peak_spilled_bytes "The most that has been spilled."
    gauge spill_quota_bytes "The most that may be spilled."
    gauge balloon_bytes "The balloon's size."
    gauge peak_balloon_bytes "The largest that the balloon has been."
    gauge balloon_target_bytes "The size asked of the balloon."
    gauge guest_available_bytes "Available memory, as the guest reports it."
    gauge guest_stall_percent "The share of time that the guest says it waits for memory."
    gauge agent_connected "1 while the guest's agent reports."
    counter compressed_page_accesses "Faults on compressed pages."
    counter compressed_memory_faults "Times that compression was not enough for the VM's block."
    counter promoted_pages "Pages made uncompressed again."
    counter compressed_wait_seconds "Time in which the VM waited for compressed pages."
    counter spill_wait_seconds "Time in which the VM waited for pages in the spill file."
    counter room_wait_seconds "Time in which the VM waited for other pages to leave RAM."
    counter other_wait_seconds "Time in which the VM waited for new or write-protected pages."
    gauge vmm_pid "The VMM's process ID."
    gauge pager_pid "The pager's process ID."
    counter pager_restarts "Restarts of the pager."
};

/// A field's value as a sample. An absent one has none.
trait Figure: Copy {
    fn figure(self) -> Option<f64>;
}

macro_rules! figures {
    ($($number:ty),*) => {
        $(impl Figure for $number {
            fn figure(self) -> Option<f64> {
                Some(self as f64)
            }
        })*
    };
}

figures!(u8, u32, u64, i64, f64);

impl Figure for bool {
    fn figure(self) -> Option<f64> {
        Some(self.into())
    }
}

impl<T: Figure> Figure for Option<T> {
    fn figure(self) -> Option<f64> {
        self?.figure()
    }
}

/// A status, and the labels that tell it from the others.
type Row<'a, T> = (String, &'a T);

pub fn render(host: &HostStatus, blocks: &[BlockStatus], vms: &[VmStatus]) -> String {
    let mut page = Page(String::new());
    page.host(host)
        .and_then(|()| page.blocks(blocks))
        .and_then(|()| page.vms(vms))
        .expect("a string takes any text");
    page.0
}

fn label(key: &str, value: &str) -> String {
    let value = value
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n");
    format!("{key}=\"{value}\"")
}

/// A label whose value is spelt as in JSON.
fn word_label(key: &str, value: impl Serialize) -> String {
    label(key, serde_json::json!(value).as_str().unwrap_or_default())
}

struct Page(String);

impl Page {
    fn host(&mut self, host: &HostStatus) -> fmt::Result {
        self.fields("host", HOST, &[(String::new(), host)])
    }

    fn blocks(&mut self, blocks: &[BlockStatus]) -> fmt::Result {
        let row = |block: &BlockStatus| label("block", &block.name);
        let rows: Vec<_> = blocks.iter().map(|it| (row(it), it)).collect();
        self.fields("block", BLOCK, &rows)?;
        self.one_of("block", "rung", &RUNGS, &rows, |block| block.rung)?;
        self.labels("block", &rows, |block| &block.labels)?;
        self.family("bellows_block_vms", "gauge", "VMs in the block.")?;
        rows.iter().try_for_each(|(labels, block)| {
            self.sample("bellows_block_vms", labels, block.vms.len())
        })
    }

    fn vms(&mut self, vms: &[VmStatus]) -> fmt::Result {
        let rows: Vec<_> = vms.iter().map(|vm| (label("vm", &vm.name), vm)).collect();
        let help = "Always 1; the labels describe the VM.";
        self.family("bellows_vm_info", "gauge", help)?;
        for (labels, vm) in &rows {
            let (block, vmm) = (word_label("block", &vm.block), word_label("vmm", vm.vmm));
            let tracking = word_label("tracking", vm.tracking);
            let labels = format!("{labels},{block},{vmm},{tracking}");
            self.sample("bellows_vm_info", &labels, 1)?;
        }
        self.labels("vm", &rows, |vm| &vm.labels)?;
        self.one_of("vm", "state", &STATES, &rows, |vm| vm.state)?;
        self.one_of("vm", "rung", &RUNGS, &rows, |vm| vm.rung)?;
        self.fields("vm", VM, &rows)?;

        let name = "bellows_vm_stalled_seconds_total";
        let help = "Time that faults have waited for the pager, summed over threads.";
        self.family(name, "counter", help)?;
        for (labels, vm) in &rows {
            self.sample(name, labels, seconds(&vm.fault_latency))?;
        }
        let name = "bellows_vm_fault_latency_seconds";
        let help = "Time from reading a fault to answering it.";
        self.family(name, "histogram", help)?;
        rows.iter()
            .try_for_each(|(labels, vm)| self.histogram(name, labels, &vm.fault_latency))
    }

    fn fields<T>(&mut self, scope: &str, fields: &[Field<T>], rows: &[Row<T>]) -> fmt::Result {
        for field in fields {
            let is_counter = field.kind == "counter";
            let suffix = if is_counter { "_total" } else { "" };
            let name = format!("bellows_{scope}_{}{suffix}", field.name);
            self.family(&name, field.kind, field.help)?;
            for (labels, status) in rows {
                if let Some(value) = (field.read)(status) {
                    self.sample(&name, labels, value)?;
                }
            }
        }
        Ok(())
    }

    /// A series for each label. A key is a value here, as not every key is a name to Prometheus.
    fn labels<T>(&mut self, scope: &str, rows: &[Row<T>], read: fn(&T) -> &Labels) -> fmt::Result {
        let name = format!("bellows_{scope}_labels");
        self.family(&name, "gauge", "Always 1; a series for each label.")?;
        for (owner, status) in rows {
            for (key, value) in read(status).iter() {
                let (key, value) = (label("key", key), label("value", value));
                self.sample(&name, &format!("{owner},{key},{value}"), 1)?;
            }
        }
        Ok(())
    }

    /// An enum, as one series for each of its values.
    fn one_of<T, E: PartialEq + Serialize>(
        &mut self,
        scope: &str,
        field: &str,
        values: &[E],
        rows: &[Row<T>],
        read: fn(&T) -> E,
    ) -> fmt::Result {
        let name = format!("bellows_{scope}_{field}");
        let help = format!("1 for the present {field}, and 0 for the others.");
        self.family(&name, "gauge", &help)?;
        for value in values {
            let which = word_label(field, value);
            for (labels, status) in rows {
                let is_it = u8::from(read(status) == *value);
                self.sample(&name, &format!("{labels},{which}"), is_it)?;
            }
        }
        Ok(())
    }

    fn histogram(&mut self, name: &str, labels: &str, latency: &FaultLatency) -> fmt::Result {
        let mut count = 0;
        for (index, faults) in latency.buckets.iter().enumerate() {
            count += faults;
            let bound = if index + 1 == latency.buckets.len() {
                "+Inf".to_owned()
            } else {
                (f64::from(1u32 << index) / 1e6).to_string()
            };
            writeln!(self.0, "{name}_bucket{{{labels},le=\"{bound}\"}} {count}")?;
        }
        self.sample(&format!("{name}_sum"), labels, seconds(latency))?;
        self.sample(&format!("{name}_count"), labels, count)
    }

    fn family(&mut self, name: &str, kind: &str, help: &str) -> fmt::Result {
        writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}")
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) -> fmt::Result {
        if labels.is_empty() {
            writeln!(self.0, "{name} {value}")
        } else {
            writeln!(self.0, "{name}{{{labels}}} {value}")
        }
    }
}

fn seconds(latency: &FaultLatency) -> f64 {
    latency.total_ns as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page_of(vm: VmStatus) -> String {
        render(&HostStatus::default(), &[], &[vm])
    }

    #[test]
    fn every_status_field_has_a_metric() {
        // Names and enums that are labels, and free text.
        let words = [
            "name",
            "block",
            "vmm",
            "tracking",
            "reason",
            "balloon_reason",
            "cgroup",
            "cgroup_reason",
            "pager_death",
            "handed_to",
        ];
        let page = page_of(VmStatus::default());
        for (scope, schema) in [
            ("host", <HostStatus as utoipa::PartialSchema>::schema()),
            ("block", <BlockStatus as utoipa::PartialSchema>::schema()),
            ("vm", <VmStatus as utoipa::PartialSchema>::schema()),
        ] {
            let schema = serde_json::json!(schema);
            for field in schema["properties"].as_object().unwrap().keys() {
                let has =
                    |suffix| page.contains(&format!("# TYPE bellows_{scope}_{field}{suffix} "));
                assert!(
                    words.contains(&field.as_str())
                        || ["", "_total", "_seconds"].into_iter().any(has),
                    "{scope}'s {field} has no metric"
                );
            }
        }
    }

    #[test]
    fn the_histogram_is_cumulative_and_in_seconds() {
        let mut vm = VmStatus {
            name: "a".into(),
            state: State::Paused,
            ..VmStatus::default()
        };
        (
            vm.fault_latency.buckets[0],
            vm.fault_latency.buckets[3],
            vm.fault_latency.buckets[23],
        ) = (1, 2, 4);
        vm.fault_latency.total_ns = 1_500_000_000;
        let page = page_of(vm);
        for line in [
            r#"bellows_vm_fault_latency_seconds_bucket{vm="a",le="0.000004"} 1"#,
            r#"bellows_vm_fault_latency_seconds_bucket{vm="a",le="0.000008"} 3"#,
            r#"bellows_vm_fault_latency_seconds_bucket{vm="a",le="+Inf"} 7"#,
            r#"bellows_vm_fault_latency_seconds_count{vm="a"} 7"#,
            r#"bellows_vm_stalled_seconds_total{vm="a"} 1.5"#,
            r#"bellows_vm_state{vm="a",state="paused"} 1"#,
            r#"bellows_vm_state{vm="a",state="running"} 0"#,
        ] {
            assert!(page.lines().any(|found| found == line), "{line}");
        }
        assert!(!page.contains("bellows_vm_guest_available_bytes{"));
    }

    #[test]
    fn a_label_stays_text() {
        assert_eq!(label("vm", "a\"} 1\nb\\"), r#"vm="a\"} 1\nb\\""#);
    }
}
