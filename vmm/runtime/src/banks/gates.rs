//! Which calls wait for a VM's keeper, and what its VMM is about to map.

use std::fs;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;

use bellows_api::{MIB, Size};
use bellows_drivers::{KVM_CREATE_VM, KVM_SET_MEMORY};
use bellows_process::Denial;
use bellows_process::divert::PASS;
use bellows_process::gate::{Filter, Held};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_POPULATE, MAP_SHARED, PROT_WRITE, c_int};
use nix::sys::statfs::{HUGETLBFS_MAGIC, statfs};

/// A DIMM of anonymous memory is a multiple of this.
const DIMM_STEP: u32 = 2 << 20;
/// QEMU maps its own buffers as it does a backend. Up to the size of a VGA card's, they are left to it.
const DEVICE_BYTES: u64 = 16 * MIB;
/// The starts of the names that a VMM gives the file of its RAM when it makes a nameless one.
const NAMELESS: [&str; 4] = [
    "memfd:ch_ram",
    "memfd:memory-backend-memfd",
    "qemu_back_mem.",
    "qemu-",
];

/// The mappings whose `argument` has the bits `set`, and not the bits `clear`.
fn mapping(argument: u8, set: c_int, clear: c_int) -> Denial {
    Denial {
        call: libc::SYS_mmap,
        argument,
        mask: (set | clear).cast_unsigned(),
        value: set.cast_unsigned(),
    }
}

/// QEMU reserves addresses for a backend, and then maps it over them.
///
/// It creates an eventfd as it sets up a device, and again before it sends a back end the guest's
/// RAM. So holding those is a way to reach each back end in time.
pub fn of_qemu(has_back_ends: bool) -> io::Result<Filter> {
    let writable = mapping(2, PROT_WRITE, 0);
    let file = [writable, mapping(3, MAP_FIXED, MAP_ANONYMOUS | PASS)];
    let whole_steps = mapping(1, 0, DIMM_STEP.cast_signed() - 1);
    let anonymous = mapping(3, MAP_FIXED | MAP_ANONYMOUS, PASS);
    let anonymous = [writable, anonymous, whole_steps];
    let eventfd = [Denial {
        call: libc::SYS_eventfd2,
        ..mapping(0, 0, 0)
    }];
    let eventfd = has_back_ends.then_some(&eventfd[..]);
    Filter::holding([&file[..], &anonymous].into_iter().chain(eventfd))
}

/// Cloud Hypervisor maps each piece of RAM wherever there is room, between its request for a guest and
/// the first that gives that guest memory. It hands RAM to a back end with `sendmsg`.
pub fn of_cloud_hypervisor() -> io::Result<Filter> {
    let writable = mapping(2, PROT_WRITE, 0);
    // io_uring's rings are the populated ones.
    let file = [
        writable,
        mapping(3, 0, MAP_FIXED | MAP_ANONYMOUS | MAP_POPULATE | PASS),
    ];
    let unreserved = [
        writable,
        mapping(3, MAP_ANONYMOUS | MAP_NORESERVE, MAP_FIXED),
    ];
    let whole_steps = mapping(1, 0, DIMM_STEP.cast_signed() - 1);
    let reserved = [writable, mapping(3, MAP_ANONYMOUS, MAP_FIXED), whole_steps];
    let request = |value| Denial {
        call: libc::SYS_ioctl,
        argument: 1,
        mask: u32::MAX,
        value,
    };
    let sendmsg = Denial {
        call: libc::SYS_sendmsg,
        ..mapping(0, 0, 0)
    };
    let singles = [
        request(KVM_CREATE_VM),
        request(KVM_SET_MEMORY[0]),
        request(KVM_SET_MEMORY[1]),
        sendmsg,
    ];
    Filter::holding(
        [&file[..], &unreserved, &reserved]
            .into_iter()
            .chain(singles.chunks(1)),
    )
}

/// Whether a call is a request for a new guest.
pub fn creates_guest(call: &Held) -> bool {
    call.number == libc::SYS_ioctl
        && call.arguments[1] & u64::from(u32::MAX) == u64::from(KVM_CREATE_VM)
}

/// Whether a mapping has no swap set aside for it.
pub fn is_unreserved(call: &Held) -> bool {
    call.arguments[3] & u64::from(MAP_NORESERVE.cast_unsigned()) != 0
}

/// Every shared mapping of a file.
pub fn of_back_end() -> io::Result<Filter> {
    Filter::holding([&[mapping(3, MAP_SHARED, MAP_ANONYMOUS | PASS)][..]])
}

/// The descriptor that an `mmap` is of, if it is of one.
pub fn descriptor(call: &Held) -> Option<RawFd> {
    let is_of_file = call.arguments[3] & u64::from(MAP_ANONYMOUS.cast_unsigned()) == 0;
    RawFd::try_from(call.arguments[4] & u64::from(u32::MAX))
        .ok()
        .filter(|_| is_of_file)
}

/// The entry in `/proc` for that descriptor.
pub fn path(call: &Held) -> Option<String> {
    Some(format!("/proc/{}/fd/{}", call.thread, descriptor(call)?))
}

/// What becomes of a mapping that a VMM waits to make.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// It is empty memory that nothing else has, so a bank can stand in for it.
    Bank,
    /// It is no RAM, or too little to matter.
    Harmless,
    /// It would be RAM outside the purchase, for this reason.
    Refused(String),
}

/// Unless it `lays_out_ram`, a file with a name is a device's, and plain anonymous memory the VMM's own.
/// `unfinished` is the inode of a bank that this call was given before a signal made it start over.
pub fn judge(call: &Held, lays_out_ram: bool, unfinished: Option<u64>) -> io::Result<Verdict> {
    let bytes = call.arguments[1];
    let Some(path) = path(call) else {
        return Ok(match bytes {
            ..=DEVICE_BYTES => Verdict::Harmless,
            _ if lays_out_ram || is_unreserved(call) => Verdict::Bank,
            _ => Verdict::Harmless,
        });
    };
    let (name, file) = (fs::read_link(&path)?, fs::metadata(&path)?);
    let is_huge = statfs(path.as_str())?.filesystem_type() == HUGETLBFS_MAGIC;
    let stem = name.file_name().unwrap_or_default().to_string_lossy();
    let is_nameless = file.nlink() == 0 && NAMELESS.iter().any(|start| stem.starts_with(start));
    let refused = |why| format!("refused to map {} of {name:?}, {why}", Size(bytes));
    Ok(match () {
        () if is_huge => Verdict::Refused(refused("which is in huge pages; use small ones")),
        () if is_nameless && file.blocks() == 0 => Verdict::Bank,
        () if file.nlink() == 0 && Some(file.ino()) == unfinished => Verdict::Bank,
        () if is_nameless => Verdict::Refused(refused("which another process has filled")),
        () if bytes <= DEVICE_BYTES || !lays_out_ram => Verdict::Harmless,
        () => Verdict::Refused(refused(
            "which others may map; use memory with no file, such as memory-backend-ram or memory-backend-memfd",
        )),
    })
}
