//! The thread that answers a VM's gates, and keeps its block's pager up to date with its banks.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellows_api::{Size, VmStatus, VmmChoice};
use bellows_drivers::wrapped_name;
use bellows_pager::{AddressSpace, BackEnd, GuestMemory, metadata_bytes, minimum_dram};
use bellows_policy::PAGE_BYTES;
use bellows_process::divert::{Diverted, OwnFilters};
use bellows_process::gate::{Held, Listener};
use bellows_process::trace::process_of;
use bellows_process::{PidFd, memory_maps};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::back_ends;
use super::bank::{Bank, Contents};
use super::gates::{self, Verdict};
use super::ledger::Ledger;
use super::swap::{Closed, Swap, as_tracer};
use crate::block::handle::Block;
use crate::block::shared::{bank_name, heap_bytes};

/// How often it looks for banks that were unplugged, and tries again what has failed.
const ROUND: Duration = Duration::from_secs(1);
/// How often it asks whether room has been made for a bank, and how much it has compressed each time.
const ROOM_POLL: Duration = Duration::from_millis(5);
const ROOM_VISIT_PAGES: u32 = 512;
/// QEMU has 128 NUMA nodes and 256 slots at most. Each bank costs the daemon descriptors.
const MAX_BANKS: usize = 400;
/// How long a back end gets to end after its VMM.
const BACK_END_TIMEOUT: Duration = Duration::from_secs(5);

struct Keeper {
    ledger: Ledger,
    block: Arc<Block>,
    vmm: PidFd,
    /// The back ends that need no more tries for a gate.
    tried: BTreeSet<u32>,
    /// The sockets that back ends behind a gate have had to the VMM.
    connections: BTreeSet<u64>,
    /// Its block has DRAM set aside for it.
    is_making_room: bool,
    /// No bank has had this number, or any above it.
    next_number: u32,
    /// See [`gates::judge`] for both. QEMU may lay out RAM at any time.
    lays_out_ram: bool,
    unfinished: Option<u64>,
    has_booted: bool,
}

/// Starts a VM's keeper, which ends with its VMM. The block has all banks that are paged.
pub fn start(ledger: Ledger, block: Arc<Block>, vm: &VmStatus) -> Result<()> {
    let mut keeper = Keeper {
        vmm: PidFd::open(ledger.pid())?,
        tried: ledger.back_end_gates.keys().copied().collect(),
        connections: BTreeSet::new(),
        is_making_room: false,
        next_number: ledger.banks.keys().max().map_or(0, |last| last + 1),
        lays_out_ram: vm.vmm == Some(wrapped_name(Some(VmmChoice::Qemu)))
            || ledger.banks.len() == 1,
        unfinished: None,
        has_booted: ledger.banks.len() > 1,
        ledger,
        block,
    };
    keeper.count_back_ends();
    let thread = thread::Builder::new().name("bank-keeper".into());
    thread.spawn(move || keeper.run())?;
    Ok(())
}

impl Keeper {
    fn run(mut self) {
        self.resume();
        let mut swept_at = Instant::now();
        while !self.vmm.has_exited(Duration::ZERO) {
            if swept_at.elapsed() >= ROUND {
                swept_at = Instant::now();
                let swept = self.sweep();
                self.report(swept);
            }
            let answered = self.answer_gates();
            self.report(answered);
            let paged = self.page_wanted();
            self.wait(self.report(paged).unwrap_or(ROUND));
        }
        self.end();
    }

    fn report<T>(&self, outcome: Result<T>) -> Option<T> {
        let tell = |error: anyhow::Error| {
            if !self.vmm.has_exited(Duration::ZERO) {
                self.block
                    .note_concern(&self.ledger.vm, format!("{error:#}"));
            }
        };
        outcome.map_err(tell).ok()
    }

    /// Picks up what an earlier keeper was killed over: faults and calls that it had read, and
    /// mappings that the pager has not heard of.
    fn resume(&self) {
        let mut pids = BTreeSet::from([self.ledger.pid()]);
        pids.extend(self.ledger.back_end_gates.keys());
        for (&number, bank) in &self.ledger.banks {
            pids.extend(bank.back_ends.iter().map(|it| it.pid()));
            match bank.contents {
                Contents::Paged(_) => self.share(number),
                // One that is no longer mapped goes at the next sweep.
                _ => drop(bank.space.hold(&bank.ram)),
            }
        }
        for thread in pids.into_iter().flat_map(threads_at_a_gate) {
            // Its call starts over, and so is announced again.
            as_tracer(|| drop(Diverted::take(thread, OwnFilters::Apply)));
        }
    }

