//! Takes the identity that the host gives a copy of a VM.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;

use bellows_guest::{Identity, Receipt};

use crate::sys;

const CAP_SYS_ADMIN: u32 = 21;

/// Tries every part, whatever becomes of the others.
pub fn take(identity: &Identity) -> Receipt {
    let errno = |result: io::Result<()>| {
        let number = result.map_or_else(|error| error.raw_os_error().unwrap_or(sys::EIO), |()| 0);
        u16::try_from(number).unwrap_or(u16::MAX)
    };
    Receipt {
        id: identity.id(),
        // First, since whatever reacts to the other two may want random numbers.
        entropy_errno: errno(reseed(identity.entropy())),
        name_errno: errno(set_name(identity.name())),
        mac_errno: errno(change_cards(identity.macs())),
    }
}

fn reseed(entropy: &[u8; 32]) -> io::Result<()> {
    let mut pool = File::options().write(true).open("/dev/urandom")?;
    sys::reseed(&pool, entropy).inspect_err(|_| {
        // This needs no privilege, and counts from the kernel's own next reseed.
        let _ = pool.write_all(entropy);
    })
}

fn set_name(name: &str) -> io::Result<()> {
    if name.is_empty() {
        return Ok(());
    }
    // A unit that withholds the capability also filters the call, and that would kill the agent.
    let status = fs::read("/proc/self/status")?;
    let status = String::from_utf8_lossy(&status);
    let powers = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    match powers.and_then(|powers| u64::from_str_radix(powers.trim(), 16).ok()) {
        Some(powers) if powers >> CAP_SYS_ADMIN & 1 == 1 => sys::set_host_name(name),
        _ => Err(io::Error::from_raw_os_error(sys::EPERM)),
    }
}

/// An old address that no card has is no failure: a driver that loads later reads the new one.
fn change_cards(macs: &[([u8; 6], [u8; 6])]) -> io::Result<()> {
    if macs.is_empty() {
        return Ok(());
    }
    // Any socket takes the requests.
    let socket = UnixDatagram::unbound()?;
    let list = fs::read("/proc/net/dev")?;
    let names = (list.split(|&byte| byte == b'\n').skip(2))
        .filter_map(|line| Some(line[..line.iter().position(|&byte| byte == b':')?].trim_ascii()));
    // All are read first, since a bridge or a VLAN may follow its card.
    let change = |name| {
        let address = sys::card_address(&socket, name)?;
        let (_, new) = macs.iter().find(|(old, _)| *old == address)?;
        Some((name, *new))
    };
    let changes: Vec<_> = names.filter_map(change).collect();
    let mut outcome = Ok(());
    for (name, new) in changes {
        outcome = outcome.and(sys::set_card_address(&socket, name, new));
    }
    outcome
}
