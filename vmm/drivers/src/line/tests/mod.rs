mod backends;
mod config;

use super::*;
use crate::findings::{FOREIGN_BACK_END, HUGE_PAGES, PAST_PROTECTION, PINNED};
use bellows_api::MIB;

const MONITOR: &str = "-chardev socket,id=bellows-monitor,fd=8 -qmp chardev:bellows-monitor";

fn line(text: &str) -> Line {
    let (kind, arguments) = match text.strip_prefix("ch ") {
        Some(arguments) => (Kind::CloudHypervisor, arguments),
        None => (Kind::Qemu, text),
    };
    Line {
        kind,
        program: "/dev/null".into(),
        name: "vmm".into(),
        arguments: arguments.split_whitespace().map(Into::into).collect(),
    }
}

/// With 7 for the RAM, 8 for the monitor, 9 for the agent, and 10 on for the files.
fn spell(words: &[Word], separator: &str) -> String {
    let number = |file| match file {
        Inherited::Ram => 7,
        Inherited::Control => 8,
        Inherited::Agent => 9,
        Inherited::Config(index) => 10 + RawFd::try_from(index).unwrap(),
    };
    let words: Vec<_> = words.iter().map(|word| word.spell(number)).collect();
    words.join(separator.as_ref()).into_string().unwrap()
}

fn rewritten(text: &str) -> String {
    spell(&line(text).plan(false).unwrap().words, " ")
}

fn plan(text: &str) -> Plan {
    line(text).plan(false).unwrap()
}

fn refusal(text: &str) -> String {
    line(text).plan(false).unwrap_err().to_string()
}

#[test]
fn a_plain_qemu_gains_ram_a_balloon_and_a_monitor() {
    assert_eq!(
        rewritten("-m 1G -nodefaults disk.img"),
        format!(
            "-m 1G -nodefaults disk.img -object memory-backend-file,id=pc.ram,size=1073741824,\
             share=off,x-use-canonical-path-for-ramblock-id=off,align=2097152,mem-path=/proc/self/fd/7 \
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
             align=2097152,mem-path=/proc/self/fd/7 {end} {MONITOR}"
        )
    );
    assert_eq!(
        line(&text).plan(false).unwrap().name.as_deref(),
        Some("a,b")
    );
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
        assert_eq!(
            line(text).plan(false).unwrap().memory_bytes,
            mib * MIB,
            "{text}"
        );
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
    let own = "--kernel k --api-socket path=api --balloon size=0";
    let text = format!("ch --memory size=1G {own}");
    assert_eq!(
        rewritten(&text),
        format!("--memory size=1G,shared=on {own}")
    );
    assert_eq!(
        line(&text).plan(false).unwrap().control,
        Control::ApiAt("api".into())
    );
    assert_eq!(
        rewritten("ch --kernel k"),
        "--kernel k --memory size=536870912,shared=on \
         --balloon size=0,deflate_on_oom=on,free_page_reporting=on --api-socket fd=8"
    );
}