    fn wait(&self, timeout: Duration) {
        let Ledger { gate, banks, .. } = &self.ledger;
        let unpaged = (banks.values()).filter(|bank| !matches!(bank.contents, Contents::Paged(_)));
        let mut sources: Vec<BorrowedFd<'_>> = vec![self.vmm.as_fd(), gate.as_fd()];
        sources.extend(self.ledger.back_end_gates.values().map(|gate| gate.as_fd()));
        sources.extend(unpaged.map(|bank| bank.space.userfaultfd()));
        let watch = |source| PollFd::new(source, PollFlags::POLLIN);
        let mut sources: Vec<_> = sources.into_iter().map(watch).collect();
        // After a signal the round only comes sooner.
        let _ = poll(&mut sources, timeout.try_into().unwrap_or(PollTimeout::MAX));
    }

    fn answer_gates(&mut self) -> Result<()> {
        (self.ledger.back_end_gates).retain(|_, gate| !gate.is_deserted());
        for gate in self.ledger.back_end_gates.clone().values() {
            if let Some(call) = gate.next_call()? {
                let shared = self.let_back_end_map(gate, &call);
                self.report(shared.inspect_err(|_| gate.refuse(&call, Errno::ENOMEM)));
            }
        }
        let gate = Arc::clone(&self.ledger.gate);
        let Some(call) = gate.next_call()? else {
            return Ok(());
        };
        if call.number == libc::SYS_mmap {
            let mapped = self.let_vmm_map(&gate, &call);
            return mapped.inspect_err(|_| gate.refuse(&call, Errno::ENOMEM));
        }
        if call.number == libc::SYS_ioctl {
            self.follow_boot(gates::creates_guest(&call));
            gate.allow(&call);
            return Ok(());
        }
        let held = self.hold_back_ends();
        self.count_back_ends();
        // The main thread is setting up the device, which then fails by name.
        match held.is_err() && call.thread == self.ledger.pid() {
            true => gate.refuse(&call, Errno::EPERM),
            false => gate.allow(&call),
        }
        held
    }

    fn follow_boot(&mut self, creates_guest: bool) {
        let has_laid_out =
            std::mem::replace(&mut self.lays_out_ram, creates_guest) && !creates_guest;
        if has_laid_out && std::mem::replace(&mut self.has_booted, true) {
            self.block.note_reboot(&self.ledger.vm);
        }
    }

    fn let_vmm_map(&mut self, gate: &Listener, call: &Held) -> Result<()> {
        // A child that QEMU has forked is behind the same gate.
        let verdict = match process_of(call.thread) == Ok(self.ledger.pid()) {
            true => gates::judge(call, self.lays_out_ram, self.unfinished)?,
            false => Verdict::Harmless,
        };
        match verdict {
            Verdict::Bank => self.add_bank(gate, call).context("cannot add memory"),
            Verdict::Refused(why) => bail!(why),
            Verdict::Harmless => {
                gate.allow(call);
                Ok(())
            }
        }
    }

    fn add_bank(&mut self, gate: &Listener, call: &Held) -> Result<()> {
        // The pager must not take the new bank's addresses for those of one that was unplugged.
        self.sweep()?;
        let is_full = self.ledger.banks.len() >= MAX_BANKS;
        ensure!(!is_full, "a VM has {MAX_BANKS} memory backends at most");
        let bytes = call.arguments[1];
        // `reserve=off` marks a backend that may stay empty, such as virtio-mem's.
        let contents = match gates::is_unreserved(call) {
            false => self.check_dram(Some(bytes)).map(|()| Contents::Wanted)?,
            true => Contents::Empty,
        };
        let (number, ledger) = (self.next_number, &mut self.ledger);
        self.next_number += 1;
        let ram = GuestMemory::create_ram(&bank_name(&ledger.vm, number), bytes)?;
        let unfinished = &mut self.unfinished;
        *unfinished = Some(ram.metadata()?.ino());
        let swap = Swap {
            gate,
            call,
            ram: &ram,
            filters: OwnFilters::Apply,
            needs_userfaultfd: true,
            replaces_descriptor: true,
        };
        swap.run(|closed| {
            let userfaultfd = closed.userfaultfd.expect("it was asked for");
            let space = AddressSpace::new(ledger.pid(), userfaultfd)?;
            space.hold(&ram)?;
            let bank = Bank::new(ram.try_clone()?, space, contents)?;
            ledger.banks.insert(number, bank);
            *unfinished = None;
            ledger.save()
        })
    }

