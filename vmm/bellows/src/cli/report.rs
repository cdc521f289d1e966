//! The file that `--report` names.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tempfile::NamedTempFile;

/// Where a report will go.
pub(super) enum Report {
    /// None was asked for.
    Unwanted,
    /// A regular file, replaced in one step so that no reader sees half of it.
    File(PathBuf),
    /// Something like `/dev/stdout` or a pipe, which must be written to and never replaced.
    Stream(PathBuf),
}

impl Report {
    /// Checks now that the report can be written, so that a long run does not end without one.
    /// It must not replace one of the VM's `inputs`.
    pub(super) fn prepare<'a>(
        path: Option<&Path>,
        inputs: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Result<Self> {
        let Some(path) = path else {
            return Ok(Self::Unwanted);
        };
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let mut inputs = inputs.into_iter().filter_map(|input| identity(input));
        ensure!(
            !inputs.any(|id| Some(id) == identity(path)),
            "cannot write the report to {path:?}: it is the VM's kernel, initrd or disk"
        );
        Self::try_prepare(path).with_context(|| format!("cannot write the report to {path:?}"))
    }

    fn try_prepare(path: &Path) -> Result<Self> {
        let ends_in_slash = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!path.is_dir() && !ends_in_slash, "it is a directory");
        let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"]
            .iter()
            .any(|prefix| path.starts_with(prefix));
        if path.exists() && (is_descriptor || !path.is_file()) {
            return Ok(Self::Stream(path.to_owned()));
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        temporary_beside(&path)?;
        Ok(Self::File(path))
    }

    pub(super) fn write(&self, report: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string_pretty(report)? + "\n";
        let (path, written) = match self {
            Self::Unwanted => return Ok(()),
            Self::File(path) => (path, replace(path, &text)),
            Self::Stream(path) => (path, append(path, &text)),
        };
        written.with_context(|| format!("cannot write the report to {path:?}"))
    }
}

fn replace(path: &Path, text: &str) -> Result<()> {
    let mut file = temporary_beside(path)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop).map_err(|it| it.error)?)
}

fn append(path: &Path, text: &str) -> Result<()> {
    let mut stream = File::options().append(true).open(path)?;
    Ok(stream.write_all(text.as_bytes())?)
}

fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    let dir = path.parent().context("it is a directory")?;
    dir.metadata()?;
    let mut builder = tempfile::Builder::new();
    Ok(builder
        .prefix(".bellows")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(dir)?)
}
