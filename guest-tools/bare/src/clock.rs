//! Time, from the time-stamp counter. Reading it never leaves the guest.

use core::arch::x86_64::{_mm_lfence, _rdtsc};
use core::sync::atomic::{AtomicI8, AtomicU32, Ordering::Acquire};

use crate::port::Port;
use crate::power::crash;

const NS_PER_SECOND: u128 = 1_000_000_000;
const ACPI_TIMER: Port = Port(0x608);
const ACPI_TIMER_HZ: u64 = 3_579_545;
const ACPI_TIMER_MASK: u32 = 0xff_ffff;
/// Reads of a timer that does not move before it counts as absent.
const PATIENCE: u32 = 1 << 20;

/// KVM's `pvclock_vcpu_time_info`.
#[repr(C)]
pub struct KvmClock {
    _version_and_times: [AtomicU32; 6],
    multiplier: AtomicU32,
    shift: AtomicI8,
}

#[derive(Clone, Copy)]
pub struct Clock {
    ticks_per_second: u64,
}

/// The counter, once all earlier instructions have finished.
#[inline]
pub fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has both instructions, and the boot code leaves them to ring 3.
    unsafe {
        _mm_lfence();
        let ticks = _rdtsc();
        _mm_lfence();
        ticks
    }
}

impl Clock {
    pub fn calibrate(kvmclock: Option<&KvmClock>) -> Self {
        let rate = kvmclock.and_then(rate_from_kvm).or_else(rate_from_acpi);
        Self {
            ticks_per_second: rate
                .unwrap_or_else(|| crash("found neither kvmclock nor an ACPI timer")),
        }
    }

    pub fn ticks_in_ms(self, ms: u64) -> u64 {
        (self.ticks_per_second / 1000).saturating_mul(ms)
    }

    pub fn ns(self, ticks: u64) -> u64 {
        let ns = u128::from(ticks) * NS_PER_SECOND / u128::from(self.ticks_per_second);
        ns.try_into().unwrap_or(u64::MAX)
    }
}

fn rate_from_kvm(clock: &KvmClock) -> Option<u64> {
    // A tick lasts `multiplier * 2^(shift - 32)` ns.
    let multiplier = clock.multiplier.load(Acquire);
    let scale = 32 - i32::from(clock.shift.load(Acquire));
    u64::try_from((NS_PER_SECOND << scale).checked_div(multiplier.into())?).ok()
}

fn rate_from_acpi() -> Option<u64> {
    let (first_timer, first_ticks) = sample();
    for _ in 0..PATIENCE {
        let (timer, ticks) = sample();
        let passed = u64::from(timer.wrapping_sub(first_timer) & ACPI_TIMER_MASK);
        if passed >= ACPI_TIMER_HZ / 50 {
            return Some((ticks - first_ticks) * ACPI_TIMER_HZ / passed);
        }
    }
    None
}

/// Both clocks at one moment: the quickest of a few tries, as the host may interrupt any one.
fn sample() -> (u32, u64) {
    let tries = [(); 4].map(|()| {
        let (before, timer, after) = (ticks(), ACPI_TIMER.read32(), ticks());
        (after - before, timer, after)
    });
    let (_, timer, ticks) = tries.into_iter().fold(tries[0], Ord::min);
    (timer, ticks)
}