    /// Succeeds if the VM's DRAM would do for `more_bytes` beside the banks that are not empty.
    fn check_dram(&self, more_bytes: Option<u64>) -> Result<()> {
        let banks = self.ledger.banks.values();
        let used = banks.filter(|bank| !matches!(bank.contents, Contents::Empty));
        let sizes = used.map(|bank| bank.bytes).chain(more_bytes);
        let memory = Size(sizes.clone().sum());
        let minimum = minimum_dram(memory.0) + sizes.skip(1).map(heap_bytes).sum::<u64>();
        let dram = self.block.summary().dram_bytes;
        ensure!(
            dram >= minimum,
            "{memory} of memory needs {} of DRAM, and the VM has {}; give it more",
            Size(minimum),
            Size(dram)
        );
        Ok(())
    }

    /// Gives the pager the banks that are wanted, once their tables fit. Says when to come again.
    fn page_wanted(&mut self) -> Result<Duration> {
        let (mut wanted, mut bytes) = (Vec::new(), 0);
        for (&number, bank) in &mut self.ledger.banks {
            if !matches!(bank.contents, Contents::Paged(_)) && bank.space.is_waiting()? {
                bank.contents = Contents::Wanted;
            }
            if matches!(bank.contents, Contents::Wanted) {
                wanted.push(number);
                // One more page is for its notes.
                bytes += metadata_bytes((bank.bytes / PAGE_BYTES).try_into()?) + PAGE_BYTES;
                bytes += heap_bytes(bank.bytes);
            }
        }
        // The bank that room was being made for may have been unplugged.
        if wanted.is_empty() && !self.is_making_room {
            return Ok(ROUND);
        }
        let fits = self.check_dram(None);
        self.is_making_room = fits.is_ok() && !self.block.set_aside(bytes) && bytes > 0;
        if self.is_making_room {
            self.block.visit(ROOM_VISIT_PAGES);
            return Ok(ROOM_POLL);
        }
        let paged = fits.and_then(|()| wanted.into_iter().try_for_each(|it| self.page(it)));
        self.block.set_aside(0);
        paged.context("the guest waits for memory that was plugged in")?;
        Ok(ROUND)
    }

    fn page(&mut self, number: u32) -> Result<()> {
        let ledger = &mut self.ledger;
        let (name, ram) = (bank_name(&ledger.vm, number), &ledger.banks[&number].ram);
        let memory = GuestMemory::around(&name, ram.try_clone()?, &ledger.spill_dir)?;
        let set = |ledger: &mut Ledger, contents| {
            (ledger.banks.entry(number)).and_modify(|bank| bank.contents = contents);
        };
        set(ledger, Contents::Paged(Arc::new(memory)));
        let member = ledger.banks[&number].member(&ledger.vm, number, ledger.options);
        let member = member.and_then(|member| ledger.save().map(|()| member));
        let member = member.inspect_err(|_| set(ledger, Contents::Wanted))?;
        self.block.attach(member.expect("it is paged"));
        Ok(())
    }

    /// Lets go of the banks that the VMM has unmapped, and of the back ends that have ended.
    fn sweep(&mut self) -> Result<()> {
        let mut changed = false;
        if self.ledger.banks.len() > 1 {
            let maps = memory_maps(self.ledger.pid())?;
            let mapped: BTreeSet<_> = maps.iter().map(|map| map.inode).collect();
            self.ledger.banks.retain(|&number, bank| {
                let stays = number == 0 || mapped.contains(&bank.inode());
                if !stays {
                    self.block.retire(bank_name(&self.ledger.vm, number));
                    changed = true;
                }
                stays
            });
        }
        for number in self.ledger.banks.keys().copied().collect::<Vec<_>>() {
            let back_ends = &mut self.bank(number).back_ends;
            let count = back_ends.len();
            back_ends.retain(|it| !it.process().has_exited(Duration::ZERO));
            if back_ends.len() < count {
                self.share(number);
                changed = true;
            }
        }
        self.tried.retain(|pid| process_of(*pid).is_ok());
        if changed { self.ledger.save() } else { Ok(()) }
    }

    fn bank(&mut self, number: u32) -> &mut Bank {
        (self.ledger.banks.get_mut(&number)).expect("the number is of one that it has")
    }

