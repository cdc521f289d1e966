//! The daemon's own threads: they keep the books current, walk the ring, meter, and autostart VMs.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_api::Event;
use bellows_policy::Ring;
use bellows_runtime::{Block, Summary};

use crate::books::Books;
use crate::daemon::Daemon;
use crate::entries::{Handle, VmEntry};

const TICK: Duration = Duration::from_millis(100);
/// With no news, a thread waits this much longer.
const REST: Duration = Duration::from_millis(900);

pub fn start(daemon: &Arc<Daemon>) -> Result<Vec<JoinHandle<()>>> {
    let [for_books, for_ring, for_meter, for_start] = [daemon; 4].map(Arc::clone);
    let ring = Ring::new(daemon.settings.ring_cpu_percent);
    let named = |name: &str| thread::Builder::new().name(name.into());
    Ok(vec![
        named("books").spawn(move || keep_books(&for_books))?,
        named("ring").spawn(move || walk_ring(&for_ring, ring))?,
        named("meter").spawn(move || for_meter.keep_metering())?,
        named("autostart").spawn(move || for_start.autostart())?,
    ])
}

fn keep_books(daemon: &Arc<Daemon>) {
    let (mut seen, mut heard, epoch) = (HashMap::new(), 0, Instant::now());
    while !daemon.books.lock().closing {
        let mut books = daemon.books.lock();
        let idle = books.retire_idle_pagers();
        books.reclaim(epoch.elapsed());
        daemon.follow_plugged_memory(&mut books);
        review_blocks(daemon, &mut books, &mut seen);
        let names_of = |books: &Books, is_it: fn(&VmEntry) -> bool| -> Vec<String> {
            let vms = books.vms.iter().filter(|(_, vm)| is_it(vm));
            vms.map(|(name, _)| name.clone()).collect()
        };
        for name in names_of(&books, |vm| vm.state() != vm.announced) {
            daemon.announce_state(&mut books, &name);
        }
        let ended = names_of(&books, |vm| {
            matches!(vm.handle, Handle::Live(..)) && vm.announced.has_ended()
        });
        let rebooting = names_of(&books, VmEntry::is_between_boots);
        let running = books.vms.values().filter(|vm| !vm.announced.has_ended());
        (daemon.launcher.running_vms).store(running.count() as u64, Ordering::Relaxed);
        drop(books);
        ended.iter().for_each(|name| daemon.settle(name));
        for name in rebooting {
            let (daemon, thread) = (
                Arc::clone(daemon),
                thread::Builder::new().name("reboot".into()),
            );
            // If there is no thread to be had, the next look tries again.
            let _ = thread.spawn(move || daemon.finish_reboot(&name));
        }
        daemon.delete_ended_wrapped();
        daemon.forget_silent_arrivals();
        drop(idle);
        thread::sleep(TICK);
        daemon.launcher.news.wait(&mut heard, REST);
    }
}

fn review_blocks(daemon: &Daemon, books: &mut Books, seen: &mut HashMap<String, Summary>) {
    let summary = |(name, block): (&String, &Arc<Block>)| (name.clone(), block.summary());
    let now: HashMap<_, _> = books.active.iter().map(summary).collect();
    let borrowed = |summary: &Summary| summary.used_bytes.saturating_sub(summary.dram_bytes);
    books.tally.used_bytes = now.values().map(|summary| summary.used_bytes).sum();
    books.tally.borrowed_bytes = now.values().map(borrowed).sum();
    for (name, summary) in &now {
        books.collect_returns(name);
        books.push_objectives(name);
        let (before, block) = (seen.get(name).copied().unwrap_or_default(), || name.clone());
        if summary.compressed_memory_faults > before.compressed_memory_faults {
            daemon.announce(Event::CompressedMemoryFault {
                block: block(),
                count: summary.compressed_memory_faults,
            });
        }
        if summary.rung != before.rung {
            daemon.announce(Event::Rung {
                block: block(),
                rung: summary.rung,
            });
        }
        if summary.pager_restarts > before.pager_restarts {
            daemon.announce(Event::PagerRestarted {
                block: block(),
                reason: books.active[name].last_death(),
            });
        }
    }
    *seen = now;
}

fn walk_ring(daemon: &Daemon, mut ring: Ring<String>) {
    let (mut heard, epoch) = (0, Instant::now());
    let mut surveyed: Option<Instant> = None;
    while !daemon.books.lock().closing {
        if surveyed.is_none_or(|at| at.elapsed() >= TICK) {
            surveyed = Some(Instant::now());
            let books = daemon.books.lock();
            let wanting = (books.active.iter()).filter(|(_, block)| block.summary().wants_visit);
            wanting.for_each(|(name, _)| ring.join(name.clone()));
        }
        let started = epoch.elapsed();
        match ring.next(started) {
            Ok(name) => {
                let Some((block, cpu)) = visit(daemon, &name) else {
                    continue;
                };
                ring.spend(started, cpu);
                if block.summary().wants_visit {
                    ring.join(name);
                }
            }
            Err(Some(rest)) => thread::sleep(rest.min(TICK)),
            Err(None) => {
                thread::sleep(TICK);
                daemon.launcher.news.wait(&mut heard, REST);
            }
        }
    }
}

fn visit(daemon: &Daemon, name: &str) -> Option<(Arc<Block>, Duration)> {
    let books = daemon.books.lock();
    let block = Arc::clone(books.active.get(name)?);
    let pages = books.blocks.get(name)?.terms.pages_per_visit;
    drop(books);
    let cpu = block.visit(pages)?;
    let mut books = daemon.books.lock();
    books.tally.ring_visits += 1;
    books.tally.ring_cpu_seconds += cpu.as_secs_f64();
    drop(books);
    Some((block, cpu))
}
