//! A running VM goes from one daemon to another.

use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Guest, Host, MIB, RESERVED_PER_VM, note, number, spawn_tied};
use bellows_workload::Event;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::{Value, json};

use super::link::Link;
use super::restoring::WRITING;
use super::site::{Operate, SMALL, Site, TOKEN};
use crate::selling::books;

const DRAM: u64 = 64 * MIB;

pub fn a_guest_that_writes_moves_there_and_back(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (a, b, seed) = (site.daemon()?, site.daemon()?, site.path("user-data"));
    fs::write(&seed, "#cloud-config\n")?;
    let empty = books(a.api())?;
    let request = json!({"name": "vm", "memory": "256M", "dram": DRAM, "labels": {"a": "b"},
        "disks": [site.disk("vm.img")?], "cloud_init": seed});
    let steps = format!("fill:size=128M wait {WRITING} wait verify wait verify");
    let mut vm = a.boot_bare(request, &steps)?;
    fs::remove_file(&seed)?;
    a.run("set vm --keep-unused 1M")?;
    let definition = a.api().get("/v1/vms/vm/definition")?;
    vm.send("")?;
    vm.next_record()?;
    let request = json!({"to": b.address()?.to_string(), "dram": "48M"});
    let moved = a.api().post("/v1/vms/vm/migrate", &request)?;
    note!("{moved}");
    ensure!(
        number(&moved, "sent_bytes")? < 128 * MIB,
        "the pages did not go compressed"
    );
    ensure!(books(a.api())? == empty && a.vmms()?.is_empty());
    drop(vm);

    let mut vm = b.resumed("vm", Guest::Bare)?;
    vm.await_event(Event::Waiting)?;
    vm.advance()?;
    vm.expect_peak_within(48 * MIB)?;
    drop(vm);
    b.run(&format!(
        "migrate vm --to http://localhost:{}/",
        a.address()?.port()
    ))?;
    let status = a.expect_state("vm", "running")?;
    ensure!(status["labels"] == json!({"a": "b"}) && status["dram_bytes"] == 48 * MIB);
    ensure!(a.api().get("/v1/blocks/vm")?["keep_unused_bytes"] == MIB);
    ensure!(a.api().get("/v1/vms/vm/definition")? == definition);
    a.expect_intact("vm")?;
    ensure!(!a.log()?.contains(TOKEN) && !b.log()?.contains(TOKEN));
    a.finish().and(b.finish())
}

/// Writes a certificate as `openssl req -x509` makes one, and returns the settings that use it.
fn certify(site: &Site, name: &str) -> Result<String> {
    let (key, mut terms) = (
        KeyPair::generate()?,
        CertificateParams::new(["localhost".into()])?,
    );
    terms.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let [cert_file, key_file] = ["crt", "key"].map(|end| site.path(&format!("{name}.{end}")));
    fs::write(&cert_file, terms.self_signed(&key)?.pem())?;
    fs::write(&key_file, key.serialize_pem())?;
    Ok(format!("tls_cert = {cert_file:?}\ntls_key = {key_file:?}"))
}

pub fn only_a_trusted_daemon_with_room_gets_the_vm(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let tls = certify(&site, "fleet")?;
    certify(&site, "stranger")?;
    let (a, b) = (site.daemon()?, site.daemon_with(128 * MIB, &tls)?);
    let c = site.daemon_with(128 * MIB, &tls)?;
    let (empty, port) = (books(b.api())?, b.address()?.port());
    let [fleet, stranger] = ["fleet.crt", "stranger.crt"].map(|name| site.path(name));
    let wrong = site.path("wrong");
    fs::write(&wrong, "a-token-for-another-daemon")?;
    drop(a.boot_small(&[], SMALL)?);
    let trusted = format!("localhost:{port} --ca-file {fleet}");
    for (flags, words) in [
        (format!("localhost:{port}"), "UnknownIssuer"),
        (
            format!("localhost:{port} --ca-file {stranger}"),
            "UnknownIssuer",
        ),
        (
            format!("127.0.0.1:{port} --ca-file {fleet}"),
            "not valid for name",
        ),
        (
            format!("localhost:{port} --ca-file {wrong}"),
            "no certificate",
        ),
        (
            format!("{trusted} --token-file {wrong}"),
            "token is missing or wrong",
        ),
        (format!("{trusted} --dram 120M"), "for sale"),
        (format!("{trusted} --block absent"), "no block named"),
        (format!("{}", a.address()?), "already"),
        ("localhost".to_owned(), "HOST:PORT"),
    ] {
        a.refuses(&format!("migrate vm --to {flags}"), words)?;
        a.expect_state("vm", "running")?;
        ensure!(books(b.api())? == empty);
    }
    a.run(&format!("migrate vm --to {trusted}"))?;
    // Daemons that have the same certificate need no flag.
    b.run(&format!(
        "migrate vm --to localhost:{}",
        c.address()?.port()
    ))?;
    c.expect_intact("vm")?;
    a.finish().and(b.finish()).and(c.finish())
}

type Ending<'a> = &'a dyn Fn(&str) -> Result<()>;

