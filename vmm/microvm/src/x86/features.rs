//! Whether this host's CPU has all that a saved guest was told it has.

use anyhow::{Result, ensure};
use kvm_bindings::kvm_cpuid_entry2 as Leaf;

const REGISTERS: [&str; 4] = ["EAX", "EBX", "ECX", "EDX"];
const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;
/// More would not fit in a line.
const MOST_NAMED: usize = 8;

/// Each register whose bits are features: its leaf, its subleaf, and names from bit 0 up.
const FEATURES: &[(u32, u32, usize, &str)] = &[
    (
        1,
        0,
        ECX,
        "sse3 pclmulqdq dtes64 monitor ds_cpl vmx smx est tm2 ssse3 cid sdbg fma cx16 xtpr pdcm - \
         pcid dca sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave osxsave avx f16c \
         rdrand hypervisor",
    ),
    (
        1,
        0,
        EDX,
        "fpu vme de pse tsc msr pae mce cx8 apic - sep mtrr pge mca cmov pat pse36 pn clflush - \
         dts acpi mmx fxsr sse sse2 ss ht tm ia64 pbe",
    ),
    (6, 0, EAX, "- - arat"),
    (
        7,
        0,
        EBX,
        "fsgsbase tsc_adjust sgx bmi1 hle avx2 - smep bmi2 erms invpcid rtm - - mpx - avx512f \
         avx512dq rdseed adx smap avx512ifma - clflushopt clwb intel_pt avx512pf avx512er \
         avx512cd sha_ni avx512bw avx512vl",
    ),
    (
        7,
        0,
        ECX,
        "- avx512vbmi umip pku ospke waitpkg avx512_vbmi2 shstk gfni vaes vpclmulqdq avx512_vnni \
         avx512_bitalg - avx512_vpopcntdq - la57 - - - - - rdpid - bus_lock_detect cldemote - \
         movdiri movdir64b",
    ),
    (
        7,
        0,
        EDX,
        "- - avx512_4vnniw avx512_4fmaps fsrm - - - avx512_vp2intersect - md_clear - - - \
         serialize - tsxldtrk - - - ibt - - avx512_fp16 - - spec_ctrl stibp flush_l1d \
         arch_capabilities - ssbd",
    ),
    (7, 1, EAX, "sha512 sm3 sm4 - avx_vnni avx512_bf16"),
    (7, 1, ECX, ""),
    (7, 1, EDX, ""),
    (7, 2, EDX, ""),
    (0xd, 0, EAX, ""),
    (0xd, 0, EDX, ""),
    (0xd, 1, EAX, "xsaveopt xsavec xgetbv1 xsaves xfd"),
    (0xd, 1, ECX, ""),
    (
        0x4000_0001,
        0,
        EAX,
        "kvmclock - - kvmclock2 kvm_async_pf kvm_steal_time kvm_pv_eoi kvm_pv_unhalt",
    ),
    (
        0x8000_0001,
        0,
        ECX,
        "lahf_lm cmp_legacy svm extapic cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw ibs \
         xop - - - - fma4 - - - - tbm topoext perfctr_core",
    ),
    (
        0x8000_0001,
        0,
        EDX,
        "- - - - - - - - - - - syscall - - - - - - - - nx - mmxext - - fxsr_opt pdpe1gb rdtscp - lm",
    ),
    (0x8000_0007, 0, EDX, "- - - - - - - - invariant_tsc"),
    (
        0x8000_0008,
        0,
        EBX,
        "clzero - xsaveerptr - - - - - - wbnoinvd",
    ),
    (0x8000_0021, 0, EAX, ""),
];

/// Refuses a guest that was `given` another vendor's CPU, or a feature that is not `offered` here.
pub(super) fn check(given: &[Leaf], offered: &[Leaf]) -> Result<()> {
    let (then, now) = (vendor(given), vendor(offered));
    ensure!(
        then == now,
        "it was saved on a CPU of vendor {then:?}, and this host's is {now:?}"
    );
    let mut missing = Vec::new();
    for &(function, index, register, names) in FEATURES {
        let [given, offered] = [given, offered].map(|it| registers(it, function, index)[register]);
        for bit in (0..32).filter(|bit| (given & !offered) >> bit & 1 == 1) {
            let place = format!(
                "CPUID {function:#x}.{index} {} bit {bit}",
                REGISTERS[register]
            );
            missing.push(match names.split_whitespace().nth(bit) {
                None | Some("-") => place,
                Some(name) => format!("{name} ({place})"),
            });
        }
    }
    if missing.len() > MOST_NAMED {
        let rest = missing.split_off(MOST_NAMED);
        missing.push(format!("{} more", rest.len()));
    }
    ensure!(
        missing.is_empty(),
        "the guest was given CPU features that this host's KVM lacks: {}",
        missing.join(", ")
    );
    Ok(())
}

fn vendor(leaves: &[Leaf]) -> String {
    let [_, ebx, ecx, edx] = registers(leaves, 0, 0).map(u32::to_le_bytes);
    String::from_utf8_lossy([ebx, edx, ecx].as_flattened()).into_owned()
}

fn registers(leaves: &[Leaf], function: u32, index: u32) -> [u32; 4] {
    let leaf = (leaves.iter()).find(|leaf| (leaf.function, leaf.index) == (function, index));
    leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_may_have_more_features_but_not_fewer() {
        let cpu = |ebx, edx| {
            [Leaf {
                function: 7,
                ebx,
                edx,
                ..Default::default()
            }]
        };
        let (old, new) = (cpu(1 << 5, 0), cpu(1 << 5 | 1 << 31, 1 << 30 | 1 << 31));
        check(&old, &new).unwrap();
        let error = check(&new, &old).unwrap_err().to_string();
        let expected = "lacks: avx512vl (CPUID 0x7.0 EBX bit 31), CPUID 0x7.0 EDX bit 30, \
                        ssbd (CPUID 0x7.0 EDX bit 31)";
        assert!(error.ends_with(expected), "{error}");
    }
}
