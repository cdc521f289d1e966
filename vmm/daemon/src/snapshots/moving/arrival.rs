//! The destination's side of a migration. An arrival is only in memory, so a restart forgets it.

use std::io::{self, Write};
use std::thread;
use std::time::Instant;

use axum::body::Bytes;
use bellows_api::{NewVm, Refusal, VmSpec, conflict, failed, invalid};
use bellows_runtime::Kinship;
use rustix::rand::{GetRandomFlags, getrandom};

use super::expected::Arrival;
use super::protocol::{NewArrival, Receipt, SILENCE, Ticket, Verdict};
use crate::daemon::Daemon;
use crate::snapshots::files::NewFile;
use crate::snapshots::source::Opened;
use crate::starting::driver_for;

const UNKNOWN: &str = "the destination no longer expects the VM";
const SHARED_DISKS: &str = "both hosts must have the same file at that path, on shared storage";

impl Daemon {
    /// Checks and books a VM that another daemon wants to send.
    pub fn expect_arrival(&self, announced: NewArrival) -> Result<Ticket, Refusal> {
        let request = NewVm {
            labels: announced.labels,
            ..announced.definition
        };
        let mut spec = VmSpec::of(&request)?;
        driver_for(&request, &spec)?;
        let (dram, block) = (announced.dram, announced.block.as_ref());
        let source = announced.home.source(spec.memory_bytes, dram, block)?;
        let mut own_disks = announced.own_disks;
        own_disks.retain(|own| spec.disks.iter().any(|disk| disk.path == own.path));
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty()).map_err(failed)?;
        // What can take long is done while the guest still runs.
        (self.settings.default_image)(&mut spec).map_err(failed)?;
        // Its source has come back, and has no use for its earlier ticket.
        self.forget_arrivals(|earlier| earlier.request.name == request.name);
        let (booking, claim) = self.expect_vm(&spec, &source, "arrival")?;
        let block = self.vm(&request.name)?.block.unwrap_or_default();
        (self.wait_for_vacancy(&block)).inspect_err(|_| drop(self.release(&request.name)))?;
        claim.step("waiting");
        let arrival = Arrival {
            request,
            own_disks,
            booking,
            claim,
            heard_at: Instant::now(),
            received: None,
        };
        let ticket = hex::encode(random);
        self.arrivals.add(ticket.clone(), arrival);
        Ok(Ticket { ticket })
    }

    /// Takes the VM's snapshot. If that fails, the arrival is forgotten.
    pub fn receive(
        &self,
        ticket: &str,
        chunks: impl Iterator<Item = io::Result<Bytes>>,
    ) -> Result<Receipt, Refusal> {
        let unknown = || Refusal::NotFound(UNKNOWN.to_owned());
        let slot = self.arrivals.find(ticket).ok_or_else(unknown)?;
        let mut slot = slot.lock();
        let arrival = slot.as_mut().ok_or_else(unknown)?;
        let outcome = self.store_snapshot(arrival, chunks);
        arrival.heard_at = Instant::now();
        if let Some(arrival) = slot.take_if(|_| outcome.is_err()) {
            self.release(&arrival.request.name);
        }
        outcome
    }

    fn store_snapshot(
        &self,
        arrival: &mut Arrival,
        chunks: impl Iterator<Item = io::Result<Bytes>>,
    ) -> Result<Receipt, Refusal> {
        let (claim, mut receipt) = (&arrival.claim, Receipt::default());
        claim.step("receiving");
        let mut file = claim.watch(NewFile::inside(&self.settings.spill_dir).map_err(failed)?);
        for chunk in chunks {
            let chunk = chunk.map_err(|error| conflict(None, error))?;
            (file.write_all(&chunk))
                .map_err(|error| failed(format!("cannot store the snapshot: {error}")))?;
            receipt.add(&chunk);
            claim.advance(receipt.bytes, 0);
        }
        claim.step("checking");
        let opened = Opened::at(&file.inner.path()).map_err(|error| invalid("snapshot", error))?;
        if opened.request() != arrival.request {
            return Err(invalid(
                "snapshot",
                "it is not of the VM that was announced",
            ));
        }
        opened.manifest.check_disks(SHARED_DISKS)?;
        arrival.received = Some((opened, file.inner));
        Ok(receipt)
    }

    /// Lets the VM run here. An error means that the daemon cannot tell whether it has.
    pub fn commit_arrival(&self, ticket: &str) -> Result<Verdict, Refusal> {
        let slot = self.arrivals.find(ticket);
        // A commit that is repeated waits here for the first.
        let mut slot = slot.as_ref().map(|it| it.lock());
        if let Some(arrival) = slot.as_mut().and_then(|it| it.take()) {
            return Ok(match self.take_over(arrival, ticket) {
                Ok(()) => Verdict::Arrived,
                Err(refusal) => Verdict::Refused(refusal.to_string()),
            });
        }
        let state = self.state.lock();
        let is_here = (self.books.lock().vms.values())
            .any(|vm| vm.record.as_ref().and_then(|it| it.ticket.as_deref()) == Some(ticket));
        Ok(match is_here || state.has_ticket(ticket).map_err(failed)? {
            true => Verdict::Arrived,
            false => Verdict::Refused(UNKNOWN.to_owned()),
        })
    }

    /// Fails only before the record is stored, which is before the guest has run.
    fn take_over(&self, arrival: Arrival, ticket: &str) -> Result<(), Refusal> {
        let (request, claim) = (&arrival.request, &arrival.claim);
        let name = &request.name;
        let received = arrival
            .received
            .ok_or_else(|| conflict(None, "no snapshot has come"));
        // The source's operator may have taken the VM back meanwhile.
        let checked = received.and_then(|it| it.0.manifest.check_disks(SHARED_DISKS).map(|()| it));
        let (opened, mut file) = checked.inspect_err(|_| drop(self.release(name)))?;
        let mut from = opened.resumption(Kinship::Same, claim);
        from.ticket = Some(ticket.to_owned());
        self.revive(arrival.booking, request, &opened, from)?;
        claim.step("releasing");
        let _ = self.let_go(name);
        if let Err(error) = self.state.lock().save_own_disks(name, arrival.own_disks) {
            tracing::warn!(vm = name, "its disks will outlast it: {error:#}");
        }
        // This only frees the page cache, for which the source need not wait.
        let _ = (thread::Builder::new().name("arrival".into())).spawn(move || file.sync());
        claim.step("answering");
        Ok(())
    }

    /// Forgets an arrival that has not been committed.
    pub fn withdraw_arrival(&self, ticket: &str) -> Result<(), Refusal> {
        let arrival = self.arrivals.find(ticket).and_then(|it| it.lock().take());
        let arrival = arrival.ok_or_else(|| Refusal::NotFound(UNKNOWN.to_owned()))?;
        self.release(&arrival.request.name);
        Ok(())
    }

    pub fn forget_silent_arrivals(&self) {
        self.forget_arrivals(|it| it.heard_at.elapsed() >= SILENCE || it.claim.check().is_err());
    }

    fn forget_arrivals(&self, is_due: impl Fn(&Arrival) -> bool) {
        for arrival in self.arrivals.take_idle(is_due) {
            self.release(&arrival.request.name);
        }
    }
}
