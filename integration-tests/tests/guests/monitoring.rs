//! A real Prometheus, with the configuration, the alerts and the dashboard that are shipped.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Host, MIB, Server, installed, note, output, private_network, scratch,
};
use serde_json::{Value, json};

const CONFIG: &str = include_str!("../../../deploy/prometheus/prometheus.yml");
const ALERTS: &str = include_str!("../../../deploy/prometheus/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../../deploy/prometheus/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../../deploy/grafana/dashboard.json");
const TOKEN: &str = "a-token-for-the-metrics";

fn lay_out(dir: &Path) -> Result<()> {
    for (name, text) in [
        ("prometheus.yml", &*CONFIG.replace("15s", "250ms")),
        ("alerts.yml", ALERTS),
        ("alerts.test.yml", ALERT_TESTS),
        ("metrics.token", TOKEN),
    ] {
        fs::write(dir.join(name), text)?;
    }
    Ok(())
}

fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--max-time", "60"]);
    curl
}

/// Whether a query gives at least one number.
fn has_data(query: &str) -> Result<bool> {
    let mut curl = curl();
    curl.args(["--data-urlencode", &format!("query={query}")]);
    // Prometheus may still be starting.
    let text = output(curl.arg("http://127.0.0.1:9090/api/v1/query")).unwrap_or_default();
    let answer: Value = text.parse().unwrap_or_default();
    ensure!(answer["status"] != "error", "{query}: {answer}");
    let mut samples = answer["data"]["result"].as_array().into_iter().flatten();
    Ok(samples.any(|sample| sample["value"][1] != "NaN"))
}

pub fn the_alert_rules_pass_their_tests(_: &Host) -> Result<()> {
    let dir = scratch()?;
    lay_out(dir.path())?;
    let mut promtool = Command::new(installed("promtool")?);
    output(
        promtool
            .args(["test", "rules", "alerts.test.yml"])
            .current_dir(&dir),
    )?;
    for alert in ALERTS
        .lines()
        .filter_map(|line| line.split_once("- alert: "))
    {
        ensure!(ALERT_TESTS.contains(alert.1), "{} has no test", alert.1);
    }
    Ok(())
}

pub fn every_query_of_the_dashboard_has_data(host: &Host) -> Result<()> {
    let mut prometheus = Command::new(installed("prometheus")?);
    private_network()?;
    let dir = scratch()?;
    lay_out(dir.path())?;
    let token = dir.path().join("metrics.token");
    let config = format!("listen = \"127.0.0.1:9788\"\nmetrics_token_file = {token:?}");
    let daemon = Daemon::start(host, 256 * MIB, &config)?;
    prometheus.current_dir(&dir).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let prometheus = Server::start(&mut prometheus, &dir.path().join("prometheus.log"))?;
    let request = |name| json!({"name": name, "memory": "256M", "dram": "64M"});
    let steps = "fill:size=96M wait run:access=uniform,seconds=600";
    let mut vm = daemon.boot_bare(request("busy"), steps)?;
    vm.send("")?;

    let dashboard: Value = DASHBOARD.parse()?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"])
        .into_iter()
        .flat_map(|panel| list(&panel["targets"]));
    let mut queries: Vec<_> = targets
        .map(|target| target["expr"].as_str().map(str::to_owned))
        .collect();
    // A variable lists the values of one label, which is its last argument.
    for variable in list(&dashboard["templating"]["list"])
        .iter()
        .filter(|v| v["type"] == "query")
    {
        let call = variable["query"]
            .as_str()
            .and_then(|text| text.strip_prefix("label_values("));
        let parts = call.and_then(|call| call.strip_suffix(')')?.rsplit_once(", "));
        queries.push(parts.map(|(series, _)| series.to_owned()));
    }
    let words = ALERTS.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    queries.extend(
        words
            .filter(|word| word.starts_with("bellows_"))
            .map(|name| Some(name.to_owned())),
    );
    note!("{} queries", queries.len());
    for query in queries {
        let query = query.context("a query is not as expected")?;
        let query = query
            .replace("$__rate_interval", "1m")
            .replace("$instance", ".*")
            .replace("$vm", "busy");
        daemon.wait_for(&query, || has_data(&query))?;
    }

    // A VM that fails sets off its alert.
    let pid = daemon
        .boot_bare(request("doomed"), "wait")?
        .status()?
        .vmm_pid;
    let pid = nix::unistd::Pid::from_raw(pid.context("there is no VMM")?.cast_signed());
    nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGKILL)?;
    daemon.wait_for("the alert", || {
        has_data("ALERTS{alertname='BellowsVmFailed'}")
    })?;

    let mut other_route = curl();
    other_route.args(["--oauth2-bearer", TOKEN, "http://127.0.0.1:9788/v1/vms"]);
    ensure!(output(&mut other_route)?.contains("\"status\":401"));
    drop(vm);
    prometheus.finish();
    daemon.finish()
}
