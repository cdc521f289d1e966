//! Fetches Debian packages without installing them or changing the host's apt state.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cache::Cache;
use crate::scratch::{Scratch, run};

/// Dependencies that are parts of a kernel, rather than tools to install one.
const KERNEL_PARTS: [&str; 3] = ["linux-image-", "linux-binary-", "linux-modules-"];

/// The host's update hooks act on the host's own state, so they must not run for private lists.
const NO_HOOKS: &str = "#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
";

/// Returns a folder in the cache with the files of `package`.
pub(crate) fn unpacked(package: &str) -> Result<PathBuf> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "+-.".contains(c);
    ensure!(
        package.starts_with(|c: char| c.is_ascii_alphanumeric()) && package.chars().all(allowed),
        "{package:?} is not the name of a Debian package"
    );
    let what = format!("Debian's {package}");
    Cache::locate()?.entry("packages", package, &what, |scratch, root| {
        // The host's lists save an update, but may be empty or name versions that are gone.
        Apt::with_host_lists(scratch)
            .unpack(package, root)
            .or_else(|_| {
                if root.exists() {
                    fs::remove_dir_all(root)?;
                }
                Apt::with_fresh_lists(scratch)?.unpack(package, root)
            })
    })
}

/// The first of `path` and `usr/path` under `root`: Debian 13 moved `/bin` and `/lib` into `/usr`.
pub(crate) fn find(root: &Path, path: &str) -> Result<PathBuf> {
    [root.join(path), root.join("usr").join(path)]
        .into_iter()
        .find(|path| path.exists())
        .with_context(|| format!("{} has no {path}", root.display()))
}

pub(crate) struct Apt<'a> {
    scratch: &'a Scratch,
    private_lists: bool,
    /// A failed update may concern an unrelated source, so it is told only if something is missing.
    update_error: Option<anyhow::Error>,
}

impl<'a> Apt<'a> {
    fn with_host_lists(scratch: &'a Scratch) -> Self {
        Self {
            scratch,
            private_lists: false,
            update_error: None,
        }
    }

    pub(crate) fn with_fresh_lists(scratch: &'a Scratch) -> Result<Self> {
        fs::create_dir_all(scratch.path().join("lists/partial"))?;
        fs::write(scratch.path().join("apt.conf"), NO_HOOKS)?;
        let mut apt = Self {
            scratch,
            private_lists: true,
            update_error: None,
        };
        apt.update_error = run(apt.get()?.args(["update", "--error-on=any"]), "apt").err();
        Ok(apt)
    }

    /// The host's Debian sources for `suite`, as `sources.list` lines.
    pub(crate) fn debian_sources(self, suite: &str) -> Result<Vec<String>> {
        let mut command = self.get()?;
        command.args([
            "indextargets",
            "--format",
            "deb $(REPO_URI) $(CODENAME) main",
        ]);
        command.args(["Origin: Debian", "Component: main", "Identifier: Packages"]);
        let mut sources: Vec<_> = String::from_utf8(run(&mut command, "apt")?)?
            .lines()
            .filter(|line| line.contains(&format!(" {suite}")))
            .map(str::to_owned)
            .collect();
        sources.sort();
        sources.dedup();
        if sources.is_empty() {
            let missing = || anyhow::anyhow!("apt has no source for Debian {suite}");
            return Err(self.update_error.unwrap_or_else(missing));
        }
        Ok(sources)
    }

    fn unpack(mut self, package: &str, root: &Path) -> Result<()> {
        let mut wanted = vec![package.to_owned()];
        let mut next = 0;
        while let Some(package) = wanted.get(next) {
            let deb = self
                .download(package)
                .map_err(|error| match self.update_error.take() {
                    Some(update) => update.context(error),
                    None => error,
                })?;
            let dpkg = |action: &str, operand: &OsStr| {
                let mut command = self.scratch.tool("dpkg-deb")?;
                run(command.arg(action).arg(&deb).arg(operand), "dpkg")
            };
            dpkg("-x", root.as_ref())?;
            let depends = dpkg("-f", "Depends".as_ref())?;
            for name in kernel_parts(&String::from_utf8(depends)?) {
                if !wanted.iter().any(|known| known == name) {
                    wanted.push(name.to_owned());
                }
            }
            next += 1;
        }
        Ok(())
    }

    fn download(&self, package: &str) -> Result<PathBuf> {
        let folder = tempfile::tempdir_in(self.scratch.path())?.keep();
        run(
            self.get()?.current_dir(&folder).args(["download", package]),
            "apt",
        )?;
        let deb = fs::read_dir(&folder)?
            .next()
            .context("apt-get downloaded nothing")?;
        Ok(deb?.path())
    }

    fn get(&self) -> Result<Command> {
        let mut command = self.scratch.tool("apt-get")?;
        command.args([
            "-q",
            "-oDir::Cache::pkgcache=",
            "-oDir::Cache::srcpkgcache=",
        ]);
        if self.private_lists {
            let folder = self.scratch.path();
            command.arg("-c").arg(folder.join("apt.conf"));
            command.arg(format!(
                "-oDir::State::lists={}",
                folder.join("lists").display()
            ));
        }
        Ok(command)
    }
}

fn kernel_parts(depends: &str) -> impl Iterator<Item = &str> {
    depends
        .split(',')
        .filter_map(|dependency| dependency.split_whitespace().next())
        .filter(|name| KERNEL_PARTS.iter().any(|part| name.starts_with(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kernel_dependencies_are_followed() {
        let depends = "kmod, linux-base (>= 4.3~), linux-image-6.1.0-9-amd64 (= 6.1.27-1)\n";
        assert!(kernel_parts(depends).eq(["linux-image-6.1.0-9-amd64"]));
    }

    #[test]
    fn paths_and_options_are_not_package_names() {
        for name in ["", "../kernel", "--yes", "a b"] {
            let error = unpacked(name).unwrap_err().to_string();
            assert!(
                error.contains("not the name of a Debian package"),
                "{error}"
            );
        }
    }
}
