use bellows_api::MIB;

use super::*;

const MEMORY: &str = "<memory unit='GiB'>1</memory>";
const BALLOON: &str = "<memballoon model='virtio' autodeflate='on'/>";

fn review(body: &str) -> (u64, Findings) {
    let text = format!("<domain type='kvm' xmlns:q='{QEMU_NAMESPACE}'>\n{body}</domain>");
    let mut findings = Findings::default();
    let bytes = Domain::parse(&text).unwrap().review(false, &mut findings);
    (bytes / MIB, findings)
}

fn with_device(device: &str) -> Findings {
    review(&format!("{MEMORY}<devices>{BALLOON}{device}</devices>")).1
}

#[test]
fn memory_is_summed_as_libvirt_sums_it() {
    let device = |model| {
        let size = "<target><size unit='M'>512</size></target>";
        format!("<memory model='{model}'>{size}</memory>")
    };
    let devices = format!(
        "<devices>{}{}</devices>",
        device("dimm"),
        device("virtio-mem")
    );
    let cells = "<cpu><numa><cell memory='262144'/><cell memory='1' unit='G'/></numa></cpu>";
    let extra = "<q:commandline><q:arg value='-object'/>\
                 <q:arg value='memory-backend-ram,id=a,size=64M'/></q:commandline>";
    for (body, mib) in [
        (
            "<memory>\n 1048576 <!-- KiB -->\n</memory>".to_owned(),
            1024,
        ),
        ("<memory unit='GB'>1</memory>".into(), 954),
        ("<memory unit='bytes'>134217729</memory>".into(), 129),
        (format!("<memory unit='g'>2</memory>{devices}"), 2048),
        (format!("{MEMORY}{cells}{devices}"), 2304),
        (format!("{MEMORY}{extra}"), 1088),
    ] {
        let (backed, findings) = review(&body);
        assert_eq!((backed, findings.objections), (mib, vec![]), "{body}");
    }
}

#[test]
fn each_obstacle_is_named_with_its_line() {
    let backing = "<hugepages/>\n<locked/>\n<allocation mode='immediate'/><access mode='shared'/>";
    let (_, findings) = review(&format!(
        "<memory unit='GiB'>1.5</memory>\n<memoryBacking>{backing}</memoryBacking>\n\
         <launchSecurity type='sev'/><q:commandline><q:arg value='-mem-prealloc'/></q:commandline>"
    ));
    let subjects: Vec<_> = findings.objections.iter().map(|it| &it.subject).collect();
    let expected = [
        "<launchSecurity type='sev'> on line 6",
        "<hugepages> on line 3",
        "<locked> on line 4",
        "<allocation mode='immediate'> on line 5",
        "<memory unit='GiB'> on line 2",
        "-mem-prealloc",
    ];
    assert_eq!(subjects, expected);
}

#[test]
fn devices_are_judged_as_their_options_would_be() {
    let fs = |more| format!("<filesystem><driver type='virtiofs'/>{more}</filesystem>");
    let huge = "<source><pagesize unit='MiB'>2</pagesize></source>";
    for (device, reason) in [
        ("<hostdev type='pci'/>", "past write protection"),
        ("<interface type='vhostuser'/>", "vhost-user back end"),
        (
            "<disk device='lun'><target bus='scsi'/></disk>",
            "device='disk'",
        ),
        ("<video><model blob='on'/></video>", "blob='off'"),
        ("<shmem name='a'/>", "would not count"),
        ("<memory model='nvdimm'/>", "as a disk"),
        (
            &format!("<memory model='dimm'>{huge}</memory>"),
            "huge pages",
        ),
        (&fs("<binary path='/opt/nydusd'/>"), "served by nydusd"),
    ] {
        let objections = with_device(device).objections;
        assert_eq!(objections.len(), 1, "{device}");
        assert!(objections[0].to_string().contains(reason), "{objections:?}");
    }
    for device in [
        "<hostdev type='usb'/><interface type='bridge'><driver name='vhost'/></interface>",
        "<!-- <hostdev type='pci'/> -->",
        &fs("<binary path='/usr/libexec/virtiofsd'/>"),
        &fs(""),
    ] {
        let findings = with_device(device);
        assert_eq!((findings.objections, findings.notes), (vec![], vec![]));
    }
    let notes = with_device("<disk><driver cache='none'/></disk>").notes;
    assert!(notes[0].contains("direct I/O"), "{notes:?}");
    assert!(review(MEMORY).1.notes[0].contains("autodeflate"));
}

#[test]
fn what_is_no_domain_says_why() {
    for (text, reason) in [
        ("", "not XML"),
        ("<domain>\n<a></b></domain>", "at 2:"),
        ("<network/>", "not <domain>"),
        ("<domain><qemu:commandline/></domain>", "add xmlns:qemu="),
    ] {
        let error = Domain::parse(text).err().unwrap().to_string();
        assert!(error.contains(reason), "{text}: {error}");
    }
}
