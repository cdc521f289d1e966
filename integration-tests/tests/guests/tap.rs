//! A tap device in a network namespace that ends with the test's thread.

use std::fs::File;
use std::process::Command;

use anyhow::{Result, ensure};
use bellows_integration_tests::{Skip, Vm, note, output, private_network};

/// The value of `--net`.
pub const NET: &str = "tap=tap0";

pub fn create() -> Result<()> {
    private_network()?;
    File::open("/dev/net/tun")
        .map_err(|error| Skip(format!("cannot open /dev/net/tun: {error}")))?;
    ip("tuntap add dev tap0 mode tap")?;
    ip("address add 192.0.2.1/24 dev tap0")?;
    ip("link set tap0 up")
}

fn ip(arguments: &str) -> Result<()> {
    output(Command::new("ip").args(arguments.split(' '))).map(drop)
}

/// Gives the guest its address, and has it reach the host.
pub fn connect(vm: &mut Vm) -> Result<()> {
    vm.shell("ip address add 192.0.2.2/24 dev eth0 && ip link set eth0 up")?;
    // ARP gives up after three seconds and drops what it had queued. A paged guest can take longer.
    let mac = vm.shell("cat /sys/class/net/eth0/address")?;
    ip(&format!(
        "neighbour replace 192.0.2.2 lladdr {mac} dev tap0 nud permanent"
    ))?;
    vm.shell("ping -c 1 -W 30 192.0.2.1").map(drop)
}

/// Every one of `count` pings must come back with its data.
pub fn ping_guest(count: u32) -> Result<()> {
    let arguments = format!("-n -c {count} -i 0.05 -s 1400 -p a5c3 -w 60 192.0.2.2");
    let text = output(Command::new("ping").args(arguments.split(' ')))?;
    for line in text.lines().filter(|line| line.starts_with("rtt")) {
        note!("{line}");
    }
    ensure!(!text.contains("wrong data"), "{text}");
    for sequence in 1..=count {
        ensure!(text.contains(&format!("icmp_seq={sequence} ttl")), "{text}");
    }
    Ok(())
}
