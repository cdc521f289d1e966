//! A real Nomad, with the job and the configuration that are shipped: a server and two clients.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use bellows_integration_tests::{
    Daemon, GRACE, Host, MIB, RESERVED_PER_VM, Reading, Server, installed, isolate, mib, note,
    number, output, scratch,
};
use serde_json::Value;

const JOB: &str = include_str!("../../../deploy/nomad/vm.nomad.hcl");
const SERVER: &str = include_str!("../../../deploy/nomad/server.hcl");
const CLIENT: &str = include_str!("../../../deploy/nomad/client.hcl");

const DRAM: u64 = 64 * MIB;
/// Each client has room for two purchases, and not for the memory of even one guest.
const CLIENT_DRAM: u64 = 160 * MIB;

/// Starts agent number `index`, whose ports end in that digit's tens.
fn agent(host: &Host, dir: &Path, index: usize, shipped: &str, own: &str) -> Result<Server> {
    let dir = dir.join(format!("agent{index}"));
    fs::create_dir(&dir)?;
    let (port, data) = (4646 + 10 * index, dir.join("data"));
    let settings = format!(
        r#"
name = "agent{index}"
data_dir = {data:?}
bind_addr = "127.0.0.1"
disable_update_check = true
advertise {{
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}}
ports {{
  http = {port}
  rpc = {}
  serf = {}
}}
consul {{
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}}
{own}"#,
        port + 1,
        port + 2
    );
    fs::write(dir.join("shipped.hcl"), shipped)?;
    fs::write(dir.join("test.hcl"), settings)?;
    let mut command = Command::new(installed("nomad")?);
    let programs = host.binary().parent().unwrap_or(host.binary());
    command.env(
        "PATH",
        format!("{}:{}", programs.display(), std::env::var("PATH")?),
    );
    Server::start(
        command.args(["agent", "-config"]).arg(&dir),
        &dir.join("log"),
    )
}

fn nomad() -> Result<Command> {
    let mut command = Command::new(installed("nomad")?);
    command.env("NOMAD_ADDR", "http://127.0.0.1:4646");
    Ok(command)
}

/// Null while the server is starting.
fn get(path: &str) -> Result<Value> {
    let text = output(nomad()?.args(["operator", "api", path])).unwrap_or_default();
    Ok(text.parse().unwrap_or_default())
}

fn matching(list: Value, key: &str, value: &str) -> Vec<Value> {
    let items = list.as_array().into_iter().flatten();
    items.filter(|item| item[key] == value).cloned().collect()
}

pub fn vms_are_placed_by_the_dram_that_they_buy(host: &Host) -> Result<()> {
    installed("nomad")?;
    let kernel = bellows_images::bare_image()?;
    isolate(&["/run"])?;
    let dir = scratch()?;
    // The daemons could admit a third VM, so it is Nomad that holds one back.
    let start = || Daemon::start(host, 3 * (DRAM + RESERVED_PER_VM), "");
    let daemons = [start()?, start()?];
    let own = "server {\n enabled = true\n bootstrap_expect = 1\n}";
    let mut agents = vec![agent(host, dir.path(), 0, SERVER, own)?];
    for (index, daemon) in (1..).zip(&daemons) {
        let shipped = CLIENT.replace(
            "/run/bellows/bellows.sock",
            &daemon.socket().to_string_lossy(),
        );
        let own = format!(
            r#"
client {{
  enabled = true
  servers = ["127.0.0.1:4647"]
  network_interface = "lo"
  cpu_total_compute = 4000
  memory_total_mb = {}
  options = {{
    "driver.allowlist" = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,env_hetzner,consul,vault"
  }}
}}"#,
            CLIENT_DRAM / MIB
        );
        agents.push(agent(host, dir.path(), index, &shipped, &own)?);
    }
    host.wait_for("two clients", || {
        Ok(matching(get("/v1/nodes")?, "Status", "ready").len() == 2)
    })?;

    fs::write(dir.path().join("vm.nomad.hcl"), JOB)?;
    let variables = format!(
        r#"
dram = 64
memory = 256
count = 5
kernel = {kernel:?}
cmdline = "fill:size=128M verify sleep:seconds=900"
qemu_args = ["-cpu", "max"]"#
    );
    fs::write(dir.path().join("variables"), variables)?;
    let run = [
        "job",
        "run",
        "-detach",
        "-var-file=variables",
        "vm.nomad.hcl",
    ];
    output(nomad()?.args(run).current_dir(&dir))?;
    let running = || {
        Ok::<_, anyhow::Error>(matching(
            get("/v1/job/vm/allocations")?,
            "ClientStatus",
            "running",
        ))
    };
    host.wait_for("four VMs", || Ok(running()?.len() == 4))?;
    for allocation in running()? {
        let id = allocation["ID"].as_str().unwrap_or_default();
        host.wait_for("a guest to check its data", || {
            let log = output(nomad()?.args(["alloc", "logs", id])).unwrap_or_default();
            ensure!(!log.contains("corrupt"), "{log}");
            Ok(log.contains("done step=verify"))
        })?;
    }
    for daemon in &daemons {
        let vms = matching(daemon.api().get("/v1/vms")?, "state", "running");
        ensure!(vms.len() == 2, "{vms:?}");
        for vm in vms {
            ensure!(vm["dram_bytes"] == DRAM && vm["memory_bytes"] == 256 * MIB);
            let held = Reading::of_pager(number(&vm, "pager_pid")?.try_into()?)?.total();
            note!("{} holds 128 MiB in {}", vm["name"], mib(held));
            ensure!(held.max(number(&vm, "peak_used_bytes")?) <= DRAM + GRACE);
        }
    }
    ensure!(get("/v1/job/vm/summary")?["Summary"]["vm"]["Queued"] == 1);
    let status = output(nomad()?.args(["job", "status", "vm"]))?;
    ensure!(
        status.contains(r#"Dimension "memory" exhausted on 2 nodes"#),
        "{status}"
    );

    output(nomad()?.args(["job", "stop", "-detach", "vm"]))?;
    for daemon in daemons {
        daemon.wait_for("the VMs to leave", || {
            Ok(daemon.api().get("/v1/host")?["vms"] == 0)
        })?;
        daemon.finish()?;
    }
    host.wait_for("Nomad to notice", || Ok(running()?.is_empty()))?;
    agents.into_iter().for_each(Server::finish);
    Ok(())
}
