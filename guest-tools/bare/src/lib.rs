//! A guest with no operating system that runs the workload.
//! `docs/internals/guests.md` is the reference.
//!
//! All Rust code runs in ring 3 on one CPU, with no interrupts, every I/O port open and the first
//! 4 GiB mapped to themselves. Cargo builds this crate as a library, for lints and unit tests;
//! `bellows-images` compiles it with `--cfg bootable` into the kernel.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(bootable, no_main)]

mod balloon;
#[cfg(bootable)]
mod boot;
mod clock;
mod cmdline;
mod console;
mod convert;
mod disk;
mod histogram;
mod idle;
mod liar;
mod memory;
mod paging;
mod pci;
mod port;
mod power;
mod pvh;
mod runner;
mod virtio;

use bellows_workload::{Plan, Step};

use crate::balloon::Balloon;
use crate::clock::{Clock, KvmClock};
use crate::cmdline::{Cmdline, Driver};
use crate::console::say;
use crate::disk::Disk;
use crate::liar::Liar;
use crate::memory::Memory;
use crate::paging::{AddressSpace, Table};
use crate::power::{crash, exit, refuse};
use crate::pvh::StartInfo;

/// Runs the command line and powers off.
///
/// # Safety
/// Only the boot code may call this, once: with the loader's start info, the record registered
/// with KVM or null, the live top page table, and the page-aligned end of the image.
pub unsafe extern "C" fn main(
    start_info: *const StartInfo,
    kvmclock: *const KvmClock,
    top_table: *mut Table,
    image_end: *mut Table,
) -> ! {
    // SAFETY: these are the caller's promises. Loaders keep the start info below the image, and
    // only memory above the image is ever written.
    let (start_info, kvmclock, mut space) = unsafe {
        (
            &*start_info,
            kvmclock.as_ref(),
            AddressSpace::new(top_table, image_end),
        )
    };
    let cmdline = Cmdline::new(start_info.cmdline());
    let clock = Clock::calibrate(kvmclock);
    let ram = space.map_ram(start_info.ram());
    let balloon = match cmdline.balloon() {
        Driver::Off => None,
        Driver::Honest => Balloon::find(&mut space, &ram, None),
        Driver::Lying => {
            let liar = Liar::new(&mut space);
            Balloon::find(&mut space, &ram, Some(liar))
        }
    };
    say("bellows-guest: ready");

    let plan = Plan::parse(cmdline.workload(), runner::refusal).unwrap_or_else(|e| refuse(e));
    if plan.threads > 1 {
        refuse(format_args!(
            "the bare guest runs one thread, not {}",
            plan.threads
        ));
    }
    let memory = Memory::new(ram, plan.peak_pages).unwrap_or_else(|e| refuse(e));
    let loads = plan.steps().any(|step| matches!(step, Step::Load(_)));
    let disk = loads.then(|| Disk::open(&mut space));
    idle::prepare();
    exit(match runner::run(&plan, clock, memory, balloon, disk) {
        Ok(()) => 0,
        Err(_) => 1,
    })
}

/// Reports a CPU exception and powers off.
pub extern "C" fn exception(vector: u64, code: u64, at: u64, address: u64) -> ! {
    let name = match vector {
        0 => "division error",
        6 => "invalid opcode",
        8 => "double fault",
        13 => "general protection fault",
        14 => "page fault",
        18 => "machine check",
        _ => "unexpected",
    };
    crash(format_args!(
        "CPU exception {vector} ({name}) at {at:#x}, error code {code:#x}, CR2 {address:#x}"
    ))
}
