//! Kills each process, and cuts the link, at each step of a transfer.
//!
//! A fail point holds the step up while the test strikes. A full run tries every victim at every step,
//! and any other run the cases that decide most.

use std::fmt::Debug;
use std::fs;
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bellows_integration_tests::{Daemon, Host, is_full_run, note, spawn_tied};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::link::Link;
use super::site::{Operate, Site};

/// A guest that boots again, or goes back to an image that is out of date, stops at a `wait` too many.
const STEPS: &str = "fill:size=12M wait rewrite:data=numbers wait verify";
const HELD_UP_MS: u64 = 600;
const NONE_YET: &str = "there is none yet";
/// The pager's steps, all of which are within the daemon's `copying`.
const CAPTURE: [&str; 3] = ["capture.begun", "capture.batch", "capture.finishing"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Daemon,
    Pager,
    Vmm,
}

const VICTIMS: [Victim; 3] = [Victim::Daemon, Victim::Pager, Victim::Vmm];

fn points(kind: &str, steps: &[&str]) -> Vec<String> {
    steps.iter().map(|step| format!("{kind}.{step}")).collect()
}

fn saving_points(kind: &str, later: &[&str]) -> Vec<String> {
    let (capture, later) = (CAPTURE.map(String::from), points(kind, later));
    [
        points(kind, &["copying", "frozen", "finishing"]),
        capture.into(),
        later,
    ]
    .concat()
}

fn for_each_case<V: Copy + Debug + PartialEq>(
    (points, victims): (&[String], &[V]),
    always: &[(&str, V)],
    case: impl Fn(&str, V) -> Result<&'static str>,
) -> Result<()> {
    ensure!(
        always
            .iter()
            .all(|(point, _)| points.iter().any(|it| it == point))
    );
    for point in points {
        for &victim in victims {
            if is_full_run() || always.contains(&(point, victim)) {
                let outcome =
                    case(point, victim).with_context(|| format!("{victim:?} at {point}"))?;
                note!("{victim:?} at {point}: {outcome}");
            }
        }
    }
    Ok(())
}

/// Whether a VM that is coming from a snapshot has a VMM and a pager by then.
fn is_launched(point: &str) -> bool {
    let step = point
        .strip_prefix("arrival.")
        .or(point.strip_prefix("resumption."));
    matches!(step, Some("recording" | "releasing" | "answering"))
}

fn hold_up(daemon: &Daemon, point: &str) -> Result<()> {
    daemon.restart_failing(&format!("{point}=1*sleep({HELD_UP_MS})"))
}

/// Starts a command, and returns once `watched` is at `point`.
fn run_to(daemon: &Daemon, line: &str, watched: &Daemon, point: &str) -> Result<Child> {
    let mut command = daemon.prepare(line);
    let mut child = spawn_tied(command.stdout(Stdio::null()).stderr(Stdio::null()))?;
    let (owner, step) = point.split_once('.').context("a point has two parts")?;
    let step = if owner == "capture" { "copying" } else { step };
    watched.wait_for(point, || {
        ensure!(child.try_wait()?.is_none(), "`{line}` ended before {point}");
        Ok(watched.transfers()?.iter().any(|it| it["step"] == step)
            && (point != "capture.finishing" || watched.status("vm")?["state"] == "paused"))
    })?;
    if owner == "capture" {
        thread::sleep(Duration::from_millis(HELD_UP_MS / 6));
    }
    Ok(child)
}

fn strike(daemon: &Daemon, victim: Victim) -> Result<()> {
    match victim {
        Victim::Daemon => daemon.kill_and_restart(),
        Victim::Pager => daemon.kill(daemon.pagers().pop().context("there is no pager")?),
        Victim::Vmm => {
            let vmm = daemon.vmms()?.pop().context("there is no VMM")?;
            Ok(kill(Pid::from_raw(vmm.try_into()?), Signal::SIGKILL)?)
        }
    }
}

/// The VM's status, once nothing is about to change it.
fn at_rest(daemon: &Daemon) -> Result<Value> {
    let mut status = Value::Null;
    daemon.wait_for("the VM to come to rest", || {
        let is_busy = |it: &Value| it["step"] != "waiting" && it["step"] != "checking";
        let is_busy = daemon.transfers()?.iter().any(is_busy);
        status = daemon.status("vm")?;
        let is_alive = daemon.vmms()?.iter().any(|pid| status["vmm_pid"] == *pid);
        Ok(!is_busy
            && match status["state"].as_str() {
                Some("running") => is_alive,
                Some("paused") => is_alive && status["handed_to"].is_string(),
                _ => true,
            })
    })?;
    Ok(status)
}

