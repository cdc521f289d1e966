use super::*;
use crate::plan::{OUTSIDE_PURCHASE, PAST_PROTECTION, PINNED};

const MONITOR: &str =
    "-chardev socket,id=bellows-monitor,fd=8 -mon chardev=bellows-monitor,mode=control";

fn line(text: &str) -> Line {
    let (kind, arguments) = match text.strip_prefix("ch ") {
        Some(arguments) => (Kind::CloudHypervisor, arguments),
        None => (Kind::Qemu, text),
    };
    Line {
        kind,
        program: "/bin/true".into(),
        name: "vmm".into(),
        arguments: arguments.split_whitespace().map(Into::into).collect(),
    }
}

fn rewritten(text: &str) -> String {
    let arguments = line(text).plan().unwrap().arguments(7, 8);
    arguments.join(" ".as_ref()).into_string().unwrap()
}

#[test]
fn a_plain_qemu_gains_ram_a_balloon_and_a_monitor() {
    assert_eq!(
        rewritten("-m 1G -nodefaults disk.img"),
        format!(
            "-m 1G -nodefaults disk.img -object memory-backend-file,id=pc.ram,size=1073741824,\
             share=off,x-use-canonical-path-for-ramblock-id=off,mem-path=/proc/self/fd/7 \
             -machine memory-backend=pc.ram -device virtio-balloon-pci,id=bellows-balloon,\
             deflate-on-oom=on,free-page-reporting=on {MONITOR}"
        )
    );
    let microvm = rewritten("-M microvm,acpi=off");
    assert!(microvm.contains("=microvm.ram ") && microvm.contains("virtio-balloon-device"));
}

#[test]
fn libvirts_backend_is_replaced_in_place_and_its_balloon_kept() {
    let start = "-name guest=a,,b,debug-threads=on -machine pc,memory-backend=mem -m 256 -object";
    let end = r#"-nodefaults -device {"driver":"virtio-balloon-pci","id":"balloon0"}"#;
    let text = format!(
        r#"{start} {{"qom-type":"memory-backend-ram","id":"mem","size":268435456,"host-nodes":[0,2]}} {end}"#
    );
    assert_eq!(
        rewritten(&text),
        format!(
            "{start} memory-backend-file,id=mem,size=268435456,share=off,\
             x-use-canonical-path-for-ramblock-id=off,host-nodes=0,host-nodes=2,\
             mem-path=/proc/self/fd/7 {end} {MONITOR}"
        )
    );
    assert_eq!(line(&text).plan().unwrap().name.as_deref(), Some("a,b"));
}

#[test]
fn memory_is_read_as_the_vmm_reads_it() {
    for (text, mib) in [
        ("", 128),
        ("-m 512", 512),
        ("--m size=524288k", 512),
        ("-m 1G -m 1.5G", 1536),
        ("-append -m -kernel 99", 128),
        (
            "-object memory-backend-memfd,id=a,size=2G -numa node,memdev=a",
            2048,
        ),
        ("ch --kernel k", 512),
        ("ch --kernel k --memory size=1G,mergeable=on -v", 1024),
        ("ch --memory=size=268435456 --kernel=k", 256),
    ] {
        assert_eq!(line(text).plan().unwrap().memory_bytes, mib * MIB, "{text}");
    }
}

#[test]
fn qemus_default_monitor_survives_ours() {
    for (text, added) in [
        ("-nographic", "-serial mon:stdio"),
        ("-nographic -serial null", "-monitor stdio"),
        ("-vnc :0", "-monitor vc:80Cx24C"),
        ("-nographic -serial mon:stdio", "reporting=on"),
        ("-qmp stdio", "reporting=on"),
    ] {
        assert!(
            rewritten(text).ends_with(&format!("{added} {MONITOR}")),
            "{text}"
        );
    }
}

#[test]
fn cloud_hypervisor_keeps_its_own_api_and_balloon() {
    let zone = "--memory size=0,thp=off --memory-zone id=ram,size=1073741824,shared=on,\
                file=/proc/self/fd/7";
    let own = "--kernel k --api-socket path=api --balloon size=0";
    let text = format!("ch --memory size=1G {own}");
    assert_eq!(rewritten(&text), format!("{own} {zone}"));
    assert_eq!(
        line(&text).plan().unwrap().control,
        Control::ApiAt("api".into())
    );
    assert_eq!(
        rewritten("ch --kernel k --memory size=1G"),
        format!(
            "--kernel k {zone} --balloon size=0,deflate_on_oom=on,free_page_reporting=on \
             --api-socket fd=8"
        )
    );
}

