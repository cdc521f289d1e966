//! The seed for cloud-init: a small disk labelled CIDATA, which has its user data.

use std::fs::File;
use std::io::{Cursor, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bellows_api::{MIB, Name, Size, check_file};
use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use serde_json::json;

const MAX_FILE_BYTES: u64 = 16 * MIB;
/// What the file system gets beyond twice its files.
const SPARE_BYTES: usize = 256 << 10;
const USER_DATA: &str = "user-data";
const META_DATA: &str = "meta-data";
/// How user data starts if cloud-init is to act on it, and else it would be skipped in silence.
const TEXT_STARTS: [&str; 8] = [
    "#cloud-",
    "#!",
    "#include",
    "#part-handler",
    "## template:",
    "Content-Type:",
    "MIME-Version:",
    "From ",
];

/// The seed's bytes. `source` is such a disk already, or user data, or a folder with a `user-data`
/// file and any of cloud-init's others.
pub fn make_seed(source: &Path, vm: &Name) -> Result<Vec<u8>> {
    make(source, vm).with_context(|| format!("cannot use {source:?} for cloud-init"))
}

fn make(source: &Path, vm: &Name) -> Result<Vec<u8>> {
    let mut files = Vec::new();
    if source.is_dir() {
        let bytes = read(&source.join(USER_DATA)).context("cannot read its user-data file")?;
        files.push((USER_DATA, user_data(bytes)?));
        for name in [META_DATA, "network-config", "vendor-data"] {
            let path = source.join(name);
            if path.metadata().is_ok_and(|file| file.len() > 0) {
                let bytes = read(&path).with_context(|| format!("cannot read its {name} file"))?;
                files.push((name, plain_text(bytes)));
            }
        }
    } else {
        let bytes = read(source)?;
        if let Some(label) = volume_label(&bytes) {
            let is_seed = label.trim_ascii().eq_ignore_ascii_case(b"cidata");
            let label = String::from_utf8_lossy(label.trim_ascii());
            ensure!(
                is_seed || label == "config-2",
                "it is a disk labelled {label:?}, not cidata"
            );
            return Ok(bytes);
        }
        files.push((USER_DATA, user_data(bytes)?));
    }
    if files.iter().all(|(name, _)| *name != META_DATA) {
        // A new id tells cloud-init that this is a first boot, also of a disk that has had one.
        let since_1970 = std::time::UNIX_EPOCH.elapsed()?.as_millis();
        let id = format!("{}-{since_1970}", vm.as_str());
        let meta = json!({"instance-id": id, "local-hostname": vm.as_str()});
        files.push((META_DATA, meta.to_string().into()));
    }
    disk_of(&files)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    check_file(path, File::options().read(true))?;
    let mut bytes = Vec::new();
    let length = File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        length as u64 <= MAX_FILE_BYTES,
        "it is larger than {}",
        Size(MAX_FILE_BYTES)
    );
    Ok(bytes)
}

/// The label of an ISO 9660 or FAT image.
fn volume_label(bytes: &[u8]) -> Option<&[u8]> {
    let has = |at: usize, magic: &[u8]| bytes.get(at..).is_some_and(|it| it.starts_with(magic));
    match () {
        () if has(0x8001, b"CD001") => bytes.get(0x8028..0x8048),
        () if has(510, &[0x55, 0xaa]) && has(54, b"FAT") => bytes.get(43..54),
        () if has(510, &[0x55, 0xaa]) && has(82, b"FAT32") => bytes.get(71..82),
        () => None,
    }
}

/// As Linux wants it, if it is UTF-8: with no byte order mark or blank start, and bare line feeds.
fn plain_text(bytes: Vec<u8>) -> Vec<u8> {
    match String::from_utf8(bytes) {
        Ok(text) => (text
            .trim_start_matches(['\u{feff}', '\r', '\n'])
            .replace("\r\n", "\n"))
        .into(),
        Err(error) => error.into_bytes(),
    }
}

fn user_data(bytes: Vec<u8>) -> Result<Vec<u8>> {
    const GZIP: &[u8] = &[0x1f, 0x8b];
    let bytes = plain_text(bytes);
    let start = bytes.trim_ascii_start().to_ascii_lowercase();
    let is_known = |it: &&str| start.starts_with(it.to_ascii_lowercase().as_bytes());
    if bytes.starts_with(GZIP) || TEXT_STARTS.iter().any(is_known) {
        return Ok(bytes);
    }
    ensure!(
        !bytes.contains(&0),
        "its user data is not plain text; save it as UTF-8"
    );
    bail!("its user data must start with a line such as #cloud-config or #!/bin/sh")
}

fn disk_of(files: &[(&str, Vec<u8>)]) -> Result<Vec<u8>> {
    let bytes: usize = files.iter().map(|(_, bytes)| bytes.len()).sum();
    let mut disk = Cursor::new(vec![
        0;
        (2 * bytes + 1).next_multiple_of(SPARE_BYTES)
            + SPARE_BYTES
    ]);
    fatfs::format_volume(
        &mut disk,
        FormatVolumeOptions::new().volume_label(*b"CIDATA     "),
    )?;
    let volume = FileSystem::new(&mut disk, FsOptions::new())?;
    for (name, bytes) in files {
        volume.root_dir().create_file(name)?.write_all(bytes)?;
    }
    volume.unmount()?;
    Ok(disk.into_inner())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const CLEAN: &str = "#cloud-config\nusers: [default]\n";

    fn seed(source: &Path) -> Result<Vec<u8>, String> {
        make_seed(source, &"web".parse().unwrap()).map_err(|error| format!("{error:#}"))
    }

    fn file_in(seed: Vec<u8>, name: &str) -> String {
        let volume = FileSystem::new(Cursor::new(seed), FsOptions::new()).unwrap();
        std::io::read_to_string(volume.root_dir().open_file(name).unwrap()).unwrap()
    }

    #[test]
    fn user_data_arrives_as_linux_wants_it_or_is_refused_with_the_cause() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let of = |text: &str| fs::write(&file, text).map(|()| seed(file.path())).unwrap();
        for text in [CLEAN, "\u{feff}\r\n#cloud-config\r\nusers: [default]\r\n"] {
            assert_eq!(file_in(of(text).unwrap(), USER_DATA), CLEAN);
        }
        assert!(file_in(of(CLEAN).unwrap(), META_DATA).contains(r#""local-hostname":"web""#));
        for (text, words) in [
            ("users: []", "#cloud-config"),
            ("#\0c\0", "UTF-8"),
            ("", "empty"),
        ] {
            assert!(of(text).unwrap_err().contains(words), "{text}");
        }
    }

    #[test]
    fn a_folder_gives_its_own_files_and_a_seed_stays_as_it_is() {
        let dir = tempfile::tempdir().unwrap();
        assert!(seed(dir.path()).unwrap_err().contains("user-data file"));
        let files = [
            (USER_DATA, CLEAN),
            (META_DATA, "instance-id: a"),
            ("network-config", "version: 2"),
        ];
        (files.iter()).for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        let made = seed(dir.path()).unwrap();
        (files.iter()).for_each(|(name, text)| assert_eq!(file_in(made.clone(), name), *text));
        fs::write(dir.path().join("seed.img"), &made).unwrap();
        assert!(seed(&dir.path().join("seed.img")) == Ok(made));
    }
}
