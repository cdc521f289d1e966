//! Puts our RAM file where Firecracker has mapped anonymous memory, or a snapshot's.
//!
//! It maps all of its RAM before it creates a KVM guest, and touches none until after. Its main thread
//! has no seccomp filter yet, so that is where it is held.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use bellows_policy::PAGE_BYTES;
use bellows_process::Denial;
use bellows_process::gate::Filter;
use bellows_process::trace::{Call, Tracee};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_HUGETLB, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, c_int};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::cloud_hypervisor::gate::KVM_CREATE_VM;
use crate::findings::{FOREIGN_BACK_END, HUGE_PAGES, OUTSIDE_PURCHASE};

/// How much of a snapshot is looked at in one go.
const CHUNK_BYTES: usize = 1 << 20;

struct Region {
    addresses: Range<u64>,
    /// The descriptor of the snapshot that it is a private mapping of, and the offset.
    snapshot: Option<(RawFd, u64)>,
}

/// The RAM of a Firecracker that is being traced, in the guest's order.
#[derive(Default)]
pub struct Ram(Vec<Region>);

fn has(word: u64, bits: c_int) -> bool {
    word & u64::from(bits.cast_unsigned()) != 0
}

/// Nothing else of its memory is both writable and unreserved.
fn maps_ram(call: &Call) -> bool {
    let [_, _, access, flags, ..] = call.arguments;
    call.number == libc::SYS_mmap && has(access, libc::PROT_WRITE) && has(flags, MAP_NORESERVE)
}

impl Ram {
    /// Lets it run until it has mapped its RAM, and shows `on_call` each other call on the way.
    pub fn await_mapping(
        tracee: &mut Tracee,
        mut on_call: impl FnMut(&mut Tracee, &Call) -> Result<()>,
    ) -> Result<Self> {
        let mut ram = Self::default();
        loop {
            let call = tracee.next_call()?;
            let [address, second, ..] = call.arguments;
            match call.number {
                libc::SYS_mmap if maps_ram(&call) => ram.add(&call)?,
                // A start has failed, and its API may be asked for another.
                libc::SYS_munmap => ram.0.retain(|it| it.addresses.start != address),
                libc::SYS_ioctl if second & u64::from(u32::MAX) == u64::from(KVM_CREATE_VM) => {
                    ensure!(
                        ram.bytes() > 0,
                        "this Firecracker maps its RAM in a way that Bellows does not know"
                    );
                    return Ok(ram);
                }
                _ => on_call(tracee, &call)?,
            }
        }
    }

    fn add(&mut self, call: &Call) -> Result<()> {
        let [_, bytes, _, flags, file, offset] = call.arguments;
        ensure!(
            !has(flags, MAP_HUGETLB),
            "huge_pages {HUGE_PAGES}; remove it"
        );
        ensure!(
            !has(flags, MAP_SHARED),
            "a drive with a socket {FOREIGN_BACK_END}; use path_on_host"
        );
        let start = call.result.cast_unsigned();
        let snapshot = (!has(flags, MAP_ANONYMOUS)).then(|| RawFd::try_from(file));
        self.0.push(Region {
            addresses: start..start + bytes,
            snapshot: snapshot.transpose()?.map(|file| (file, offset)),
        });
        Ok(())
    }

    /// The memory that its guest sees.
    pub fn bytes(&self) -> u64 {
        self.0
            .iter()
            .map(|it| it.addresses.end - it.addresses.start)
            .sum()
    }

    /// Has it map `file` there instead. Returns its discard gate and its userfaultfd, for which it may
    /// need `device`. It keeps no descriptor of the file.
    pub fn replace(
        &self,
        tracee: &mut Tracee,
        file: BorrowedFd<'_>,
        device: Option<BorrowedFd<'_>>,
    ) -> Result<[OwnedFd; 2]> {
        let (file, mut offset) = (tracee.give(file)?, 0);
        for Range { start, end } in self.0.iter().map(|it| &it.addresses) {
            (tracee.map(Some(*start), end - start, file, offset))
                .context("cannot map guest RAM")?;
            offset += end - start;
        }
        tracee.close(file)?;
        let device = device.map(|device| tracee.give(device)).transpose()?;
        let userfaultfd = tracee.userfaultfd(device)?;
        Ok([tracee.install_firm_gate(&self.discards()?)?, userfaultfd])
    }