    /// Returns once the pager knows where the back ends have a bank now.
    fn share(&self, number: u32) {
        let back_ends = self.ledger.banks[&number].back_ends.clone();
        (self.block).share(bank_name(&self.ledger.vm, number), back_ends);
    }

    fn hold_back_ends(&mut self) -> Result<()> {
        for pid in back_ends::of(self.ledger.pid()) {
            ensure!(
                self.ledger.options.direct_io,
                "refused virtiofsd (process {pid}), which takes the pin test; run the daemon as root"
            );
            if self.tried.insert(pid)
                && let Some(gate) = back_ends::hold(pid)?
            {
                self.ledger.back_end_gates.insert(pid, Arc::new(gate));
                self.ledger.save()?;
            }
        }
        Ok(())
    }

    fn count_back_ends(&mut self) {
        let (vmm, pids) = (self.ledger.pid(), self.ledger.back_end_gates.keys());
        (self.connections).extend(pids.flat_map(|&pid| back_ends::connections(pid, vmm)));
        (self.block).note_back_ends(&self.ledger.vm, self.connections.len());
    }

    fn let_back_end_map(&mut self, gate: &Listener, call: &Held) -> Result<()> {
        let file = gates::path(call).and_then(|path| fs::metadata(path).ok());
        let mut banks = self.ledger.banks.iter();
        let Some((&number, _)) = file.and_then(|file| banks.find(|(_, bank)| bank.is(&file)))
        else {
            gate.allow(call);
            return Ok(());
        };
        let pid = process_of(call.thread)?;
        let of = |bank: &Bank| bank.back_ends.iter().find(|it| it.pid() == pid).cloned();
        // The new mapping may land where an old one was, which the pager must have forgotten.
        self.sweep()?;
        for (&number, _) in (self.ledger.banks.iter()).filter(|(_, bank)| of(bank).is_some()) {
            self.share(number);
        }
        let bank = self.ledger.banks.get(&number).context("it was unplugged")?;
        let (known, ram) = (of(bank), bank.ram.try_clone()?);
        let swap = Swap {
            gate,
            call,
            ram: &ram,
            filters: OwnFilters::Suspended,
            needs_userfaultfd: known.is_none(),
            replaces_descriptor: false,
        };
        let swapped = swap.run(|closed| self.secure(number, pid, known, closed, call.arguments[1]));
        self.share(number);
        swapped.with_context(|| format!("cannot share guest RAM with process {pid}"))
    }

    fn secure(
        &mut self,
        number: u32,
        pid: u32,
        known: Option<Arc<BackEnd>>,
        closed: Closed,
        bytes: u64,
    ) -> Result<()> {
        let bank = self.bank(number);
        if matches!(bank.contents, Contents::Empty) {
            bank.contents = Contents::Wanted;
        }
        let back_end = match closed.userfaultfd {
            Some(userfaultfd) => {
                let back_end = Arc::new(BackEnd::new(pid, userfaultfd)?);
                bank.back_ends.push(Arc::clone(&back_end));
                back_end
            }
            None => known.expect("a new one has a new userfaultfd"),
        };
        back_end.hold(closed.address, bytes)?;
        self.ledger.save()
    }

    /// A back end that waits for a page would never end, and would keep the guest's RAM in DRAM.
    fn end(self) {
        let mut back_ends = Vec::new();
        for (number, bank) in self.ledger.banks {
            back_ends.extend(bank.back_ends);
            if number > 0 {
                self.block.detach(&bank_name(&self.ledger.vm, number));
            }
        }
        drop((self.block, self.ledger.shelf));
        let deadline = Instant::now() + BACK_END_TIMEOUT;
        for process in back_ends.iter().map(|it| it.process()) {
            if !process.has_exited(deadline.saturating_duration_since(Instant::now())) {
                process.kill();
            }
        }
    }
}

/// The threads of a process that wait in a call which a gate may be holding.
fn threads_at_a_gate(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten();
    let waiting = threads.flatten().filter(|thread| {
        let call = fs::read_to_string(thread.path().join("syscall")).unwrap_or_default();
        let number = call.split(' ').next().and_then(|word| word.parse().ok());
        // Of its ioctls, only a vCPU's lasts, and that is never held.
        let runs_vcpu = call.split(' ').nth(2) == Some("0xae80");
        matches!(number, Some(libc::SYS_mmap | libc::SYS_eventfd2 | libc::SYS_sendmsg | libc::SYS_ioctl) if !runs_vcpu)
    });
    (waiting.filter_map(|thread| thread.file_name().to_str()?.parse().ok())).collect()
}
