//! Disks, vCPUs and the network, each while the guest is being paged.

use std::fs::File;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use bellows_integration_tests::{Host, MIB, PAGE, Skip, for_each_page};
use bellows_workload::{Header, Place};
use nix::sched::{CloneFlags, unshare};

use crate::{DRAM, MEMORY};

pub fn a_disk_path_may_have_a_comma_and_a_space(host: &Host) -> Result<()> {
    const SIZE: u64 = 192 * MIB;
    let dir = host.scratch()?;
    let disk = dir.path().join("my disk,readonly=on, too.img");
    File::create(&disk)?.set_len(SIZE)?;
    let mut vm = host.vm(MEMORY, DRAM / 2).flag("--disk", &disk).boot()?;
    let file = format!("path=/dev/vda,size={}M", SIZE / MIB);
    // The second workload finds no page cache, so the device writes into paged memory.
    for step in ["write-file", "verify-file"] {
        vm.send(&format!("bellows-workload --seed 7 {step}:{file}"))?;
        vm.await_intact()?;
    }
    ensure!(vm.power_off()?.status.compressed_page_accesses > 0);

    let mut pages = 0;
    for_each_page::<{ Header::BYTES }>(&File::open(&disk)?, |offset, bytes| {
        let header = Header::parse(bytes).with_context(|| format!("no data at byte {offset}"))?;
        ensure!((header.place, header.seed, header.page) == (Place::File, 7, offset / PAGE));
        pages += 1;
        Ok(())
    })?;
    ensure!(pages == SIZE / PAGE);
    Ok(())
}

pub fn two_vcpus_use_memory_above_4_gib(host: &Host) -> Result<()> {
    const GIB: u64 = 1024 * MIB;
    let mut vm = host.vm(5 * GIB, DRAM).flag("--cpus", "2").boot()?;
    ensure!(vm.shell("nproc")? == "2");
    let total: u64 = vm
        .shell("awk '/MemTotal/ { print $2 }' /proc/meminfo")?
        .parse()?;
    ensure!(total * 1024 > 4 * GIB + GIB / 2);
    vm.start_workload(
        "--threads 2 fill:size=500M run:access=uniform,writes=50,seconds=2 wait verify",
    )?;
    ensure!(vm.settle()?.compressed_original_bytes > 500 * MIB - DRAM);
    let mut high_pages = 0;
    for_each_page::<{ Header::BYTES }>(&vm.files()?.ram, |offset, _| {
        high_pages += u64::from(offset >= 4 * GIB);
        Ok(())
    })?;
    println!("    {high_pages} pages are resident beyond 4 GiB of the RAM file");
    ensure!(high_pages > 0);
    vm.finish_workload()?;
    vm.power_off().map(drop)
}

pub fn a_tap_carries_pings_while_the_guest_is_paged(host: &Host) -> Result<()> {
    // The namespace belongs to this thread and the processes that it starts, and ends with them.
    thread::scope(|scope| scope.spawn(|| ping_in_a_new_namespace(host)).join())
        .map_err(|_| anyhow!("the test panicked"))?
}

fn ping_in_a_new_namespace(host: &Host) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)
        .map_err(|errno| Skip(format!("cannot make a network namespace: {errno}")))?;
    File::open("/dev/net/tun")
        .map_err(|error| Skip(format!("cannot open /dev/net/tun: {error}")))?;
    on_host("ip", "tuntap add dev tap0 mode tap")?;
    on_host("ip", "address add 192.0.2.1/24 dev tap0")?;
    on_host("ip", "link set tap0 up")?;
    let mut vm = host.vm(MEMORY, DRAM / 2).flag("--net", "tap=tap0").boot()?;
    vm.shell("ip address add 192.0.2.2/24 dev eth0 && ip link set eth0 up")?;
    vm.shell("ping -c 1 -W 30 192.0.2.1")?;

    // The fill pushes the card's idle receive buffers into the store.
    vm.start_workload("fill:size=200M wait run:seconds=2")?;
    ensure!(vm.settle()?.compressed_original_bytes > 0);
    vm.send("")?;
    let output = on_host("ping", "-n -c 50 -i 0.02 -s 1400 -p a5c3 -w 60 192.0.2.2")?;
    for line in output
        .lines()
        .skip_while(|line| !line.contains("transmitted"))
    {
        println!("    {line}");
    }
    ensure!(!output.contains("wrong data"), "{output}");
    for sequence in 1..=50 {
        ensure!(
            output.contains(&format!("icmp_seq={sequence} ttl")),
            "{output}"
        );
    }
    vm.await_intact()?;
    vm.power_off().map(drop)
}

fn on_host(program: &str, arguments: &str) -> Result<String> {
    let output = Command::new(program)
        .args(arguments.split(' '))
        .env("LC_ALL", "C")
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{program} {arguments}: {text}");
    Ok(text)
}
