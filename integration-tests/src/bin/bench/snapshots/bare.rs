//! The pause and the first reply in a bare guest at 3:1, and in one of ten times its size.

use std::fs;

use anyhow::{Result, ensure};
use bellows_integration_tests::{Daemon, Guest, MIB, Tenant, Vm, mib, scratch};
use bellows_workload::{Event, Record};
use serde_json::json;

use super::files::size_in_mib;
use super::requests;
use super::table::{MAX_PAUSE_MS, Table};
use crate::rig::Bench;
use crate::stats::Sample;

const NAME: &str = "bare";
const ROUNDS: usize = 5;
/// A time that grows by no more than this, for ten times the size, is flat.
const FLAT: f64 = 1.5;

pub fn run(bench: &Bench, table: &mut Table) -> Result<()> {
    let (daemon, mut replies) = (bench.daemon()?, Vec::new());
    let sizes = match bench.is_quick {
        true => [(96, 3), (960, 6)],
        false => [(512, 6), (5120, 25)],
    };
    for (memory, seconds) in sizes {
        let [pauses, reply] = measure(&daemon, memory * MIB, seconds)?;
        let measure = format!("The pause of a bare guest of {memory} MiB, ms");
        table.bound(&measure, &pauses, MAX_PAUSE_MS);
        replies.push(reply);
    }
    let measure = "The larger one's first reply, against the smaller's, ms";
    table.compare(measure, [&replies[1], &replies[0]], FLAT);
    daemon.finish()
}

/// The guest works for `seconds`. Returns its pauses, and the times to its first reply.
fn measure(daemon: &Daemon, memory: u64, seconds: u32) -> Result<[Sample; 2]> {
    // It is as full as the Redis guest.
    let (held, hot) = (memory / MIB * 4 / 5, memory / MIB / 32);
    let steps = format!(
        "bellows.balloon=off fill:size={held}M wait \
         run:access=skewed,hot={hot}M,writes=10,seconds={seconds} wait wait verify"
    );
    let request = json!({"name": NAME, "memory": memory, "dram": memory / 3 / MIB * MIB});
    let mut vm = daemon.boot_bare(request, &steps)?;
    let folder = scratch()?;
    let [draft, working, waiting] =
        ["draft", "working", "waiting"].map(|it| folder.path().join(it));
    let [mut times, mut pauses, mut replies] = <[Sample; 3]>::default();

    vm.send("")?;
    vm.await_event(Event::Progress)?;
    for _ in 0..ROUNDS {
        let [time, pause] = requests::snapshot(daemon, NAME, &draft)?;
        if !is_at_work(daemon)? {
            break;
        }
        fs::rename(&draft, &working)?;
        times.push(time);
        pauses.push(pause);
    }
    ensure!(working.exists(), "a snapshot took over {seconds} s");
    vm.await_event(Event::Waiting)?;
    requests::snapshot(daemon, NAME, &waiting)?;
    requests::delete(daemon, NAME)?;
    let (size, count) = (size_in_mib(&working)?, times.0.len());
    println!(
        "{} at work: {count} snapshots of {size:.0} MiB in {times:.0} ms",
        mib(memory)
    );

    for _ in 0..ROUNDS {
        let restored =
            requests::restore(daemon, (NAME, Guest::Bare), &waiting, Vm::<Tenant>::advance)?;
        replies.push(restored.reply_ms);
        requests::delete(daemon, NAME)?;
    }
    let mut vm = requests::restore(daemon, (NAME, Guest::Bare), &working, |_| Ok(()))?.vm;
    vm.await_event(Event::Waiting)?;
    vm.advance()?;
    vm.finish_workload()?;
    println!("Every page is intact after a restore");
    requests::delete(daemon, NAME)?;
    Ok([pauses, replies])
}

fn is_at_work(daemon: &Daemon) -> Result<bool> {
    let log = daemon.api().text(&format!("/v1/vms/{NAME}/log"))?;
    // The last line may be on its way.
    let lines = log.rsplit_once('\n').unwrap_or_default().0.lines();
    let last = lines.rev().find_map(Record::parse);
    Ok(last.is_some_and(|record| record.event == Event::Progress))
}
