//! Several backends, memory devices, files as RAM, and virtio-fs.

use std::fs;
use std::os::unix::net::UnixListener;

use super::*;

const BY_ID: &str = "x-use-canonical-path-for-ramblock-id=off";

/// In MiB: what the guest sees, the RAM file and all backends. Then whether more may be mapped.
fn layout(text: &str) -> ([u64; 3], bool) {
    let plan = plan(text);
    let sizes = [plan.memory_bytes, plan.ram_bytes, plan.backed_bytes];
    (sizes.map(|bytes| bytes / MIB), plan.maps_more)
}

#[test]
fn nodes_keep_their_bindings_and_their_names() {
    let text = "-m 768 -object memory-backend-ram,id=a,size=512M,host-nodes=0-1,policy=bind \
        -numa node,memdev=a -object memory-backend-ram,id=b,size=128M,host-nodes=2,policy=preferred,\
        merge=off,dump=off,reserve=off,prealloc=off -numa node,memdev=/objects/b \
        -object memory-backend-memfd,id=c,size=128M,seal=on -numa node,memdev=c -numa node";
    assert_eq!(layout(text), ([768, 512, 768], true));
    let new = rewritten(text);
    for object in [
        format!(
            "file,id=a,size=536870912,share=off,{BY_ID},host-nodes=0-1,policy=bind,\
             align=2097152,mem-path=/proc/self/fd/7"
        ),
        format!(
            "memfd,id=b,size=134217728,share=off,{BY_ID},host-nodes=2,policy=preferred,merge=off,\
             dump=off,reserve=off"
        ),
        "memfd,id=c,size=134217728,share=off".into(),
    ] {
        assert!(new.contains(&format!(" memory-backend-{object} ")), "{new}");
    }
    assert!(!new.contains("pc.ram"), "{new}");
}

#[test]
fn base_ram_is_created_before_a_dimms() {
    let text = "-m 256,slots=2,maxmem=1G -object memory-backend-ram,id=d,size=128M \
                -device pc-dimm,memdev=d";
    assert_eq!(layout(text), ([384, 256, 384], true));
    let start = "-m 256,slots=2,maxmem=1G -object memory-backend-file,id=pc.ram,";
    assert!(rewritten(text).starts_with(start));
}

#[test]
fn only_memory_that_is_there_at_boot_is_the_guests() {
    let spare = "-object memory-backend-ram,id=s,size=3G";
    for (text, expected) in [
        ("-m 1G,maxmem=1G", ([1024; 3], false)),
        ("-m 1G,slots=8,maxmem=8G", ([1024; 3], true)),
        ("-M memory.size=1G,memory.max-size=2G", ([1024; 3], true)),
        (
            "-m 1G -numa node,mem=512 -numa node,mem=512",
            ([1024; 3], false),
        ),
        (&format!("-m 1G {spare}"), ([1024, 1024, 4096], true)),
        (
            &format!("-m 1G,maxmem=4G {spare} -device virtio-mem-pci,memdev=s"),
            ([1024, 1024, 4096], true),
        ),
        (
            &format!("-m 1G,maxmem=4G {spare} -device pc-dimm,id=d -set device.d.memdev=s"),
            ([4096, 1024, 4096], true),
        ),
        (
            &format!("-m 1G,maxmem=4G {spare} -global pc-dimm.memdev=s -device pc-dimm"),
            ([4096, 1024, 4096], true),
        ),
    ] {
        assert_eq!(layout(text), expected, "{text}");
    }
    // A backend that could be unplugged is never the RAM file.
    let text = format!("{spare} -object memory-backend-ram,id=r,size=1G -M memory_backend=r");
    assert_eq!(layout(&text), ([1024, 0, 4096], true));
    assert!(
        rewritten(&text).starts_with("-object memory-backend-file,id=bellows-anchor,size=4096,")
    );
    let huge = "-object memory-backend-ram,id=a,size=15E -object memory-backend-ram,id=b,size=15E";
    assert!(refusal(huge).contains("above the maximum"));
}

#[test]
fn a_file_is_replaced_only_if_it_holds_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name).display().to_string();
    fs::write(path("empty"), "").unwrap();
    fs::write(path("full"), "x").unwrap();
    let lines = |name| {
        let backend = "-M memory-backend=r -object memory-backend-file,id=r,size=1G,share=on";
        [
            format!("{backend},discard-data=on,mem-path={}", path(name)),
            format!("-m 1G -mem-path {}", path(name)),
        ]
    };
    for text in ["", "empty", "absent"].into_iter().flat_map(lines) {
        let new = rewritten(&text);
        assert!(
            !new.contains(&path("")) && !new.contains(" -mem-path"),
            "{new}"
        );
        assert!(
            new.contains("share=off") && !new.contains("discard"),
            "{new}"
        );
    }
    for text in lines("full") {
        assert!(refusal(&text).contains("holds data"), "{text}");
    }
    let [backend, _] = lines("");
    assert!(refusal(&format!("{backend},pmem=on")).contains("persistent memory"));
    assert!(refusal(&format!("{backend},readonly=on")).contains("from a file"));
}

