//! Times the daemon's API with many blocks, and with many busy guests.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellows_integration_tests::{Daemon, Host, MIB, RESERVED_PER_VM, Vmm, mib, number};
use bellows_workload::Event;
use serde_json::{Value, json};

const BLOCK_COUNTS: [u64; 3] = [16, 1024, 16_384];
const BLOCK_DRAM: u64 = 32 << 10;
const ROUNDS: u64 = 2000;

const GUESTS: u64 = 32;
const GUEST_DRAM: u64 = 40 * MIB;
const LOAD_SECONDS: u64 = 20;
const PAUSE_BETWEEN_REQUESTS: Duration = Duration::from_millis(5);

/// How long each kind of request took, in the order that the kinds were first seen.
#[derive(Default)]
struct Timings(Vec<(&'static str, Vec<Duration>)>);

impl Timings {
    fn time<T>(&mut self, kind: &'static str, request: impl FnOnce() -> Result<T>) -> Result<()> {
        let started = Instant::now();
        request()?;
        let elapsed = started.elapsed();
        match self.0.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, times)) => times.push(elapsed),
            None => self.0.push((kind, vec![elapsed])),
        }
        Ok(())
    }

    fn print(mut self) {
        let all = self
            .0
            .iter()
            .flat_map(|(_, times)| times)
            .copied()
            .collect();
        self.0.push(("all", all));
        for (kind, mut times) in self.0 {
            times.sort_unstable();
            let ms = |percent: usize| {
                times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3
            };
            println!(
                "  {kind:<14} p50 {:7.3} ms   p99 {:7.3} ms   max {:8.3} ms   {} requests",
                ms(50),
                ms(99),
                ms(100),
                times.len()
            );
        }
    }
}

pub fn run() -> Result<()> {
    let host = Host::new(Vmm::for_bare())?;
    many_blocks(&host)?;
    many_guests(&host)
}

/// The three daemons take turns, so that a change in the machine's load reaches them alike.
fn many_blocks(host: &Host) -> Result<()> {
    let mut daemons = Vec::new();
    for count in BLOCK_COUNTS {
        let daemon = Daemon::start(host, 1024 * MIB, "")?;
        for index in 0..count {
            let block = json!({"name": format!("b{index}"), "dram": BLOCK_DRAM});
            daemon.api().post("/v1/blocks", &block)?;
        }
        daemons.push((count, daemon, Timings::default()));
    }
    for round in 0..ROUNDS {
        for (count, daemon, timings) in &mut daemons {
            let api = daemon.api();
            // A large prime spreads the rounds over the blocks.
            let name = format!("b{}", round * 7919 % *count);
            let path = format!("/v1/blocks/{name}");
            let (block, patch) = (
                json!({"name": name, "dram": BLOCK_DRAM}),
                json!({"dram": 2 * BLOCK_DRAM}),
            );
            timings.time("GET block", || api.text(&path))?;
            timings.time("PATCH block", || api.patch(&path, &patch))?;
            timings.time("DELETE block", || api.delete(&path))?;
            timings.time("POST block", || api.post("/v1/blocks", &block))?;
            timings.time("GET host", || api.text("/v1/host"))?;
        }
    }
    for (count, daemon, timings) in daemons {
        println!("{count} blocks");
        timings.print();
        daemon.finish()?;
    }
    Ok(())
}

fn many_guests(host: &Host) -> Result<()> {
    let mut daemon = Daemon::start(host, GUESTS * (GUEST_DRAM + RESERVED_PER_VM), "")?;
    daemon.meter_slowly();
    let api = daemon.api();
    // The run outlasts the timing, which starts once every guest has begun.
    let steps = format!(
        "fill:size=64M wait run:access=uniform,writes=20,seconds={} wait verify",
        LOAD_SECONDS + 5
    );
    let mut guests = Vec::new();
    for index in 0..GUESTS {
        let request = json!({"name": format!("g{index}"), "memory": "128M", "dram": GUEST_DRAM});
        guests.push(daemon.boot_bare(request, &steps)?);
    }
    guests.iter_mut().try_for_each(|guest| guest.send(""))?;
    let figures = |field| -> Result<Vec<u64>> {
        let vms: Vec<Value> = serde_json::from_value(api.get("/v1/vms")?)?;
        vms.iter().map(|vm| number(vm, field)).collect()
    };
    thread::sleep(Duration::from_secs(2));

    let before = figures("compressed_page_accesses")?;
    let (started, mut timings) = (Instant::now(), Timings::default());
    for round in (0..).take_while(|_| started.elapsed().as_secs() < LOAD_SECONDS) {
        let (vm, block) = (
            format!("/v1/vms/g{}", round % GUESTS),
            format!("/v1/blocks/g{}", round % GUESTS),
        );
        // Each block goes down by 1 MiB on one lap, and back on the next.
        let patch = json!({"dram": GUEST_DRAM - (round / GUESTS + 1) % 2 * MIB});
        let requests: [(_, &dyn Fn() -> Result<()>); 5] = [
            ("GET host", &|| api.text("/v1/host").map(drop)),
            ("GET VM", &|| api.text(&vm).map(drop)),
            ("GET all VMs", &|| api.text("/v1/vms").map(drop)),
            ("GET metrics", &|| api.text("/metrics").map(drop)),
            ("PATCH block", &|| api.patch(&block, &patch).map(drop)),
        ];
        for (kind, request) in requests {
            timings.time(kind, request)?;
            thread::sleep(PAUSE_BETWEEN_REQUESTS);
        }
    }
    let after = figures("compressed_page_accesses")?;
    let faults: Vec<_> = after
        .iter()
        .zip(before)
        .map(|(after, before)| after - before)
        .collect();
    let least_faults = faults.iter().copied().min().unwrap_or(0);
    let least_used = figures("used_bytes")?.into_iter().min().unwrap_or(0);
    println!(
        "{GUESTS} guests: {} faults a second together, the slowest {}; the smallest uses {} of {}",
        faults.iter().sum::<u64>() / LOAD_SECONDS,
        least_faults / LOAD_SECONDS,
        mib(least_used),
        mib(GUEST_DRAM)
    );
    timings.print();
    ensure!(
        least_faults > 0 && least_used > GUEST_DRAM * 85 / 100,
        "not every guest was faulting at its limit"
    );

    for guest in &mut guests {
        guest.await_event(Event::Waiting)?;
    }
    for mut guest in guests {
        guest.expect_peak_within(GUEST_DRAM)?;
        guest.finish_workload()?;
    }
    println!("Every guest kept its data and its limit.");
    daemon.finish()
}