    /// It frees pages of a snapshot by mapping fresh memory over them, and others with `madvise`.
    fn discards(&self) -> std::io::Result<Filter> {
        let with = |call, argument, value: c_int| {
            [Denial {
                call,
                argument,
                mask: u32::MAX,
                value: value.cast_unsigned(),
            }]
        };
        let advice = with(libc::SYS_madvise, 2, libc::MADV_DONTNEED);
        let mapping = with(libc::SYS_mmap, 3, MAP_FIXED | MAP_ANONYMOUS | MAP_PRIVATE);
        let addresses: Vec<_> = self.0.iter().map(|it| it.addresses.clone()).collect();
        Filter::holding_at(&[&advice, &mapping], &addresses)
    }

    /// Once a pager serves it, has it read in the pages of its snapshot that are not all zeros.
    pub fn load_snapshot(&self, tracee: &mut Tracee) -> Result<()> {
        let mut chunk = vec![0; CHUNK_BYTES];
        for Region {
            addresses,
            snapshot,
        } in &self.0
        {
            let Some((number, first)) = *snapshot else {
                continue;
            };
            let file = File::from(tracee.copy_descriptor(number)?);
            for address in addresses.clone().step_by(CHUNK_BYTES) {
                let offset = first + (address - addresses.start);
                let chunk = &mut chunk[..CHUNK_BYTES.min((addresses.end - address).try_into()?)];
                file.read_exact_at(chunk, offset)?;
                for mut run in runs_of_data(chunk) {
                    while let Range { start, end } = run
                        && start < end
                    {
                        let read = tracee.read_file(
                            number,
                            offset + start,
                            address + start,
                            end - start,
                        )?;
                        ensure!(read > 0, "it has been cut short");
                        run.start += read;
                    }
                }
                // The host's cache of it is of no more use, and is on nobody's account.
                let (offset, length) = (offset.try_into()?, chunk.len().try_into()?);
                let _ = posix_fadvise(
                    &file,
                    offset,
                    length,
                    PosixFadviseAdvice::POSIX_FADV_DONTNEED,
                );
            }
        }
        Ok(())
    }

    /// Lets it run until it has built the machine. Fails if that has memory beyond this RAM.
    pub fn await_machine(&self, tracee: &mut Tracee) -> Result<()> {
        loop {
            let call = tracee.next_call()?;
            let is_in_ram = self
                .0
                .iter()
                .any(|it| it.addresses.contains(&call.arguments[0]));
            match call.number {
                // That is its first vCPU's thread.
                libc::SYS_clone | libc::SYS_clone3 => return Ok(()),
                libc::SYS_munmap if is_in_ram => return Self::await_retry(tracee),
                number if maps_ram(&call) || (number == libc::SYS_mprotect && is_in_ram) => {
                    bail!(
                        "memory-hotplug, or a pmem device that is not read-only, {OUTSIDE_PURCHASE}; remove it, or use QEMU"
                    )
                }
                _ => {}
            }
        }
    }

    /// It has failed to build the machine, and says why itself. A second one would have no pager.
    fn await_retry(tracee: &mut Tracee) -> Result<()> {
        while !maps_ram(&tracee.next_call()?) {}
        bail!("a wrapped Firecracker gets one try at starting its guest; start a new one")
    }
}

/// The bytes of each run of pages that are not all zeros.
fn runs_of_data(chunk: &[u8]) -> Vec<Range<u64>> {
    const ZEROS: [u8; 4096] = [0; 4096];
    let mut runs: Vec<Range<u64>> = Vec::new();
    let pages = (0..).step_by(ZEROS.len()).zip(chunk.chunks(ZEROS.len()));
    for (at, _) in pages.filter(|(_, page)| **page != ZEROS) {
        match runs.last_mut() {
            Some(run) if run.end == at => run.end += PAGE_BYTES,
            _ => runs.push(at..at + PAGE_BYTES),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_pages_of_zeros_are_left_out() {
        let mut chunk = vec![0; 5 * 4096];
        [4095, 4096, 5 * 4096 - 1]
            .into_iter()
            .for_each(|at| chunk[at] = 1);
        assert_eq!(super::runs_of_data(&chunk), [0..8192, 4 * 4096..5 * 4096]);
    }
}
