//! A filter for what no command line shows. A wrapped VMM keeps its monitor, through which it can be
//! asked at any time to reach guest memory past the pager. Those requests fail.

use std::io;

use bellows_process::{Denial, deny};
use libc::c_long;

use super::line::Kind;

/// The type and number of the ioctls with which a device would come to write guest memory itself.
const DMA_IOCTLS: [u32; 5] = [
    0x2285, // SG_IO
    0x3b64, // VFIO_GET_API_VERSION
    0x3b81, // IOMMU_IOAS_ALLOC
    0xaf40, // VHOST_SCSI_SET_ENDPOINT
    0xaf70, // VHOST_VDPA_GET_DEVICE_ID
];

const UFFDIO_API: u32 = 0xaa3f;

fn denial(call: c_long, argument: u8, mask: u32, value: u32) -> Denial {
    Denial {
        call,
        argument,
        mask,
        value,
    }
}

/// Puts this thread under the filter, for good.
pub(super) fn install(kind: Kind) -> io::Result<()> {
    let direct = libc::O_DIRECT.cast_unsigned();
    let mut denials = vec![
        denial(libc::SYS_open, 1, direct, direct),
        denial(libc::SYS_openat, 2, direct, direct),
    ];
    // Postcopy would otherwise find guest RAM taken only once the source has given the guest up.
    denials.push(denial(libc::SYS_ioctl, 1, 0xffff, UFFDIO_API));
    denials.extend(DMA_IOCTLS.map(|request| denial(libc::SYS_ioctl, 1, 0xffff, request)));
    if kind == Kind::CloudHypervisor {
        // It would leave the RAM file's holes, which are compressed pages, out of a snapshot or a
        // migration. When it cannot look for them, it copies everything through its mapping.
        let seeks = [libc::SEEK_DATA, libc::SEEK_HOLE].map(i32::cast_unsigned);
        denials.extend(seeks.map(|whence| denial(libc::SYS_lseek, 2, u32::MAX, whence)));
        // This is how it would pass that file to a vhost-user back end, or in a local migration.
        denials.push(denial(libc::SYS_sendmsg, 0, 0, 0));
    }
    deny(&denials)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::OpenOptionsExt;

    use nix::errno::Errno;
    use nix::unistd::{Whence, lseek};

    use super::*;

    #[test]
    fn only_the_ways_past_the_pager_fail() {
        for (kind, seek) in [
            (Kind::Qemu, Ok(0)),
            (Kind::CloudHypervisor, Err(Errno::EINVAL)),
        ] {
            let confined = move || {
                install(kind).unwrap();
                let open = |flags| {
                    File::options()
                        .read(true)
                        .custom_flags(flags)
                        .open("/bin/sh")
                };
                let refusal = open(libc::O_DIRECT).unwrap_err();
                assert_eq!(refusal.raw_os_error(), Some(libc::EINVAL));
                assert_eq!(lseek(open(0).unwrap(), 0, Whence::SeekData), seek);
            };
            std::thread::spawn(confined).join().unwrap();
        }
    }
}
