//! The source's side of a migration.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use bellows_api::{
    Migrated, Migration, Name, Refusal, Size, State, VmStatus, conflict, failed, invalid,
};
use bellows_runtime::Freeze;
use hyper::StatusCode;

use super::peer::Peer;
use super::protocol::{NewArrival, Ticket, Verdict};
use super::upload::Upload;
use crate::daemon::Daemon;
use crate::entries::Handle;
use crate::snapshots::saving::Saving;
use crate::transfers::Claim;

/// The destination may have to build the default image, and wait for DRAM.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a commit is repeated. A destination that has not had it by then has forgotten the arrival.
const COMMIT_PATIENCE: Duration = Duration::from_secs(30);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
const COMMIT_RETRY: Duration = Duration::from_millis(200);
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(2);

impl Daemon {
    /// Returns once the VM runs on the other host, and is gone from this one.
    pub fn migrate(&self, name: &str, request: &Migration) -> Result<Migrated, Refusal> {
        if request.dram.is_some() && request.block.is_some() {
            return Err(invalid("block", "give dram or block, not both"));
        }
        self.vm(name)?;
        let (token, ca) = (request.token.as_deref(), request.ca.as_deref());
        let mut peer = Peer::new(&request.to, token, ca, &self.settings.credentials)?;
        self.send(name, &mut peer, request.dram, request.block.as_ref())
    }

    /// The same, to a peer that has been checked.
    pub fn send(
        &self,
        name: &str,
        peer: &mut Peer,
        dram: Option<Size>,
        block: Option<&String>,
    ) -> Result<Migrated, Refusal> {
        let (started, host) = (Instant::now(), peer.to_string());
        let stays = |why: anyhow::Error| {
            conflict(None, format!("cannot move VM {name:?} to {host}: {why:#}"))
        };
        let mut saving = self.begin_saving(name, "migration")?;
        let arrival = NewArrival {
            definition: saving.manifest.definition.clone(),
            labels: saving.manifest.labels.clone(),
            home: saving.manifest.home.clone(),
            dram,
            block: block.cloned(),
            own_disks: self.state.lock().own_disks(name).map_err(failed)?,
        };
        saving.claim.step("asking");
        let path = announce(peer, &arrival).map_err(stays)?;
        let handed = upload(peer, &path, &mut saving).and_then(|uploaded| {
            saving.claim.step("recording");
            saving.claim.check()?;
            self.hand_over(name, &host)?;
            Ok(uploaded)
        });
        let (sent_bytes, freeze) = handed.map_err(|error| {
            withdraw(peer, &path);
            stays(error)
        })?;
        match commit(peer, &path, &saving.claim) {
            Ok(Verdict::Arrived) => {}
            Ok(Verdict::Refused(why)) => {
                self.amend_record(name, |record| record.handed_to = None)?;
                drop(freeze);
                self.let_go(name)?;
                return Err(stays(anyhow!(why)));
            }
            Err(error) => {
                let record = self.books.lock().vm(name)?.record.clone();
                let hold = record.and_then(|it| it.hold(name)).unwrap_or_default();
                let detail = format!("VM {name:?} stays paused: {hold} ({error:#})");
                return Err(failed(detail));
            }
        }
        let pause_seconds = freeze.elapsed().as_secs_f64();
        saving.claim.step("deleting");
        self.remove_vm(name).map_err(|refusal| {
            failed(format!(
                "VM {name:?} runs on {host}; remove its copy here ({refusal})"
            ))
        })?;
        Ok(Migrated {
            sent_bytes,
            seconds: started.elapsed().as_secs_f64(),
            pause_seconds,
        })
    }

    /// From here on neither this daemon nor the next lets the VM run.
    fn hand_over(&self, name: &str, host: &str) -> Result<(), Refusal> {
        self.amend_record(name, |record| record.handed_to = Some(host.to_owned()))?;
        let books = self.books.lock();
        let entry = books.vm(name)?;
        if let (Handle::Live(vm, _), Some(record)) = (&entry.handle, &entry.record) {
            vm.hold(record.hold(name));
        }
        Ok(())
    }

    /// Resumes a VM, even if it was handed to another host. One that has ended can be started again.
    pub fn take_back(&self, name: &str) -> Result<VmStatus, Refusal> {
        let Some(host) = self.vm(name)?.handed_to else {
            return self.set_paused(name, false);
        };
        let _claim = self.books.lock().transfers.begin(name, "resumption")?;
        self.amend_record(name, |record| record.handed_to = None)?;
        if let Handle::Live(vm, _) = &self.books.lock().vm(name)?.handle {
            vm.set_paused(false);
        }
        let status = self.let_go(name)?;
        if status.state == State::Paused && !status.blocked {
            // Otherwise it would start by itself, whenever the other copy lets go of a disk.
            self.hand_over(name, &host)?;
            let detail = format!("VM {name:?} cannot go on; {host} may have its disks locked");
            return Err(conflict(None, detail));
        }
        Ok(status)
    }
}

/// Has the destination book the VM. Returns the arrival's path.
fn announce(peer: &mut Peer, arrival: &NewArrival) -> Result<String> {
    let (connection, body) = (peer.connect()?, serde_json::to_vec(arrival)?);
    let answer = peer.ask(connection, ("POST", "/v1/arrivals"), body, ARRIVAL_TIMEOUT)?;
    ensure!(
        answer.status != StatusCode::NOT_FOUND,
        "it is no Bellows daemon, or one that is too old to take a VM"
    );
    let Ticket { ticket } = answer.parse()?;
    ensure!(ticket.parse::<Name>().is_ok(), "its ticket is malformed");
    Ok(format!("/v1/arrivals/{ticket}"))
}

fn upload(peer: &mut Peer, path: &str, saving: &mut Saving) -> Result<(u64, Freeze)> {
    let connection = peer.connect()?;
    let body = Upload::begin(peer, connection, &format!("{path}/snapshot"))?;
    let (copied, freeze) = saving.copy(body)?;
    let (body, bytes) = copied.finish()?;
    body.finish()?;
    Ok((bytes, freeze))
}

/// The destination would also forget the arrival by itself.
fn withdraw(peer: &mut Peer, path: &str) {
    if let Ok(connection) = peer.connect() {
        let _ = peer.ask(connection, ("DELETE", path), Vec::new(), WITHDRAWAL_TIMEOUT);
    }
}

/// An error means that the destination may be running the VM.
fn commit(peer: &mut Peer, path: &str, claim: &Claim) -> Result<Verdict> {
    claim.step("committing");
    let (path, deadline) = (format!("{path}/commit"), Instant::now() + COMMIT_PATIENCE);
    let mut was_sent = false;
    loop {
        let answer = peer.connect().and_then(|connection| {
            was_sent = true;
            peer.ask(connection, ("POST", &path), Vec::new(), COMMIT_TIMEOUT)
        });
        let error = match answer {
            Ok(answer) if answer.status == StatusCode::NO_CONTENT => return Ok(Verdict::Arrived),
            Ok(answer) if answer.status == StatusCode::GONE => {
                return Ok(Verdict::Refused(answer.detail()));
            }
            // Any other status may be a proxy's, or that of a daemon which cannot tell.
            Ok(answer) => anyhow!(answer.detail()),
            Err(error) if !was_sent => return Ok(Verdict::Refused(format!("{error:#}"))),
            Err(error) => error,
        };
        if Instant::now() >= deadline || claim.check().is_err() {
            return Err(error);
        }
        thread::sleep(COMMIT_RETRY);
    }
}
