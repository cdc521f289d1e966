//! A VM's disk, and the options that follow its path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::header::start_of;

/// Formats of images, each with the place and the bytes that it is known by.
const HEADERS: [(&str, usize, &[u8]); 5] = [
    ("qcow2", 0, b"QFI\xfb"),
    ("VMDK", 0, b"KDMV"),
    ("VHDX", 0, b"vhdxfile"),
    ("VHD", 0, b"conectix"),
    ("VDI", 64, b"\x7f\x10\xda\xbe"),
];

/// Why direct I/O is refused where the pager cannot make the pin test.
pub const DIRECT_IO: &str = "means O_DIRECT, which writes guest memory past write protection and \
                             would lose data during eviction on this host; use cache=writeback, or \
                             see `bellows doctor`";

/// A disk image or block device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Disk {
    /// Where it is.
    pub path: PathBuf,
    /// As its operator stated it. With none it is raw.
    pub format: Option<DiskFormat>,
    /// Whether the guest is denied writes.
    pub read_only: bool,
    /// With none, it is direct where that suits the disk and is safe.
    pub cache: Option<Cache>,
    /// With none, the VMM's driver chooses.
    pub aio: Option<Aio>,
}

/// How an image holds its disk. A guest can write any header to a raw one, so this is never guessed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are QEMU's words")]
pub enum DiskFormat {
    #[default]
    Raw,
    Qcow2,
}

/// Whether the host's page cache is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cache {
    /// It is.
    Writeback,
    /// `O_DIRECT`.
    None,
    /// The same, and each write is durable once it is done.
    Directsync,
}

/// How the VMM makes its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are QEMU's words")]
pub enum Aio {
    Threads,
    Native,
    IoUring,
}

impl DiskFormat {
    /// As both Bellows and QEMU spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
        }
    }
}

impl Cache {
    /// Whether it means `O_DIRECT`.
    pub fn is_direct(self) -> bool {
        self != Self::Writeback
    }

    /// As both Bellows and QEMU spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Writeback => "writeback",
            Self::None => "none",
            Self::Directsync => "directsync",
        }
    }
}

impl Aio {
    /// As both Bellows and QEMU spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Threads => "threads",
            Self::Native => "native",
            Self::IoUring => "io_uring",
        }
    }
}

impl Disk {
    /// The disk that holds a seed for cloud-init.
    pub fn seed(path: PathBuf) -> Self {
        Self {
            path,
            format: Some(DiskFormat::Raw),
            read_only: true,
            ..Self::default()
        }
    }

    /// Parses `PATH[,KEY=VALUE]...`. The longest prefix that names an existing file is the path.
    pub fn parse(text: &OsStr) -> Result<Self> {
        let mut path = Path::new(text);
        let mut options = Vec::new();
        while path.symlink_metadata().is_err()
            && let Some((rest, option)) = split_last_option(path)
        {
            options.push(option);
            path = rest;
        }
        let mut disk = Self {
            path: path.to_owned(),
            ..Self::default()
        };
        if options.contains(&("aio", "native")) {
            disk.cache = Some(Cache::None);
        }
        for (key, value) in options.into_iter().rev() {
            disk.apply(key, value)
                .with_context(|| format!("cannot use disk {path:?} with {key}={value}"))?;
        }
        ensure!(
            disk.aio != Some(Aio::Native) || disk.asks_for_direct_io(),
            "cannot use disk {path:?} with aio=native: it needs cache=none or cache=directsync"
        );
        Ok(disk)
    }

    /// What follows its path, for [`Self::parse`]. Defaults are left out, for an older daemon's sake.
    pub fn options(&self) -> String {
        let read_only = self.read_only.then(|| ",readonly=on".to_owned());
        let cache = self.cache.map(|cache| format!(",cache={}", cache.name()));
        let aio = self.aio.map(|aio| format!(",aio={}", aio.name()));
        let format = self.format.map(|it| format!(",format={}", it.name()));
        ([format, read_only, cache, aio].into_iter().flatten()).collect()
    }

    /// Refuses an image whose header says something else than its operator did.
    pub(crate) fn check_format(&self) -> Result<()> {
        if self.format == Some(DiskFormat::Raw) {
            return Ok(());
        }
        let header = start_of(&self.path, 72);
        let is_at = |at: usize, magic| header.get(at..).is_some_and(|it| it.starts_with(magic));
        let seen = HEADERS.iter().find(|(_, at, magic)| is_at(*at, magic));
        match (self.format, seen.map(|(name, ..)| *name)) {
            (Some(_), Some("qcow2")) | (None, None) => Ok(()),
            (Some(_), _) => bail!("it is no qcow2 image, although format=qcow2 says so"),
            (None, Some("qcow2")) => bail!(
                "it starts like a qcow2 image; add ,format=qcow2 if it is one, and else ,format=raw"
            ),
            (None, Some(name)) => bail!(
                "it starts like a {name} image; convert it with qemu-img if it is one, and else \
                 add ,format=raw"
            ),
        }
    }

