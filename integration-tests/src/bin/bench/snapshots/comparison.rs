//! The Redis guest at 3:1 is saved, moved, restored and cloned, turn by turn with its peer.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use bellows_integration_tests::{Daemon, Guest, Tenant, Vm, installed, mib, scratch};
use serde_json::json;

use super::clones::{self, Original};
use super::files::{in_mib, size_in_mib, uncache};
use super::peer::Peer;
use super::redis::{self, Redis};
use super::relay::{self, Relay};
use super::requests::{self, millis};
use super::table::{MAX_PAUSE_MS, Table};
use crate::rig::Bench;
use crate::stats::Sample;

const NAME: &str = "redis";

struct Comparison<'a> {
    bench: &'a Bench,
    daemon: &'a Daemon<'a>,
    redis: Redis,
    rounds: usize,
    /// Each pair is Bellows' and the peer's.
    files: [PathBuf; 2],
    digests: [String; 2],
}

pub fn run(bench: &Bench, table: &mut Table) -> Result<()> {
    installed("zstd")?;
    let (folder, daemon) = (scratch()?, bench.daemon()?);
    let (rounds, count) = if bench.is_quick { (1, 3) } else { (5, 20) };
    let redis = Redis::prepare(&bench.host, folder.path(), bench.is_quick)?;
    let started = Instant::now();
    let mut peer = Peer::boot(&bench.host, redis.stock_qemu()?)?;
    daemon.api().post("/v1/vms", &redis.request(NAME))?;
    let mut vm = daemon.attach(NAME, Guest::Linux)?;
    redis::begin_load(&mut vm)?;
    redis::begin_load(&mut peer.vm)?;
    let digests = [vm.await_success()?, peer.vm.await_success()?];
    println!("Loaded in {:.0?}: {digests:?}", started.elapsed());
    buy(&daemon, redis.dram())?;
    vm.await_status("the DRAM to shrink", |it| it.used_bytes <= redis.dram())?;
    redis::serve(&mut vm, 0)?;
    redis::serve(&mut peer.vm, 0)?;
    describe(&mut vm)?;

    let files = ["bellows.snapshot", "qemu.zst"].map(|name| folder.path().join(name));
    let it = Comparison {
        bench,
        daemon: &daemon,
        redis,
        rounds,
        files,
        digests,
    };
    it.save(&mut peer, table)?;
    it.migrate(peer, folder.path(), table)?;
    it.restore(table)?;
    it.check_restores()?;
    let original = Original {
        file: &it.files[0],
        dram: it.redis.dram(),
        digest: &it.digests[0],
    };
    clones::run(&daemon, &original, count, table)?;
    drop(vm);
    daemon.finish()
}

fn buy(daemon: &Daemon, dram: u64) -> Result<()> {
    (daemon
        .api()
        .patch(&format!("/v1/blocks/{NAME}"), &json!({"dram": dram})))
    .map(drop)
}

fn describe(vm: &mut Vm<Tenant>) -> Result<()> {
    let it = vm.settle()?;
    println!(
        "{} in {} of DRAM: {} resident, {} stored in {} ({} of it cold), {} spilled, {} in the balloon",
        mib(it.memory_bytes),
        mib(it.dram_bytes),
        mib(it.resident_bytes),
        mib(it.compressed_original_bytes),
        mib(it.compressed_bytes),
        mib(it.cold_original_bytes),
        mib(it.spilled_bytes),
        mib(it.balloon_bytes),
    );
    Ok(())
}

