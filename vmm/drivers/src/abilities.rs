//! What a VM may ask for that not every VMM has.

use bellows_api::VmmChoice::{self, Builtin, CloudHypervisor, Firecracker, Qemu};
use bellows_api::{Aio, Cache, DiskFormat, Firmware, Mistaken, VmSpec};

use crate::direct;

/// Something that a VM asks for.
pub struct Need {
    /// It completes "the VMM has no".
    pub what: String,
    /// The VMMs that have it.
    pub met_by: &'static [VmmChoice],
}

/// The first thing that the VM asks for and that `vmm` lacks.
pub fn lack(vmm: VmmChoice, spec: &VmSpec) -> Option<Need> {
    (needs(spec).into_iter()).find(|need| !need.met_by.contains(&vmm))
}

fn needs(spec: &VmSpec) -> Vec<Need> {
    const WITH_FIRMWARE: &[VmmChoice] = &[Qemu, CloudHypervisor];
    let mut needs = Vec::new();
    let mut need = |is_asked: bool, what: &str, met_by| {
        let what = what.to_owned();
        needs.extend(is_asked.then_some(Need { what, met_by }));
    };
    need(spec.firmware == Firmware::Bios, "BIOS", &[Qemu]);
    let boots_disk = spec.firmware != Firmware::None;
    need(
        boots_disk,
        "firmware, which a disk needs to boot with no kernel given",
        WITH_FIRMWARE,
    );
    if let Some(path) = &spec.kernel {
        let what = format!("way to run firmware, which kernel {path:?} is");
        need(Mistaken::of(path).is_some(), &what, WITH_FIRMWARE);
    }
    need(
        spec.cpus > 32,
        "room for more than 32 vCPUs",
        &[Qemu, CloudHypervisor, Builtin],
    );
    let is_user = spec.nets.iter().any(|net| net.tap().is_none());
    need(is_user, "user networking", &[Qemu]);
    need(
        spec.nets.len() > 1,
        "second network card",
        &[Qemu, CloudHypervisor, Firecracker],
    );
    for disk in &spec.disks {
        let mut need = |is_asked, what, met_by| {
            let what = format!("{what}, which disk {:?} asks for", disk.path);
            need(is_asked, &what, met_by);
        };
        let is_unsuited = disk.asks_for_direct_io() && !direct::suits(&disk.path);
        need(
            disk.format == Some(DiskFormat::Qcow2),
            "qcow2",
            WITH_FIRMWARE,
        );
        need(
            disk.aio == Some(Aio::Native),
            "Linux AIO",
            &[Qemu, CloudHypervisor],
        );
        need(
            disk.aio == Some(Aio::IoUring),
            "io_uring",
            &[Qemu, CloudHypervisor, Firecracker],
        );
        need(
            disk.asks_for_direct_io(),
            "direct I/O",
            &[Qemu, CloudHypervisor, Builtin],
        );
        need(
            disk.cache == Some(Cache::Directsync),
            "cache=directsync",
            &[Qemu, CloudHypervisor],
        );
        need(
            is_unsuited,
            "direct I/O for that file system, sector size or image size",
            &[Qemu, CloudHypervisor],
        );
    }
    needs
}

/// What a sentence calls a VMM.
pub fn title(vmm: VmmChoice) -> &'static str {
    match vmm {
        VmmChoice::Auto | Builtin => "the built-in VMM",
        CloudHypervisor => "Cloud Hypervisor",
        Firecracker => "Firecracker",
        Qemu => "QEMU",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mock_api::full_spec;

    #[test]
    fn each_vmm_lacks_what_it_lacks_and_qemu_nothing() {
        let with = |change: fn(&mut VmSpec)| {
            let mut spec = VmSpec {
                disks: Vec::new(),
                nets: Vec::new(),
                ..full_spec()
            };
            change(&mut spec);
            assert!(lack(Qemu, &spec).is_none());
            [Builtin, CloudHypervisor, Firecracker].map(|vmm| lack(vmm, &spec).is_none())
        };
        assert_eq!(with(|_| {}), [true; 3]);
        assert_eq!(with(|it| it.firmware = Firmware::Bios), [false; 3]);
        assert_eq!(with(|it| it.firmware = Firmware::Any), [false, true, false]);
        assert_eq!(
            with(|it| it.nets = vec!["user".parse().unwrap()]),
            [false; 3]
        );
        assert_eq!(with(|it| it.nets = full_spec().nets), [false, true, true]);
        assert_eq!(with(|it| it.disks = full_spec().disks), [false, true, true]);
        assert_eq!(with(|it| it.cpus = 33), [true, true, false]);
    }
}