/// Has the guest rewrite its memory, and stop at its last `wait`.
fn boot(daemon: &Daemon, site: &Site) -> Result<()> {
    daemon
        .boot_small(&[&site.disk("vm.img")?], STEPS)?
        .advance()
}

pub fn a_snapshot_leaves_the_old_file_or_the_new(host: &Host) -> Result<()> {
    let points = saving_points("snapshot", &["placing", "stopping"]);
    let always = [
        ("capture.batch", Victim::Pager),
        ("capture.finishing", Victim::Vmm),
        ("snapshot.frozen", Victim::Daemon),
        ("snapshot.stopping", Victim::Daemon),
    ];
    for_each_case((&points, &VICTIMS), &always, |point, victim| {
        let site = Site::new(host)?;
        let (daemon, file) = (site.daemon()?, site.path("vm.snap"));
        hold_up(&daemon, point)?;
        boot(&daemon, &site)?;
        fs::write(&file, "the old file")?;
        let stops = point == "snapshot.stopping";
        let line = format!("snapshot vm {file} {}", if stops { "--stop" } else { "" });
        let mut command = run_to(&daemon, &line, &daemon, point)?;
        strike(&daemon, victim)?;
        let (succeeded, status) = (command.wait()?.success(), at_rest(&daemon)?);
        match status["state"].as_str() {
            Some("running") => daemon.expect_intact("vm")?,
            Some("failed") if victim == Victim::Vmm => {}
            Some("stopped") if stops => {}
            _ => bail!("the VM is {status}"),
        }
        daemon.run("rm vm")?;
        ensure!(site.files("")? == ["token", "vm.img", "vm.snap"]);
        let is_new = fs::read(&file)? != b"the old file";
        ensure!(is_new == succeeded || (is_new && victim == Victim::Daemon));
        if is_new {
            daemon.run(&format!("restore {file}"))?;
            daemon.expect_intact("vm")?;
        }
        daemon.finish()?;
        Ok(if is_new {
            "the new file"
        } else {
            "the old file"
        })
    })
}

