//! Pagers that are killed under write load: at random instants, and at each step of their work.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use bellows_pager::{Error, Pager};
use bellows_policy::{Death, GRACE_BYTES, Objectives, Rung};
use nix::sys::signal::{Signal, raise};

use crate::races::storm;
use crate::rig::*;

const DRAM_MIB: u64 = 34;
/// Tells a pager to die when it comes to a step for the Nth time, as `STEP N`.
const KILL_AT: &str = "BELLOWS_TEST_KILL_AT";

/// Every point between two changes to RAM, the store, the notes or the spill file. Those of huge pages,
/// stretches and first aid are beside their own tests.
const STEPS: [&str; 26] = [
    "evict.protected",
    "evict.encoded",
    "evict.written",
    "store.published",
    "evict.stored",
    "evict.punched",
    "fault.read",
    "fault.decoded",
    "fault.installed",
    "fault.resident",
    "fetch.decoded",
    "fetch.installed",
    "discard.read",
    "discard.applied",
    "recompress.encoded",
    "recompress.piece",
    "recompress.written",
    "recompress.sharing",
    "compact.copied",
    "compact.repointed",
    "compact.punched",
    "spill.encrypted",
    "spill.written",
    "spill.sealed",
    "spill.published",
    "spill.read",
];

/// For the pager's process.
pub fn arm() {
    let Ok(order) = std::env::var(KILL_AT) else {
        return;
    };
    let (step, count) = order.split_once(' ').unwrap();
    let left = AtomicU32::new(count.parse().unwrap());
    let die = move || {
        if left.fetch_sub(1, Relaxed) == 1 {
            raise(Signal::SIGKILL).unwrap();
        }
    };
    fail::cfg_callback(step, die).unwrap();
}

fn take_over(vm: &Vm, rung: Rung, kill_at: Option<String>) -> Result<Pager, Error> {
    take_over_with(vm, DRAM_MIB, rung, kill_at)
}

/// Starts a pager that takes `vm` over, as a supervisor would. It may die on the way.
pub fn take_over_with(
    vm: &Vm,
    dram_mib: u64,
    rung: Rung,
    kill_at: Option<String>,
) -> Result<Pager, Error> {
    let mut command = Command::new("/proc/self/exe");
    let is_at = |part| {
        kill_at
            .as_ref()
            .is_some_and(|order| order.starts_with(part))
    };
    let needs_couriers = is_at("fetch.");
    if is_at("bale.") {
        command.env("FAILPOINTS", "cooling.hurry=return");
    }
    if is_at("aid.") {
        command.env("FAILPOINTS", "aid.started=sleep(30000)");
    }
    command.envs(kill_at.map(|order| (KILL_AT, order)));
    let mut pager = Pager::spawn(command, Objectives::new(dram_mib * MIB))?;
    pager.take_over(rung)?;
    vm.try_attach(&mut pager)?;
    pager.resume()?;
    if needs_couriers {
        use_couriers(&mut pager)?;
    }
    Ok(pager)
}

fn assert_within_limit(vm: &Vm) {
    assert!(vm.memory.kernel_bytes().unwrap() <= DRAM_MIB * MIB + GRACE_BYTES);
}

/// `BELLOWS_TEST_KILLS` sets how many.
pub fn kills_at_random_instants_lose_no_byte() {
    let kills = std::env::var("BELLOWS_TEST_KILLS").map_or(100, |count| count.parse().unwrap());
    let vm = Vm::new("vm", 128);
    let mut pager = Some(take_over(&vm, Rung::Within, None).unwrap());
    let writes = storm(&vm, || {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..kills {
            thread::sleep(Duration::from_micros(rng.u64(..60_000)));
            let rung = pager.as_mut().unwrap().status().unwrap().rung;
            thread::sleep(Duration::from_micros(rng.u64(..2000)));
            drop(pager.take());
            assert_within_limit(&vm);
            pager = Some(take_over(&vm, rung, None).unwrap());
        }
    });
    print!("{kills} kills, {writes} pages written ");
    assert!(writes > 10 * kills);
    settle(&mut pager.unwrap());
}