pub fn an_arrival_is_decided_once(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (a, b) = (site.daemon()?, site.daemon()?);
    let empty = books(b.api())?;
    drop(a.boot_small(&[], SMALL)?);
    let arrival = json!({"definition": a.api().get("/v1/vms/vm/definition")?, "labels": {},
        "home": {"own": {"dram": "36M"}}, "own_disks": []});
    let announce = || -> Result<String> {
        let ticket = b.api().post("/v1/arrivals", &arrival)?["ticket"].take();
        ensure!(b.api().get("/v1/host")?["sold_bytes"] == 36 * MIB);
        Ok(format!(
            "/v1/arrivals/{}",
            ticket.as_str().context("there is no ticket")?
        ))
    };
    let commit = |path: &str| -> Result<u16> {
        Ok((b
            .api()
            .request("POST", &format!("{path}/commit"), &Value::Null)?)
        .status)
    };
    let endings: [Ending; 5] = [
        &|_| Ok(()),
        &|path| b.api().delete(path),
        &|_| b.kill_and_restart(),
        &|_| b.refuses("rm vm", "no VM named"),
        &|path| {
            let answer =
                b.api()
                    .request("PUT", &format!("{path}/snapshot"), &json!("no snapshot"))?;
            ensure!(answer.status == 422, "{answer:?}");
            Ok(())
        },
    ];
    for end in endings {
        let path = announce()?;
        end(&path)?;
        ensure!(commit(&path)? == 410 && books(b.api())? == empty);
    }

    // A source that comes back is not kept out by its own earlier attempt.
    let earlier = announce()?;
    a.run(&format!("migrate vm --to {}", b.address()?))?;
    let record = fs::read(b.state_dir().join("vms/vm.json"))?;
    let ticket = serde_json::from_slice::<Value>(&record)?["ticket"].take();
    let path = format!(
        "/v1/arrivals/{}",
        ticket.as_str().context("there is no ticket")?
    );
    ensure!(commit(&path)? == 204 && commit(&earlier)? == 410);
    // The VM may run on a third host by now, so its source must never hear that it did not arrive.
    b.run("rm vm")?;
    b.kill_and_restart()?;
    ensure!(commit(&path)? == 204 && books(b.api())? == empty);
    a.finish().and(b.finish())
}

pub fn a_commit_with_no_answer_leaves_the_source_paused(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (a, b) = (site.daemon()?, site.daemon()?);
    a.restart_failing("migration.committing=sleep(1000)")?;
    let (link, empty) = (Link::to(b.address()?)?, books(b.api())?);
    drop(a.boot_small(&[&site.disk("vm.img")?], SMALL)?);
    let mut command = a.prepare(&format!("migrate vm --to {}", link.address));
    let moving = spawn_tied(command.stderr(Stdio::piped()))?;
    a.wait_for("the hand-over", || {
        Ok(a.status("vm")?["handed_to"].is_string())
    })?;
    link.cut();
    let said = String::from_utf8(moving.wait_with_output()?.stderr)?;
    ensure!(
        said.contains("stays paused") && said.contains("resume --force vm"),
        "{said}"
    );
    a.expect_state("vm", "paused")?;
    ensure!(books(b.api())? == empty, "the arrival was not forgotten");
    a.refuses("drain", "the host still has vm")?;
    a.run("resume vm --force")?;
    a.expect_intact("vm")?;
    a.finish().and(b.finish())
}

pub fn a_drain_moves_what_it_can_and_suspends_the_rest(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let room_for_one = || site.daemon_with(36 * MIB + RESERVED_PER_VM, "");
    let (a, b, c) = (site.daemon()?, room_for_one()?, room_for_one()?);
    let file = site.path("vm.snap");
    drop(a.boot_small(&[&site.disk("vm.img")?], SMALL)?);
    a.run(&format!("snapshot vm {file} --stop"))?;
    a.run(&format!("clone {file} --count 3 --block implicit"))?;
    for daemon in [&a, &b, &c] {
        daemon.run("block create pool --dram 36M")?;
    }
    let (first, second) = (b.address()?, c.address()?);
    let said = a.run(&format!("drain --block pool --to {first} {second}"))?;
    let lines: Vec<_> = said.lines().collect();
    let moved = [
        format!("vm-1: migrated to {first}"),
        format!("vm-2: migrated to {second}"),
    ];
    ensure!(lines.len() == 3 && lines[..2] == moved, "{said}");
    ensure!(
        lines[2].starts_with("vm-3: suspended: ") && lines[2].contains("would need"),
        "{said}"
    );
    ensure!(a.vmms()?.is_empty() && a.run("drain")? == "no VM is running\n");

    // A clone's disk goes with it, and is deleted by the daemon that deletes it.
    ensure!(site.files("-vm.img")?.len() == 3);
    b.expect_intact("vm-1")?;
    b.run("rm vm-1")?;
    ensure!(site.files("-vm.img")? == ["vm-2-vm.img", "vm-3-vm.img"]);
    a.finish().and(b.finish()).and(c.finish())
}
