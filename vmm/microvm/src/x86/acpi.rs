//! The ACPI tables of a hardware-reduced machine: no PIC, PIT, RTC or PCI.

use acpi_tables::Aml;
use acpi_tables::aml::{
    Arg, Device, EISAName, Equal, IO, If, Interrupt, Memory32Fixed, Method, Name, Notify, Package,
    Path, ResourceTemplate,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;

use super::ports::{COM1, POWER, POWER_RESET, SLEEP_TYPE_OFF};
use super::{
    GENERATION_ID, GENERATION_IRQ, IOAPIC, LOCAL_APIC, POWER_BUTTON_IRQ, RSDP, SERIAL_IRQ,
    VIRTIO_WINDOW_BYTES, virtio_slot,
};

const OEM: [u8; 6] = *b"BELLOW";
const HEADER_BYTES: u32 = 36;
/// Room for the root pointer, which is written last.
const RSDP_BYTES: usize = 64;

/// The bytes that belong at [`RSDP`].
pub(super) fn tables(cpus: u8, virtio_devices: usize) -> Vec<u8> {
    let mut image = vec![0; RSDP_BYTES];
    let mut place = |table: Sdt| {
        let offset = image.len().next_multiple_of(16);
        image.resize(offset, 0);
        image.extend(table.as_slice());
        RSDP + offset as u64
    };
    let dsdt = place(dsdt(cpus, virtio_devices));
    let mut xsdt = table(b"XSDT", HEADER_BYTES, 1);
    xsdt.append(place(fadt(dsdt)));
    xsdt.append(place(madt(cpus)));
    let mut root = Vec::new();
    Rsdp::new(OEM, place(xsdt)).to_aml_bytes(&mut root);
    image[..root.len()].copy_from_slice(&root);
    image
}

fn table(signature: &[u8; 4], length: u32, revision: u8) -> Sdt {
    Sdt::new(*signature, length, revision, OEM, *b"MICROVM ", 1)
}

fn fadt(dsdt: u64) -> Sdt {
    const NO_VGA: u16 = 1 << 2;
    const NO_CMOS_RTC: u16 = 1 << 5;
    const NO_FIXED_BUTTONS: u32 = 1 << 4 | 1 << 5;
    const RESET_REGISTER: u32 = 1 << 10;
    const HARDWARE_REDUCED: u32 = 1 << 20;
    // A generic address: I/O space, 8 bits from bit 0, accessed by the byte.
    let power = [&[1, 8, 0, 1][..], &u64::from(POWER).to_le_bytes()].concat();
    let mut fadt = table(b"FACP", 276, 6);
    fadt.write_u16(109, NO_VGA | NO_CMOS_RTC); // IAPC_BOOT_ARCH
    fadt.write_u32(112, NO_FIXED_BUTTONS | RESET_REGISTER | HARDWARE_REDUCED);
    fadt.write_bytes(116, &power); // RESET_REG
    fadt.write_u8(128, POWER_RESET); // RESET_VALUE
    fadt.write_u64(140, dsdt); // X_DSDT
    fadt.write_bytes(244, &power); // SLEEP_CONTROL_REG
    fadt.write_bytes(256, &power); // SLEEP_STATUS_REG
    fadt
}

fn madt(cpus: u8) -> Sdt {
    let mut madt = table(b"APIC", HEADER_BYTES + 8, 5);
    madt.write_u32(HEADER_BYTES as usize, LOCAL_APIC);
    for cpu in 0..cpus {
        // An enabled local APIC, whose id is its processor's.
        madt.append_slice(&[0, 8, cpu, cpu, 1, 0, 0, 0]);
    }
    // The I/O APIC, from interrupt 0.
    madt.append_slice(&[&[1, 12, 0, 0][..], &IOAPIC.to_le_bytes(), &[0; 4]].concat());
    // LINT1 is the NMI on every processor.
    madt.append_slice(&[4, 6, 0xff, 0, 0, 1]);
    madt
}

fn dsdt(cpus: u8, virtio_devices: usize) -> Sdt {
    let mut code = Vec::new();
    let mut device = |name: String, kind: &dyn Aml, unit: usize, resources: Vec<&dyn Aml>| {
        let has_resources = !resources.is_empty();
        let kind = Name::new("_HID".into(), kind);
        let unit = Name::new("_UID".into(), &unit);
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
        let mut children: Vec<&dyn Aml> = vec![&kind, &unit];
        if has_resources {
            children.push(&resources);
        }
        Device::new(format!("\\_SB_.{name}").as_str().into(), children).to_aml_bytes(&mut code);
    };
    let rising_edge = |irq| Interrupt::new(true, true, false, false, irq);
    for cpu in 0..cpus {
        device(format!("C{cpu:03X}"), &"ACPI0007", cpu.into(), Vec::new());
    }
    let (ports, irq) = (IO::new(COM1, COM1, 1, 8), rising_edge(SERIAL_IRQ));
    device(
        "COM1".into(),
        &EISAName::new("PNP0501"),
        0,
        vec![&ports, &irq],
    );
    for index in 0..virtio_devices {
        let (address, irq) = virtio_slot(index);
        let window = Memory32Fixed::new(true, address, VIRTIO_WINDOW_BYTES);
        let name = format!("V{index:03X}");
        device(name, &"LNRO0005", index, vec![&window, &rising_edge(irq)]);
    }
    device("PWRB".into(), &EISAName::new("PNP0C0C"), 0, Vec::new());
    describe_generation_id(&mut code);
    describe_events(&mut code);
    Name::new("_S5_".into(), &Package::new(vec![&SLEEP_TYPE_OFF])).to_aml_bytes(&mut code);
    let mut dsdt = table(b"DSDT", HEADER_BYTES, 6);
    dsdt.append_slice(&code);
    dsdt
}

/// `ADDR` gives the id's address in two halves.
fn describe_generation_id(code: &mut Vec<u8>) {
    let (low, high) = (GENERATION_ID & 0xffff_ffff, GENERATION_ID >> 32);
    Device::new(
        "\\_SB_.VGEN".into(),
        vec![
            &Name::new("_HID".into(), &"VMGENCTR"),
            &Name::new("_CID".into(), &"VM_Gen_Counter"),
            &Name::new("_DDN".into(), &"VM_Gen_Counter"),
            &Name::new("ADDR".into(), &Package::new(vec![&low, &high])),
        ],
    )
    .to_aml_bytes(code);
}

/// A generic event device, with one interrupt for the power button and one for a new generation id.
fn describe_events(code: &mut Vec<u8>) {
    /// To a button it means a press, and to the generation id a change.
    const EVENT: u8 = 0x80;
    let [pressed, copied] =
        [POWER_BUTTON_IRQ, GENERATION_IRQ].map(|irq| Interrupt::new(true, true, false, false, irq));
    let (button, id) = (Path::new("\\_SB_.PWRB"), Path::new("\\_SB_.VGEN"));
    Device::new(
        "\\_SB_.GED_".into(),
        vec![
            &Name::new("_HID".into(), &"ACPI0013"),
            &Name::new(
                "_CRS".into(),
                &ResourceTemplate::new(vec![&pressed, &copied]),
            ),
            &Method::new(
                "_EVT".into(),
                1,
                true,
                vec![
                    &If::new(
                        &Equal::new(&Arg(0), &POWER_BUTTON_IRQ),
                        vec![&Notify::new(&button, &EVENT)],
                    ),
                    &If::new(
                        &Equal::new(&Arg(0), &GENERATION_IRQ),
                        vec![&Notify::new(&id, &EVENT)],
                    ),
                ],
            ),
        ],
    )
    .to_aml_bytes(code);
}

#[cfg(test)]
mod tests {
    use super::super::{MAX_VIRTIO_DEVICES, RESET_VECTOR};
    use super::*;

    #[test]
    fn the_largest_machine_is_described_below_the_reset_vector() {
        assert!(RSDP + tables(u8::MAX, MAX_VIRTIO_DEVICES).len() as u64 <= RESET_VECTOR);
    }
}