#[test]
fn what_cannot_be_kept_safe_is_refused_with_its_reason() {
    let backend = "-machine memory-backend=a -object memory-backend";
    for (text, reason) in [
        ("-blockdev nvme,device=1", PAST_PROTECTION),
        ("-device vfio-pci,host=00:01.0", PAST_PROTECTION),
        (r#"-device {"driver":"vhost-user-fs-pci"}"#, PAST_PROTECTION),
        ("-netdev type=vhost-vdpa,id=n", PAST_PROTECTION),
        ("-mem-prealloc", PINNED),
        ("-overcommit mem-lock=on", PINNED),
        ("-object sev-guest,id=s", PINNED),
        ("-mem-path /dev/hugepages", "huge pages"),
        (
            &format!("{backend}-memfd,id=a,size=1G,hugetlb=on"),
            "huge pages",
        ),
        (
            &format!("{backend}-file,id=a,size=1G,mem-path=f"),
            "others may map",
        ),
        (&format!("{backend}-ram,id=a,size=1G,prealloc=yes"), PINNED),
        (&format!("{backend}-ram,id=b,size=1G"), OUTSIDE_PURCHASE),
        (&format!("{backend}-ram,id=a {backend}-ram,id=b"), "several"),
        ("-m 1G,slots=2,maxmem=4G", OUTSIDE_PURCHASE),
        ("-readconfig vm.cfg", "spell them out"),
        ("-daemonize -async-teardown", "which process"),
        ("-m lots", "cannot read the size"),
        ("-m 32", "below the minimum"),
        ("-m 131080k", "whole number"),
        ("ch --kernel k --disk path=a vhost_user=on", PAST_PROTECTION),
        ("-device virtio-gpu-pci,blob=true", PINNED),
        (r#"-device {"driver":"virtio-vga","blob":true}"#, PINNED),
        ("-global virtio-gpu-device.blob=on", PINNED),
        (
            "-global driver=virtio-gpu-device,property=blob,value=on",
            PINNED,
        ),
        ("ch --kernel k --fs tag=a", PAST_PROTECTION),
        ("ch --kernel k --memory size=1G,hugepages=on", PINNED),
        ("ch --restore source_url=file:///a", "snapshot"),
        ("ch --api-socket api", "through the API"),
    ] {
        let error = format!("{:#}", line(text).plan().unwrap_err());
        assert!(error.contains(reason), "{text}: {error}");
    }
    for text in [
        "-drive file=a,,cache=none",
        r#"-blockdev {"cache":{"direct":false},"aio":"threads"}"#,
        "-netdev tap,id=n,vhost=on -device nvme,drive=d -overcommit mem-lock=off",
        "-append -mem-prealloc",
        "-device virtio-gpu,blob=off -drive file=a,aio=io_uring",
    ] {
        assert_eq!(line(text).plan().unwrap().direct_io, None, "{text}");
    }
}

#[test]
fn direct_io_is_known_in_every_spelling() {
    for (start, option) in [
        ("", "-drive file=a,cache=none"),
        ("", "-drive file=a,cache=directsync"),
        ("", "-drive file=a,file.cache.direct"),
        ("", r#"-blockdev {"file":{"cache":{"direct":true}}}"#),
        ("", "-blockdev file,filename=a,aio=native"),
        ("ch --kernel k ", "--disk path=b,direct=on"),
    ] {
        let plan = line(&format!("{start}{option}")).plan().unwrap();
        assert_eq!(plan.direct_io.as_deref(), Some(option));
    }
}

#[test]
fn a_question_is_no_guest() {
    for (text, is_probe) in [
        (
            "-S -nodefaults -machine none,accel=kvm:tcg -daemonize",
            true,
        ),
        ("--version", true),
        ("-cpu help", true),
        ("-device virtio-net,?", true),
        ("ch --version", true),
        ("-M q35 -append help -name none", false),
        ("ch --kernel k", false),
    ] {
        assert_eq!(line(text).is_probe(), is_probe, "{text}");
    }
}