#[test]
fn an_image_must_be_read_only() {
    let image = "-object memory-backend-file,id=i,mem-path=/bin/sh,size=128M";
    for (device, fix) in [
        ("nvdimm", "readonly=on"),
        ("virtio-pmem-pci", "readonly=on"),
        ("ivshmem-plain", "remove the device"),
    ] {
        let error = refusal(&format!("{image} -device {device},memdev=i"));
        assert!(error.starts_with(&format!("-device {device}")) && error.contains(fix));
        let text = format!("{image},readonly=on -device {device},memdev=i");
        if fix == "readonly=on" {
            assert!(rewritten(&text).starts_with(&text));
            assert_eq!(layout(&text), ([128; 3], false));
        }
    }
    let template = format!("{image},readonly=on,rom=off -device nvdimm,memdev=i");
    assert!(refusal(&template).contains("would not count"));
}

#[test]
fn virtio_fs_keeps_shared_memory_shared() {
    let text = "-m 256 -object memory-backend-file,id=a,size=128M,mem-path=/dev/shm,share=on \
        -object memory-backend-memfd,id=b,size=64M -object memory-backend-ram,id=c,size=64M \
        -numa node,memdev=a -numa node,memdev=b -numa node,memdev=c \
        -chardev socket,id=fs,path=/absent/fs -device vhost-user-fs-pci,chardev=fs,tag=home";
    assert_eq!(plan(text).virtio_fs, ["vhost-user-fs-pci,tag=home"]);
    let new = rewritten(text);
    let shares: Vec<_> = new.split("share=").skip(1).map(|it| &it[..2]).collect();
    assert_eq!(shares, ["on", "on", "of"]);
}

#[test]
fn a_back_end_that_cannot_be_found_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("fs.sock");
    let served = format!("socket,id=fs,path={}", path.display());
    let with = |chardev: &str| format!("-chardev {chardev} -device vhost-user-fs-pci,chardev=fs");
    assert!(plan(&with(&served)).maps_more);
    let listener = UnixListener::bind(&path).unwrap();
    let this_program = fs::read_to_string("/proc/self/comm").unwrap();
    for (chardev, reason) in [
        (
            served.as_str(),
            format!("served by {}", this_program.trim()).as_str(),
        ),
        ("socket,id=fs,path=a,server=on,wait=off", "waits for"),
        ("socket,id=fs,path=a,server,nowait", "waits for"),
        ("socket,id=fs,fd=3", "as a descriptor"),
        ("socket,id=fs,host=localhost,port=1", "not on a Unix socket"),
        ("null,id=other", "no chardev"),
    ] {
        let error = refusal(&with(chardev));
        assert!(error.contains(reason), "{chardev}: {error}");
    }
    drop(listener);
}

#[test]
fn virtio_mem_keeps_the_features_that_its_own_backend_gave_it() {
    for (machine, backend, device, is_pinned) in [
        ("pc-q35-7.2", "ram", "", true),
        ("pc-i440fx-8.0+pve0", "ram", "", true),
        ("pc-q35-9.0", "ram", ",unplugged-inaccessible=auto", true),
        ("pc-q35-9.0", "ram", "", false),
        ("pc-q35-7.2", "memfd", "", false),
        ("pc-q35-7.2", "ram", ",unplugged-inaccessible=on", false),
    ] {
        let new = rewritten(&format!(
            "-M {machine} -object memory-backend-{backend},id=v,size=1G \
             -device virtio-mem-pci,memdev=v{device}"
        ));
        assert_eq!(new.contains("inaccessible=off"), is_pinned, "{new}");
    }
}

#[test]
fn old_machines_keep_their_names_for_memory() {
    let ram = rewritten("-M pc-i440fx-2.12 -m 256 -numa node,mem=128 -numa node,mem=128");
    assert!(ram.contains(&format!("id=pc.ram,size=268435456,share=off,{BY_ID}")));
    let key = "x-use-canonical-path-for-ramblock-id";
    let own = rewritten(&format!("-object memory-backend-ram,id=a,size=1G,{key}=on"));
    assert!(own.contains(&format!("id=a,size=1073741824,share=off,{key}=on ")));
}
