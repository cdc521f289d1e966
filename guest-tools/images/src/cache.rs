//! The image cache. An entry is either whole or absent, and never changes.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

use crate::scratch::Scratch;

/// Each layout has its own folder, so that versions of Bellows can share a cache.
const LAYOUT: &str = "v1";

pub(crate) struct Cache {
    root: PathBuf,
}

impl Cache {
    pub(crate) fn locate() -> Result<Self> {
        let var = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let caches = var("XDG_CACHE_HOME").filter(|path| path.is_absolute());
        let root = var("BELLOWS_CACHE_DIR")
            .or_else(|| Some(caches?.join("bellows")))
            .or_else(|| Some(env::home_dir()?.join(".cache/bellows")))
            .context("no folder for guest images; set BELLOWS_CACHE_DIR")?;
        Ok(Self {
            root: path::absolute(root)?.join(LAYOUT),
        })
    }

    /// Returns the entry `name` on `shelf`. If it is absent, `build` makes it, as a file or a
    /// folder, at the path it is given. `build` must not ask for another entry on the same shelf.
    pub(crate) fn entry(
        &self,
        shelf: &str,
        name: &str,
        what: &str,
        build: impl FnOnce(&Scratch, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let shelf = self.root.join(shelf);
        let entry = shelf.join(name);
        if entry.exists() {
            return Ok(entry);
        }
        let lock = fs::create_dir_all(&shelf)
            .and_then(|()| File::open(&shelf))
            .and_then(|folder| folder.lock().map(|()| folder))
            .with_context(|| format!("cannot use the image cache {}", shelf.display()))?;
        if !entry.exists() {
            eprintln!(
                "bellows: preparing {what} in {} (first use only)",
                shelf.display()
            );
            let scratch = Scratch::new(&shelf)?;
            let draft = scratch.path().join("entry");
            build(&scratch, &draft)
                .and_then(|()| sync_tree(&draft))
                .and_then(|()| Ok(fs::rename(&draft, &entry)?))
                .with_context(|| format!("cannot prepare {what}"))?;
        }
        drop(lock);
        Ok(entry)
    }
}

/// Keeps a power cut from leaving an entry with a name but no contents.
fn sync_tree(path: &Path) -> Result<()> {
    let file = File::open(path)?;
    if path.is_dir() {
        nix::unistd::syncfs(&file)?;
    }
    Ok(file.sync_all()?)
}

/// Names an entry after its inputs. A Rust release that hashes differently only causes a rebuild.
pub(crate) fn key(inputs: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::thread;

    use super::*;

    #[test]
    fn concurrent_callers_build_once() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache {
            root: root.path().into(),
        };
        let builds = AtomicU32::new(0);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = cache.entry("shelf", "name", "a test", |_, draft| {
                        builds.fetch_add(1, Ordering::Relaxed);
                        Ok(fs::write(draft, "whole")?)
                    });
                    assert_eq!(fs::read(entry.unwrap()).unwrap(), b"whole");
                });
            }
        });
        assert_eq!(builds.into_inner(), 1);
        assert_eq!(fs::read_dir(root.path().join("shelf")).unwrap().count(), 1);
    }

    #[test]
    fn a_failed_build_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache {
            root: root.path().into(),
        };
        let result = cache.entry("shelf", "name", "a test", |_, draft| {
            fs::write(draft, "half")?;
            anyhow::bail!("no network")
        });
        assert_eq!(
            format!("{:#}", result.unwrap_err()),
            "cannot prepare a test: no network"
        );
        assert_eq!(fs::read_dir(root.path().join("shelf")).unwrap().count(), 0);
    }
}
