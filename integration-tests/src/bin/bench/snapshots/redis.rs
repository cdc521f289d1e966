//! The Redis guest, the same for Bellows and for QEMU alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use bellows_images::DatabaseImage;
use bellows_integration_tests::{Host, Link, MIB, PAGE_LEN, Piped, Vm, linux_cmdline};
use serde_json::{Value, json};

use crate::stock;

const SHOP: &str = include_str!("../guests/redis.sh");
/// How much that script has Redis hold.
const SHOP_SIZE: &str = "300 * 2 ^ 20";
const REQUESTS: u32 = 2000;

pub struct Redis {
    pub memory: u64,
    image: DatabaseImage,
    /// The root and the script. Both are read-only, so every copy of the guest can have them.
    disks: [PathBuf; 2],
}

fn cmdline() -> String {
    format!("{} bellows.root=/dev/vda", linux_cmdline())
}

impl Redis {
    pub fn prepare(host: &Host, folder: &Path, is_quick: bool) -> Result<Self> {
        let (memory, shop) = match is_quick {
            true => (256 * MIB, SHOP.replace(SHOP_SIZE, "30 * 2 ^ 20")),
            false => (512 * MIB, SHOP.to_owned()),
        };
        let image = bellows_images::database_image()?;
        let [root, script] = ["root.img", "script.img"].map(|name| folder.join(name));
        let mut text = [include_str!("../guests/words.sh"), &shop]
            .concat()
            .into_bytes();
        text.resize(text.len().next_multiple_of(PAGE_LEN), b'\n');
        fs::write(&script, text)?;
        image.copy_disk_to(&root)?;
        // The first boot makes the mount points.
        let mut qemu = stock::qemu(memory, &image.kernel, &image.initrd, &cmdline(), &[&root])?;
        Piped::boot(host, &mut qemu, None)?.shell("mount -o remount,ro /dev/vda /")?;
        Ok(Self {
            memory,
            image,
            disks: [root, script],
        })
    }

    pub fn dram(&self) -> u64 {
        self.memory / 3 / MIB * MIB
    }

    /// A body of `POST /v1/vms`, with all of its memory as DRAM.
    pub fn request(&self, name: &str) -> Value {
        let disks = (self.disks.each_ref()).map(|disk| format!("{},readonly=on", disk.display()));
        json!({
            "name": name, "vmm": "qemu", "memory": self.memory, "dram": self.memory, "disks": disks,
            "kernel": self.image.kernel, "initrd": self.image.initrd, "cmdline": cmdline(),
        })
    }

    pub fn stock_qemu(&self) -> Result<Command> {
        let DatabaseImage { kernel, initrd, .. } = &self.image;
        let mut command = stock::qemu(self.memory, kernel, initrd, &cmdline(), &[])?;
        for disk in &self.disks {
            command
                .arg("-drive")
                .arg(stock::drive(disk) + ",readonly=on");
        }
        Ok(command)
    }
}

/// Begins to fill Redis, and to take its digest. [`Vm::await_success`] ends that.
///
/// It leaves a client connected, on the shell's descriptors 3 and 4.
pub fn begin_load(vm: &mut Vm<impl Link>) -> Result<()> {
    vm.send(
        "mount -t tmpfs log /var/log && sh -e /dev/vdb >/tmp/load 2>&1 && mkfifo /tmp/ask /tmp/hear && \
         { redis-cli </tmp/ask >/tmp/hear & } && exec 3>/tmp/ask 4</tmp/hear && \
         orders=$(( $(redis-cli dbsize) / 2 - 1 )) && redis-digest",
    )
}

pub fn check_digest(vm: &mut Vm<impl Link>, expected: &str, after: &str) -> Result<()> {
    begin_digest(vm)?;
    expect_digest(vm, expected, after)
}

pub fn begin_digest(vm: &mut Vm<impl Link>) -> Result<()> {
    vm.send("redis-digest")
}

pub fn expect_digest(vm: &mut Vm<impl Link>, expected: &str, after: &str) -> Result<()> {
    let digest = vm.await_success()?;
    ensure!(
        digest == expected,
        "after {after}, {expected} has become {digest}"
    );
    println!("The digest is the same after {after}");
    Ok(())
}

/// Has the connected client get one order. It starts no program.
pub fn get_one(vm: &mut Vm<impl Link>) -> Result<()> {
    let command = r#"echo get order:$((orders / 2)) >&3; read -r it <&4; echo "${it%%[!{]*}""#;
    let start = vm.shell(command)?;
    ensure!(start == "{", "Redis answered with no order: {start}");
    Ok(())
}

/// Serves requests for orders of Zipfian popularity, and returns a checksum of the answers. One in
/// ten writes what is there already, so the digest stays.
pub fn serve(vm: &mut Vm<impl Link>, seed: usize) -> Result<String> {
    vm.shell(
        &format!(
            r#"awk -v n=$orders 'BEGIN {{ srand({seed} + 1); for (i = 1; i <= {REQUESTS}; i++) {{
            key = "order:" (int(exp(rand() * log(n))) * 7919 % n + 1);
            print (i % 10 ? "get " key : "setrange " key " 0 {{") }} }}' | redis-cli | md5sum"#
        )
        .replace('\n', ""),
    )
}
