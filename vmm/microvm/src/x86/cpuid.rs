//! What CPUID tells a guest: all that KVM supports, kvmclock included, but no nested
//! virtualisation and no AMX, on one socket with one thread a core.
//!
//! A guest may use AMX only if its VMM has asked the kernel for the tiles' state. Linux 6.1 lists the
//! instructions as supported either way, and a guest that believes it crashes.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const MORE_FEATURES: u32 = 7;
const SAVED_STATE: u32 = 0xd;
const TILES: [u32; 2] = [0x1d, 0x1e];
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

pub(super) fn physical_address_bits(supported: &[Leaf]) -> u32 {
    let sizes = supported.iter().find(|leaf| leaf.function == SIZES);
    sizes.map_or(36, |leaf| leaf.eax & 0xff)
}

pub(super) fn for_vcpu(supported: &[Leaf], id: u8, count: u8, deadline_timer: bool) -> Vec<Leaf> {
    let (id, count) = (u32::from(id), u32::from(count));
    let id_bits = count.next_power_of_two().ilog2();
    let is_amd = supported
        .iter()
        .any(|leaf| leaf.function == 0 && [*b"Auth", *b"Hygo"].contains(&leaf.ebx.to_le_bytes()));
    let mut leaves = Vec::new();
    for &(mut leaf) in supported {
        match leaf.function {
            FEATURES => {
                set(&mut leaf.ebx, 16, 8, count.next_power_of_two());
                set(&mut leaf.ebx, 24, 8, id);
                set(&mut leaf.ecx, 5, 1, 0); // VMX
                set(&mut leaf.ecx, 24, 1, deadline_timer.into());
                set(&mut leaf.ecx, 31, 1, 1); // Under a hypervisor
                set(&mut leaf.edx, 28, 1, (count > 1).into()); // The count above is valid
            }
            INTEL_CACHES | AMD_CACHES if leaf.eax & 0x1f != 0 => {
                // Only the third level is shared.
                let sharers = if leaf.eax >> 5 & 7 >= 3 { count } else { 1 };
                set(&mut leaf.eax, 14, 12, sharers - 1);
                if leaf.function == INTEL_CACHES {
                    set(&mut leaf.eax, 26, 6, count.next_power_of_two() - 1);
                }
            }
            function if TOPOLOGY.contains(&function) => {
                if leaf.index == 0 {
                    // Threads, cores and the end: each one's shift, size and type.
                    let levels = [(0, 1, 1), (id_bits, count, 2), (0, 0, 0)];
                    leaves.extend((0..).zip(levels).map(|(index, (eax, ebx, kind))| Leaf {
                        index,
                        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                        eax,
                        ebx,
                        ecx: kind << 8 | index,
                        edx: id,
                        ..leaf
                    }));
                }
                continue;
            }
            MORE_FEATURES if leaf.index == 0 => leaf.edx &= !(1 << 22 | 1 << 24 | 1 << 25),
            MORE_FEATURES if leaf.index == 1 => {
                set(&mut leaf.eax, 21, 1, 0); // AMX-FP16
                set(&mut leaf.edx, 8, 1, 0); // AMX-COMPLEX
            }
            SAVED_STATE if leaf.index == 0 => set(&mut leaf.eax, 17, 2, 0),
            SAVED_STATE if (17..=18).contains(&leaf.index) => continue,
            function if TILES.contains(&function) => continue,
            EXTENDED_FEATURES => set(&mut leaf.ecx, 2, 1, 0), // SVM
            SIZES if is_amd => {
                set(&mut leaf.ecx, 0, 8, count - 1);
                set(&mut leaf.ecx, 12, 4, id_bits);
            }
            AMD_TOPOLOGY => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
            _ => {}
        }
        leaves.push(leaf);
    }
    leaves
}

/// Sets a field of a register, to its largest value if `value` is larger.
fn set(register: &mut u32, shift: u32, width: u32, value: u32) {
    let mask = (1 << width) - 1;
    *register = *register & !(mask << shift) | value.min(mask) << shift;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amx_is_not_offered() {
        let leaf = |(function, index)| Leaf {
            function,
            index,
            eax: u32::MAX,
            edx: u32::MAX,
            ..Default::default()
        };
        let host = [
            (7, 0),
            (7, 1),
            (0xd, 0),
            (0xd, 17),
            (0xd, 18),
            (0x1d, 0),
            (0x1e, 0),
        ];
        let leaves = for_vcpu(&host.map(leaf), 0, 1, true);
        let cleared: Vec<_> = leaves.iter().map(|l| [!l.eax, !l.edx]).collect();
        assert_eq!(
            cleared,
            [[0, 0x0340_0000], [1 << 21, 1 << 8], [0x6_0000, 0]]
        );
    }

    #[test]
    fn the_hosts_topology_gives_way_to_the_guests() {
        let leaf = |function, index, eax| Leaf {
            function,
            index,
            eax,
            ebx: 0x7f40_0800,
            ..Default::default()
        };
        let host = [
            leaf(1, 0, 0),
            leaf(4, 0, 0xfc00_4121),
            leaf(0xb, 0, 1),
            leaf(0xb, 1, 7),
        ];
        let leaves = for_vcpu(&host, 2, 3, true);
        assert_eq!(leaves[0].ebx, 0x0204_0800);
        assert_eq!(leaves[1].eax, 0x0c00_0121);
        let levels: Vec<_> = leaves[2..]
            .iter()
            .map(|l| [l.eax, l.ebx, l.ecx, l.edx])
            .collect();
        assert_eq!(levels, [[0, 1, 0x100, 2], [2, 3, 0x201, 2], [0, 0, 2, 2]]);
    }
}
