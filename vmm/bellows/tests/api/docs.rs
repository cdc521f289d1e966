//! Runs the examples in `docs/api.md`.

use std::process::Command;

use crate::host::Host;

const PAGE: &str = include_str!("../../../../docs/api.md");

fn examples(language: &str) -> Vec<&'static str> {
    let fenced = PAGE.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|text| text.strip_prefix(language))
        .collect()
}

fn run(wanted: impl Fn(&str) -> bool) {
    let host = Host::new();
    host.write("host.toml", examples("toml")[0]);
    let host = host.start(&["--config", "host.toml"]);
    let all = examples("sh");
    let (function, rest) = all.split_first().unwrap();
    let chosen: Vec<_> = rest.iter().filter(|example| wanted(example)).collect();
    assert!(!chosen.is_empty());
    for example in chosen {
        let output = Command::new("bash")
            .args(["-euo", "pipefail", "-c", &format!("{function}{example}")])
            .env("BELLOWS_SOCKET", host.path("api"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{example}\n{output:?}");
        let text = String::from_utf8_lossy(&output.stdout);
        for expected in example.lines().filter_map(|line| line.strip_prefix("#> ")) {
            assert!(text.contains(expected), "{expected} is not in {text}");
        }
    }
    assert_eq!(host.get("/v1/host")["sold_bytes"], 0);
}

pub fn the_examples_without_a_guest_work() {
    run(|example| !example.contains("/v1/vms"));
}

pub fn the_examples_with_a_guest_work() {
    run(|example| example.contains("/v1/vms"));
}