    /// Whether it must be opened with `O_DIRECT`.
    pub fn asks_for_direct_io(&self) -> bool {
        self.cache.is_some_and(Cache::is_direct)
    }

    fn apply(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("readonly", "on" | "true") => self.read_only = true,
            ("readonly", "off" | "false") => self.read_only = false,
            ("format", "raw") => self.format = Some(DiskFormat::Raw),
            ("format", "qcow2") => self.format = Some(DiskFormat::Qcow2),
            ("direct" | "cache.direct", "on" | "true") if self.asks_for_direct_io() => {}
            ("cache", "none") | ("direct" | "cache.direct", "on" | "true") => {
                self.cache = Some(Cache::None)
            }
            ("cache", "writeback") | ("direct" | "cache.direct", "off" | "false") => {
                self.cache = Some(Cache::Writeback)
            }
            ("cache", "directsync") => self.cache = Some(Cache::Directsync),
            ("aio", "threads") => self.aio = Some(Aio::Threads),
            ("aio", "native") => self.aio = Some(Aio::Native),
            ("aio", "io_uring") => self.aio = Some(Aio::IoUring),
            ("vhost_user", "on" | "true") => bail!(
                "a vhost-user back end writes guest memory past write protection \
                 and would lose data during eviction"
            ),
            ("format", _) => {
                bail!("only raw and qcow2 images are supported; convert it with qemu-img")
            }
            _ => bail!(
                "unknown option; a disk takes format=raw|qcow2, readonly=on, \
                 cache=writeback|none|directsync and aio=threads|native|io_uring"
            ),
        }
        Ok(())
    }
}

fn split_last_option(text: &Path) -> Option<(&Path, (&str, &str))> {
    let bytes = text.as_os_str().as_bytes();
    let comma = bytes.iter().rposition(|&byte| byte == b',')?;
    let option = str::from_utf8(&bytes[comma + 1..])
        .ok()
        .filter(|text| !text.contains('/'))?;
    Some((
        Path::new(OsStr::from_bytes(&bytes[..comma])),
        option.split_once('=')?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn disk(text: impl AsRef<OsStr>) -> Result<Disk, String> {
        Disk::parse(text.as_ref()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_that_exists_is_never_read_as_options() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("my disk,cache=none");
        std::fs::write(&path, "data").unwrap();
        let plain = Disk {
            path: path.clone(),
            ..Disk::default()
        };
        assert_eq!(disk(&path), Ok(plain.clone()));
        let with_option = dir.path().join("my disk,cache=none,readonly=on");
        assert_eq!(
            disk(with_option),
            Ok(Disk {
                read_only: true,
                ..plain
            })
        );
    }

    #[test]
    fn a_format_is_stated_and_never_guessed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (header, option, refusal) in [
            (&b"data"[..], "", None),
            (b"QFI\xfb", "", Some("add ,format=qcow2")),
            (b"QFI\xfb", ",format=qcow2", None),
            (b"QFI\xfb", ",format=raw", None),
            (b"KDMV", "", Some("VMDK")),
            (b"data", ",format=qcow2", Some("no qcow2")),
        ] {
            std::fs::write(&file, header).unwrap();
            let disk = disk(format!("{}{option}", file.path().display())).unwrap();
            assert_eq!(disk.options(), option);
            match (disk.check_format(), refusal) {
                (Err(error), Some(words)) => assert!(error.to_string().contains(words), "{error}"),
                (checked, _) => assert_eq!(checked.is_ok(), refusal.is_none()),
            }
        }
    }

    #[test]
    fn a_missing_file_keeps_its_commas() {
        for text in ["/missing/a,b.img", "/missing/a,b=c/d.img"] {
            assert_eq!(disk(text).unwrap().path, Path::new(text));
        }
    }

    #[test]
    fn a_cache_mode_is_known_in_every_spelling_and_survives_printing() {
        for (options, cache, aio) in [
            ("cache=none", Some(Cache::None), None),
            ("cache=directsync,direct=on", Some(Cache::Directsync), None),
            (
                "direct=on,aio=io_uring",
                Some(Cache::None),
                Some(Aio::IoUring),
            ),
            (
                "aio=native,readonly=on",
                Some(Cache::None),
                Some(Aio::Native),
            ),
            ("aio=io_uring", None, Some(Aio::IoUring)),
            ("cache=writeback", Some(Cache::Writeback), None),
            ("direct=off", Some(Cache::Writeback), None),
        ] {
            let read = disk(format!("/missing/a.img,{options}")).unwrap();
            assert_eq!((read.cache, read.aio), (cache, aio));
            assert_eq!(disk(format!("/missing/a.img{}", read.options())), Ok(read));
        }
        for (options, words) in [
            ("colour=red", "colour=red"),
            ("aio=native,cache=writeback", "needs cache=none"),
        ] {
            let error = disk(format!("/missing/a.img,{options}")).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