pub fn a_suspended_vm_never_goes_back_in_time(host: &Host) -> Result<()> {
    let waking = points(
        "resumption",
        &["verifying", "launching", "recording", "releasing"],
    );
    let points = [
        saving_points("suspension", &["recording", "stopping"]),
        waking,
    ]
    .concat();
    let always = [
        ("suspension.recording", Victim::Daemon),
        ("suspension.stopping", Victim::Daemon),
        ("resumption.recording", Victim::Vmm),
        ("resumption.releasing", Victim::Daemon),
    ];
    for_each_case((&points, &VICTIMS), &always, |point, victim| {
        if point.starts_with("resumption") && victim != Victim::Daemon && !is_launched(point) {
            return Ok(NONE_YET);
        }
        let site = Site::new(host)?;
        let daemon = site.daemon()?;
        hold_up(&daemon, point)?;
        boot(&daemon, &site)?;
        let mut line = "suspend vm";
        if point.starts_with("resumption") {
            daemon.run(line)?;
            line = "start vm";
        }
        let mut command = run_to(&daemon, line, &daemon, point)?;
        strike(&daemon, victim)?;
        command.wait()?;
        let status = at_rest(&daemon)?;
        let suspended = status["suspended"] == true;
        ensure!(daemon.state_dir().join("vms/vm.snapshot").exists() == suspended);
        let outcome = match status["state"].as_str() {
            Some("running") if !suspended => "it runs",
            Some("stopped" | "failed") if suspended => {
                ensure!(daemon.vmms()?.is_empty());
                daemon.run("start vm")?;
                "it is suspended"
            }
            // Until the image counts, the VMM has the only copy.
            Some("failed") if victim == Victim::Vmm && !point.ends_with("recording") => {
                return daemon.finish().map(|()| "it ended with its VMM");
            }
            _ => bail!("the VM is {status}"),
        };
        daemon.expect_intact("vm")?;
        daemon.finish()?;
        Ok(outcome)
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Source(Victim),
    Destination(Victim),
    Link,
}

pub fn a_migration_leaves_one_vm_whatever_dies_at_any_step(host: &Host) -> Result<()> {
    let leaving = saving_points(
        "migration",
        &["recording", "committing", "deleting", "asking"],
    );
    let steps = [
        "receiving",
        "checking",
        "launching",
        "recording",
        "releasing",
        "answering",
    ];
    let mut sides = vec![Side::Link];
    sides.extend(
        VICTIMS
            .iter()
            .flat_map(|it| [Side::Destination(*it), Side::Source(*it)]),
    );
    let points = [leaving, points("arrival", &steps)].concat();
    let always = [
        ("capture.batch", Side::Link),
        ("migration.finishing", Side::Destination(Victim::Daemon)),
        ("migration.committing", Side::Source(Victim::Daemon)),
        ("arrival.recording", Side::Destination(Victim::Daemon)),
        ("arrival.recording", Side::Destination(Victim::Vmm)),
        ("arrival.releasing", Side::Source(Victim::Daemon)),
        ("arrival.releasing", Side::Destination(Victim::Daemon)),
        ("arrival.answering", Side::Link),
    ];
    for_each_case((&points, &sides), &always, |point, side| match side {
        Side::Destination(Victim::Pager | Victim::Vmm)
            if !is_launched(point) && point != "migration.deleting" =>
        {
            Ok(NONE_YET)
        }
        _ => migrate(host, point, side),
    })
}

fn migrate(host: &Host, point: &str, side: Side) -> Result<&'static str> {
    let site = Site::new(host)?;
    let (a, b) = (site.daemon()?, site.daemon()?);
    let watched = if point.starts_with("arrival") { &b } else { &a };
    hold_up(watched, point)?;
    boot(&a, &site)?;
    let link = Link::to(b.address()?)?;
    let line = format!("migrate vm --to {}", link.address);
    let mut command = run_to(&a, &line, watched, point)?;
    match side {
        Side::Source(victim) => strike(&a, victim)?,
        Side::Destination(victim) => strike(&b, victim)?,
        Side::Link => {
            link.cut();
            thread::sleep(Duration::from_millis(HELD_UP_MS + 200));
        }
    }
    link.mend(b.address()?);
    let runs = |daemon: &Daemon| anyhow::Ok(daemon.status("vm")?["state"] == "running");
    a.wait_for("the command to end", || {
        let is_alive = |daemon: &Daemon| anyhow::Ok(runs(daemon)? && !daemon.vmms()?.is_empty());
        ensure!(!(is_alive(&b)? && is_alive(&a)?), "both run");
        Ok(command.try_wait()?.is_some())
    })?;
    let (succeeded, here, there) = (command.wait()?.success(), at_rest(&a)?, at_rest(&b)?);
    ensure!(succeeded == here.is_null(), "the source has {here}");
    if here["handed_to"].is_string() {
        ensure!(
            side == Side::Source(Victim::Daemon),
            "only a new daemon cannot ask again"
        );
        let reason = a.expect_state("vm", "paused")?["reason"].to_string();
        ensure!(reason.contains(&link.address.to_string()), "{reason}");
        for verb in ["resume", "start", "reboot", "stop", "suspend"] {
            a.refuses(&format!("{verb} vm"), "resume --force vm")?;
        }
    }
    // An arrival that was never committed is still booked, and shows as starting.
    if there["state"] == "starting" {
        let _ = b.run("rm vm");
    }
    let outcome = match (here["state"].as_str(), b.status("vm")?["state"].as_str()) {
        (Some("running"), None) => a.expect_intact("vm").map(|()| "it runs on at the source"),
        (None, Some("running")) => b.expect_intact("vm").map(|()| "it has moved"),
        (Some("paused"), Some("running")) => {
            // The destination has its disk, so even force does not make two of it.
            if is_full_run() {
                a.refuses("resume vm --force", "may have its disks locked")?;
            }
            a.run("rm vm")?;
            b.expect_intact("vm")
                .map(|()| "it has moved, and is paused at the source")
        }
        (Some("paused"), None) => {
            a.run("resume vm --force")?;
            a.expect_intact("vm").map(|()| "it is paused at the source")
        }
        (Some("failed"), None) if side == Side::Source(Victim::Vmm) => Ok("it ended with its VMM"),
        (None, Some("failed")) if side == Side::Destination(Victim::Vmm) => {
            ensure!(
                !point.ends_with("recording"),
                "the source was let go too early"
            );
            Ok("it ended with its new VMM")
        }
        _ => bail!("the source has {here}, and the destination {there}"),
    }?;
    a.finish().and(b.finish())?;
    Ok(outcome)
}