/// The storm fits in the grace, whose clock restarts at each chance peak of the cold tier. So a
/// block that is ballooning is put on the last rung, and not left to climb there.
fn spill_some(vm: &Vm, mut pager: Pager) {
    let since = Instant::now();
    loop {
        let status = pager.status().unwrap();
        if status.vms[0].spilled_bytes > 8 * MIB {
            return;
        }
        assert!(since.elapsed().as_secs() < 60, "no spill: {status:#?}");
        if status.rung == Rung::Ballooning {
            drop(pager);
            pager = take_over(vm, Rung::Spilling, None).unwrap();
        }
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn a_kill_at_each_step_loses_no_byte() {
    let (vm, mut rng) = (Vm::new("vm", 128), fastrand::Rng::with_seed(5));
    let mut last = Some(take_over(&vm, Rung::Within, None).unwrap());
    storm(&vm, || {
        spill_some(&vm, last.take().unwrap());
        let rounds = 1 + usize::from(std::env::var_os("BELLOWS_TEST_FULL").is_some());
        for step in STEPS.into_iter().flat_map(|step| vec![step; rounds]) {
            // A block that is not yet spilling tries the cold tier first.
            let rung = match step.starts_with("recompress") {
                true => Rung::Within,
                false => Rung::Spilling,
            };
            let (order, since) = (format!("{step} {}", rng.u32(1..=4)), Instant::now());
            let end = take_over(&vm, rung, Some(order)).and_then(|mut pager| -> Result<(), _> {
                loop {
                    pager.status()?;
                    assert!(since.elapsed().as_secs() < 60, "{step} was never reached");
                    thread::sleep(Duration::from_millis(2));
                }
            });
            let Err(Error::Lost { death, ending }) = end else {
                panic!("{step}: {end:?}");
            };
            assert_eq!(death, Death::Killed, "{step}: {ending}");
            assert_within_limit(&vm);
        }
        last = Some(take_over(&vm, Rung::Spilling, None).unwrap());
    });
    settle(&mut last.unwrap());
}

pub fn a_guest_waits_for_the_next_pager_and_never_reads_zeros() {
    let (vm, mut pager) = (Vm::new("vm", 128), spawn_pager(DRAM_MIB));
    vm.attach(&mut pager);
    vm.fill(0..80 * PAGES_PER_MIB, Data::Text(1));
    drop(pager);
    assert_eq!(vm.resident(0..1), 0);
    thread::scope(|scope| {
        let reader = scope.spawn(|| vm.verify(0..1, Data::Text(1)));
        thread::sleep(Duration::from_millis(300));
        assert!(!reader.is_finished());
        let _pager = take_over(&vm, Rung::Within, None).unwrap();
        reader.join().unwrap();
    });
}

pub fn a_store_takes_one_pager_at_a_time() {
    let (vm, mut first) = (Vm::new("vm", 128), spawn_pager(64));
    vm.attach(&mut first);
    assert_eq!(vm.memory.pager().unwrap().unwrap().0, first.pid());
    let mut second = spawn_pager(64);
    let refusal = vm.try_attach(&mut second).unwrap_err().to_string();
    assert!(refusal.contains("one pager"), "{refusal}");
    drop(first);
    assert!(vm.memory.pager().unwrap().is_none());
    vm.attach(&mut second);
}

pub fn a_take_over_that_loses_its_supervisor_ends_within_the_dram_that_is_left() {
    let (mut vm, mut pager) = (Vm::new("vm", 128), spawn_pager(100));
    let name = format!("bellows-test-{}", std::process::id());
    let address = SocketAddr::from_abstract_name(name).unwrap();
    let listener = UnixListener::bind_addr(&address).unwrap();
    pager.linger(&listener).unwrap();
    pager.take_over(Rung::Within).unwrap();
    vm.options.unattached_bytes = 60 * MIB;
    vm.attach(&mut pager);
    // A new connection ends the old one.
    drop(UnixStream::connect_addr(&address).unwrap());
    vm.fill(0..80 * PAGES_PER_MIB, Data::Text(1));
    assert!(vm.memory.kernel_bytes().unwrap() <= 40 * MIB + GRACE_BYTES);
    vm.verify(0..80 * PAGES_PER_MIB, Data::Text(1));
}

/// Runs `work` under pagers that each die at the next of `steps`, and returns the one that lives.
pub fn kill_at_each(vm: &Vm, dram_mib: u64, steps: &[&str], work: impl FnOnce() + Send) -> Pager {
    thread::scope(|scope| {
        let mut work = Some(work);
        for step in steps {
            let (order, since) = (Some(format!("{step} 1")), Instant::now());
            work.take().map(|work| scope.spawn(work));
            let attached = take_over_with(vm, dram_mib, Rung::Within, order);
            let end = attached.and_then(|mut pager| -> Result<(), _> {
                loop {
                    pager.status()?;
                    assert!(since.elapsed().as_secs() < 60, "{step} was never reached");
                    thread::sleep(Duration::from_millis(2));
                }
            });
            let is_killed =
                matches!(&end, Err(Error::Lost { death, .. }) if *death == Death::Killed);
            assert!(is_killed, "{step}: {end:?}");
        }
        take_over_with(vm, dram_mib, Rung::Within, None).unwrap()
    })
}
