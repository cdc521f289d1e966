//! A VM's disk, and the options that follow its path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// Why direct I/O is refused where the pager cannot make the pin test.
pub const DIRECT_IO: &str = "means O_DIRECT, which writes guest memory past write protection and \
                             would lose data during eviction on this host; use cache=writeback, or \
                             see `bellows doctor`";

/// A raw disk image or block device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Disk {
    /// Where it is.
    pub path: PathBuf,
    /// Whether the guest is denied writes.
    pub read_only: bool,
    /// With none, it is direct where that suits the disk and is safe.
    pub cache: Option<Cache>,
    /// With none, the VMM's driver chooses.
    pub aio: Option<Aio>,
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
        [read_only, cache, aio].into_iter().flatten().collect()
    }

    /// Whether it must be opened with `O_DIRECT`.
    pub fn asks_for_direct_io(&self) -> bool {
        self.cache.is_some_and(Cache::is_direct)
    }

    fn apply(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("readonly", "on" | "true") => self.read_only = true,
            ("readonly", "off" | "false") => self.read_only = false,
            ("format", "raw") => {}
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
            ("format", _) => bail!("only raw images are supported; convert it with qemu-img"),
            _ => bail!(
                "unknown option; a disk takes readonly=on, cache=writeback|none|directsync and \
                 aio=threads|native|io_uring"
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