#[test]
fn cloud_hypervisors_ram_is_only_made_shared_wherever_it_is_described() {
    let text = "ch --kernel k --memory=size=0 --memory-zone id=a,size=1G,mergeable=on id=b,shared=off,size=2G";
    let zones =
        "--memory=size=0,shared=on --memory-zone id=a,size=1G,shared=on id=b,size=2G,shared=on";
    assert!(rewritten(text).contains(zones));
    assert_eq!(line(text).plan(false).unwrap().memory_bytes, 3 << 30);
    assert_eq!(rewritten("ch --api-socket api"), "--api-socket api");

    let dir = tempfile::tempdir().unwrap();
    let text = format!("ch --restore source_url=file://{}", dir.path().display());
    let restore = |zone: &str| {
        let config = format!(
            r#"{{"memory": {{"size": 0, "zones": [{zone}]}}, "fs": [{{"tag": "t"}}], "net": null}}"#
        );
        std::fs::write(dir.path().join("config.json"), config).unwrap();
        line(&text).review(false)
    };
    let (plan, findings) = restore(r#"{"size": 1073741824, "file": null, "shared": false}"#);
    assert_eq!(
        (plan.memory_bytes, &plan.virtio_fs[..]),
        (1 << 30, &["--fs tag=t".to_owned()][..])
    );
    assert!(findings.objections.is_empty() && findings.notes[0].contains("not shared"));
    let (_, findings) = restore(r#"{"size": 1073741824, "file": "/proc/self/fd/900"}"#);
    assert_eq!(findings.objections[0].fix, "remove file");
}

#[test]
fn what_cannot_be_kept_safe_is_refused_with_its_reason() {
    let backend = "-machine memory-backend=a -object memory-backend";
    for (text, reason) in [
        ("-blockdev nvme,device=1", PAST_PROTECTION),
        ("-device vfio-pci,host=00:01.0", PAST_PROTECTION),
        ("-device {'driver':'vhost-user-blk-pci'}", FOREIGN_BACK_END),
        ("-netdev type=vhost-vdpa,id=n", PAST_PROTECTION),
        ("-mem-prealloc", PINNED),
        ("-overcommit mem-lock=on", PINNED),
        ("-object sev-guest,id=s", PINNED),
        ("-mem-path /dev/null", "in a device"),
        (
            &format!("{backend}-memfd,id=a,size=1G,hugetlb=on"),
            "huge pages",
        ),
        (
            &format!("{backend}-file,id=a,size=1G,mem-path=/bin/sh"),
            "holds data",
        ),
        (&format!("{backend}-ram,id=a,size=1G,prealloc=yes"), PINNED),
        (&format!("{backend}-ram,id=b,size=1G"), "not defined"),
        ("-readconfig /absent/vm.cfg", "cannot be read"),
        ("-daemonize -async-teardown", "which process"),
        ("-m lots", "QEMU cannot read"),
        ("-m 32", "below the minimum"),
        ("ch --kernel k --memory size=lots", "no size"),
        (
            "ch --kernel k --disk path=a vhost_user=on",
            FOREIGN_BACK_END,
        ),
        ("-device virtio-gpu-pci,blob=true", PINNED),
        (r#"-device {"driver":"virtio-vga","blob":true}"#, PINNED),
        ("-global virtio-gpu-device.blob=on", PINNED),
        (
            "-global driver=virtio-gpu-device,property=blob,value=on",
            PINNED,
        ),
        (
            "ch --kernel k --generic-vhost-user socket=a",
            FOREIGN_BACK_END,
        ),
        ("ch --kernel k --memory size=1G,hugepages=on", HUGE_PAGES),
        ("ch --restore source_url=file:///a", "snapshot"),
        ("ch --kernel k --memory-zone id=a,file=/f", "others may map"),
    ] {
        let error = format!("{:#}", line(text).plan(false).unwrap_err());
        assert!(error.contains(reason), "{text}: {error}");
    }
    for text in [
        "-drive file=a,,cache=none",
        r#"-blockdev {"cache":{"direct":false},"aio":"threads"}"#,
        "-netdev tap,id=n,vhost=on -device nvme,drive=d -overcommit mem-lock=off",
        "-append -mem-prealloc",
        "-device virtio-gpu,blob=off -drive file=a,aio=io_uring",
    ] {
        assert_eq!(line(text).plan(false).unwrap().direct_io, None, "{text}");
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
        let plan = line(&format!("{start}{option}")).plan(false).unwrap();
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

#[test]
fn a_size_that_qemu_rejects_is_refused() {
    for size in [
        "1GB", "1GiB", "1e3", "1.5B", "0x1.8G", "1.2.3G", ".", "16E", "1é", "size=-1",
    ] {
        assert!(
            refusal(&format!("-m {size}")).contains("cannot read"),
            "{size}"
        );
    }
    assert_eq!(plan("-m .5G").memory_bytes, 512 * MIB);
    assert_eq!(plan("-m 0x100").memory_bytes, 256 * MIB);
}

#[test]
fn no_spelling_hides_an_option_or_invents_one() {
    for text in [
        "--overcommit mem-lock",
        "-overcommit mem-lock=on-fault",
        "-overcommit mem-lock=off -overcommit mem-lock=y",
        "-snapshot --mem-prealloc",
        "-some-new-flag -mem-prealloc",
        "-device id=a,driver=vfio-pci",
        "-device virtio-gpu,id=g -set device.g.blob=yes",
        "-object cryptodev-vhost-user,id=c",
        "-incoming {'addr':{'transport':'rdma'}}",
        "-nographic nvme://0000:01:00.0/1",
        r#"-hda json:{"file":{"driver":"nvme"}}"#,
        "-device {'driver':",
        &format!("-device {{'a':{}", "[".repeat(100_000)),
        "-M xenfv",
    ] {
        assert!(line(text).plan(false).is_err(), "{text}");
    }
    for text in [
        "-overcommit mem-lock=false",
        "-overcommit mem-lock=no,cpu-pm=on",
        "-overcommit mem-lock=on -overcommit mem-lock=n",
        "-overcommit nomem-lock",
        "-kernel -mem-prealloc -D -mem-path -pidfile -readconfig",
        "-name {a} -id 100",
        "-daemonize -run-with async-teardown=off",
    ] {
        assert!(rewritten(text).starts_with(text), "{text}");
    }
    assert!(rewritten("-S -name").ends_with(&format!("{MONITOR} -name")));
    let several = refusal("-mem-prealloc -device vfio-pci -m 1");
    assert!(several.ends_with("lists 2 more)"), "{several}");
}

#[test]
fn the_agents_port_is_added_only_on_request() {
    assert!(!rewritten("").contains("agent"));
    let with_agent = line("").plan(true).unwrap();
    assert!(with_agent.agent && line("").rewrite(&with_agent, 7, None).is_err());
    assert!(spell(&with_agent.words, " ").contains("socket,id=bellows-agent,fd=9 "));
    for text in ["-M isapc", "ch --kernel k"] {
        let error = line(text).plan(true).unwrap_err().to_string();
        assert!(error.starts_with("--agent"), "{error}");
    }
}
