//! A filter for what no command line shows. A wrapped VMM keeps its monitor, through which it can be
//! asked at any time to reach guest memory past the pager. Those requests fail.

use std::io;

use bellows_drivers::Kind;
use bellows_process::{Denial, deny_groups};
use libc::c_long;
use linux_raw_sys::ioctl;

/// The ioctls with which a device would come to write guest memory itself. Only their type and
/// number are compared. linux-raw-sys lacks the first three.
const DMA_IOCTLS: [u32; 8] = [
    0x1b01, // RDMA_VERBS_IOCTL
    0x2285, // SG_IO
    0x3b81, // IOMMU_IOAS_ALLOC
    ioctl::VFIO_GET_API_VERSION,
    ioctl::UDMABUF_CREATE,
    ioctl::UDMABUF_CREATE_LIST,
    ioctl::VHOST_SCSI_SET_ENDPOINT,
    ioctl::VHOST_VDPA_GET_DEVICE_ID,
];

fn denial(call: c_long, argument: u8, mask: u32, value: u32) -> Denial {
    Denial {
        call,
        argument,
        mask,
        value,
    }
}

/// Puts this thread under the filter, for good.
pub fn install(kind: Kind, allow_direct_io: bool) -> io::Result<()> {
    let direct = libc::O_DIRECT.cast_unsigned();
    let direct_io: [&[Denial]; 3] = [
        &[denial(libc::SYS_open, 1, direct, direct)],
        &[denial(libc::SYS_openat, 2, direct, direct)],
        // QEMU sets the flags of each descriptor that it is handed.
        &[
            denial(libc::SYS_fcntl, 1, u32::MAX, libc::F_SETFL.cast_unsigned()),
            denial(libc::SYS_fcntl, 2, direct, direct),
        ],
    ];
    let any_size = |request: u32| denial(libc::SYS_ioctl, 1, 0xffff, request & 0xffff);
    // Postcopy would otherwise find guest RAM taken only once the source has given the guest up.
    let mut denials = vec![any_size(ioctl::UFFDIO_API)];
    denials.extend(DMA_IOCTLS.map(any_size));
    if kind == Kind::CloudHypervisor {
        // It would leave the RAM file's holes, which are compressed pages, out of a snapshot or a
        // migration. When it cannot look for them, it copies everything through its mapping.
        let seeks = [libc::SEEK_DATA, libc::SEEK_HOLE].map(i32::cast_unsigned);
        denials.extend(seeks.map(|whence| denial(libc::SYS_lseek, 2, u32::MAX, whence)));
    } else if kind == Kind::Firecracker {
        // For a diff snapshot with no dirty pages tracked, it would save only those that are in RAM.
        denials.push(denial(libc::SYS_mincore, 0, 0, 0));
    }
    let direct_io = direct_io.into_iter().filter(|_| !allow_direct_io);
    deny_groups(denials.chunks(1).chain(direct_io))
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;

    use nix::errno::Errno;
    use nix::fcntl::{FcntlArg, OFlag, fcntl};
    use nix::unistd::{Whence, lseek};

    use super::*;

    #[test]
    fn only_the_ways_past_the_pager_fail() {
        for (kind, direct_io, seek) in [
            (Kind::Qemu, false, Ok(0)),
            (Kind::Qemu, true, Ok(0)),
            (Kind::CloudHypervisor, false, Err(Errno::EINVAL)),
        ] {
            let confined = move || {
                install(kind, direct_io).unwrap();
                let open = |flags| {
                    File::options()
                        .read(true)
                        .custom_flags(flags)
                        .open("/bin/sh")
                };
                let refusal = (!direct_io).then_some(Errno::EINVAL);
                let opened = open(libc::O_DIRECT).map_err(|e| Errno::try_from(e).unwrap());
                assert_eq!(opened.err(), refusal);
                let set = |flags| fcntl(open(0).unwrap(), FcntlArg::F_SETFL(flags)).err();
                assert_eq!(
                    (set(OFlag::O_DIRECT), set(OFlag::O_NONBLOCK)),
                    (refusal, None)
                );
                let (null, verbs) = (File::open("/dev/null").unwrap(), 0xc018_1b01);
                // SAFETY: /dev/null has no ioctls, and would answer ENOTTY.
                let rdma = unsafe { libc::ioctl(null.as_raw_fd(), verbs, 0_usize) };
                assert_eq!(Errno::result(rdma), Err(Errno::EINVAL));
                assert_eq!(lseek(open(0).unwrap(), 0, Whence::SeekData), seek);
            };
            std::thread::spawn(confined).join().unwrap();
        }
    }
}