impl Comparison<'_> {
    fn save(&self, peer: &mut Peer, table: &mut Table) -> Result<()> {
        let [mut sizes, mut times] = <[[Sample; 2]; 2]>::default();
        let mut pauses = Sample::default();
        for _ in 0..self.rounds {
            // Neither is to pay for freeing its last file.
            let mut old = self.files.iter().filter(|file| file.exists());
            old.try_for_each(fs::remove_file)?;
            let [time, pause] = requests::snapshot(self.daemon, NAME, &self.files[0])?;
            times[0].push(time);
            pauses.push(pause);
            times[1].push(millis(peer.save(&self.files[1])?));
            for (size, file) in sizes.iter_mut().zip(&self.files) {
                size.push(size_in_mib(file)?);
            }
        }
        table.compare("File size, MiB", sizes.each_ref(), 1.0);
        table.compare("Time to write, ms", times.each_ref(), 1.0 / 3.0);
        table.bound("The guest's pause, ms", &pauses, MAX_PAUSE_MS);
        Ok(())
    }

    /// The guest that moves is the one that was saved, so its digest speaks for both.
    fn migrate(&self, peer: Peer, folder: &Path, table: &mut Table) -> Result<()> {
        let (token, token_file) = (format!("{:032x}", fastrand::u128(..)), folder.join("token"));
        fs::write(&token_file, &token)?;
        let address = relay::listen()?.local_addr()?;
        let config = format!("listen = \"{address}\"\ntoken_file = {token_file:?}");
        let mut destination = Daemon::start(&self.bench.host, 1 << 40, &config)?;
        destination.meter_slowly();
        let relay = Relay::to(address)?;
        let request = json!({"to": format!("http://{}", relay.address), "token": token});
        let started = Instant::now();
        let answer = (self.daemon.api()).post(&format!("/v1/vms/{NAME}/migrate"), &request)?;
        let (time, pause) = (started.elapsed(), requests::pause(&answer)?);
        println!("The migration took {time:.1?}, and paused the guest for {pause:.0} ms");
        let sent = [relay.sent_bytes(), peer.count_migration()?];
        let sent = sent.map(|bytes| Sample(vec![in_mib(bytes)]));
        table.compare("Sent by a migration, MiB", sent.each_ref(), 0.4);
        let mut vm = destination.resumed(NAME, Guest::Linux)?;
        self.check(&destination, &mut vm, "the snapshots and the migration")?;
        drop(vm);
        destination.finish()
    }

    fn restore(&self, table: &mut Table) -> Result<()> {
        let [mut running, mut replies] = <[[Sample; 2]; 2]>::default();
        for _ in 0..self.rounds {
            let guest = (NAME, Guest::Linux);
            let ours = requests::restore(self.daemon, guest, &self.files[0], redis::get_one)?;
            running[0].push(ours.running_ms);
            replies[0].push(ours.reply_ms);
            requests::delete(self.daemon, NAME)?;

            uncache(&self.files[1])?;
            let started = Instant::now();
            let mut peer =
                Peer::restore(&self.bench.host, self.redis.stock_qemu()?, &self.files[1])?;
            running[1].push(millis(started.elapsed()));
            redis::get_one(&mut peer.vm)?;
            replies[1].push(millis(started.elapsed()));
        }
        let [ours, peer] = running;
        println!("A restored guest runs after {ours:.0} ms, and QEMU's after {peer:.0} ms");
        table.compare(
            "From restore to the first reply, ms",
            replies.each_ref(),
            0.2,
        );
        Ok(())
    }

    /// The two digests are taken side by side.
    fn check_restores(&self) -> Result<()> {
        let guest = (NAME, Guest::Linux);
        let mut vm = requests::restore(self.daemon, guest, &self.files[0], |_| Ok(()))?.vm;
        let mut peer = Peer::restore(&self.bench.host, self.redis.stock_qemu()?, &self.files[1])?;
        redis::begin_digest(&mut peer.vm)?;
        self.check(self.daemon, &mut vm, "a restore")?;
        redis::expect_digest(&mut peer.vm, &self.digests[1], "QEMU's restore")?;
        requests::delete(self.daemon, NAME)
    }

    /// A digest reads every key in no order, so it gets the DRAM for that.
    fn check(&self, daemon: &Daemon, vm: &mut Vm<Tenant>, after: &str) -> Result<()> {
        buy(daemon, self.redis.memory)?;
        redis::check_digest(vm, &self.digests[0], after)
    }
}
