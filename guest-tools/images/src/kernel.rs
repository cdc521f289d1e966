//! A Debian kernel and its modules.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::apt;
use crate::scratch::{Scratch, run};

/// A kernel package, unpacked in the cache.
#[derive(Clone, Debug, Hash)]
pub struct Kernel {
    pub(crate) image: PathBuf,
    pub(crate) release: String,
    modules: PathBuf,
}

/// A module, uncompressed.
pub(crate) struct Module {
    pub(crate) name: String,
    pub(crate) contents: Vec<u8>,
    /// All it needs, directly or not, each before its own dependencies as `modules.dep` has them.
    pub(crate) needs: Vec<String>,
}

impl Kernel {
    /// Fetches a kernel package or metapackage, such as `linux-image-amd64`, on first use.
    pub fn from_package(package: &str) -> Result<Self> {
        let root = apt::unpacked(package)?;
        let release = fs::read_dir(root.join("boot"))
            .into_iter()
            .flatten()
            .filter_map(|file| file.ok()?.file_name().into_string().ok())
            .find_map(|name| name.strip_prefix("vmlinuz-").map(str::to_owned))
            .with_context(|| format!("the package {package} holds no kernel"))?;
        Ok(Self {
            image: root.join(format!("boot/vmlinuz-{release}")),
            modules: apt::find(&root, &format!("lib/modules/{release}"))?,
            release,
        })
    }

    /// Reads the named modules and all they depend on, leaving out those that are built in.
    pub(crate) fn modules(&self, names: &[String], scratch: &Scratch) -> Result<Vec<Module>> {
        let built_in = fs::read_to_string(self.modules.join("modules.builtin"))?;
        let built_in: Vec<_> = built_in
            .lines()
            .filter_map(|l| module_name(l.as_ref()))
            .collect();
        let mut files = HashMap::new();
        index(&self.modules, &mut files)?;
        let mut modules = Vec::new();
        for name in names.iter().filter(|name| !built_in.contains(name)) {
            collect(name, &files, scratch, &mut modules)
                .with_context(|| format!("kernel {}", self.release))?;
        }
        Ok(modules)
    }

    /// Adds those of the named modules that this kernel has, and all they depend on.
    pub(crate) fn add_available(
        &self,
        names: &[&str],
        scratch: &Scratch,
        modules: &mut Vec<Module>,
    ) -> Result<()> {
        let mut files = HashMap::new();
        index(&self.modules, &mut files)?;
        for name in names.iter().filter(|name| files.contains_key(**name)) {
            collect(name, &files, scratch, modules)
                .with_context(|| format!("kernel {}", self.release))?;
        }
        Ok(())
    }
}

/// Adds a module to `modules` after its dependencies, and returns its position.
fn collect(
    name: &str,
    files: &HashMap<String, PathBuf>,
    scratch: &Scratch,
    modules: &mut Vec<Module>,
) -> Result<usize> {
    if let Some(position) = modules.iter().position(|module| module.name == name) {
        return Ok(position);
    }
    let path = files
        .get(name)
        .with_context(|| format!("there is no module {name:?}"))?;
    let contents = if path.extension().is_some_and(|extension| extension == "xz") {
        run(scratch.tool("xz")?.arg("-dc").arg(path), "xz-utils")?
    } else {
        fs::read(path)?
    };
    let mut needs = Vec::new();
    for dependency in dependencies(&contents) {
        let position = collect(&dependency, files, scratch, modules)?;
        needs.extend_from_slice(&modules[position].needs);
        needs.push(dependency);
    }
    let needs = modules
        .iter()
        .rev()
        .map(|m| &m.name)
        .filter(|name| needs.contains(name))
        .cloned()
        .collect();
    modules.push(Module {
        name: name.to_owned(),
        contents,
        needs,
    });
    Ok(modules.len() - 1)
}

fn index(folder: &Path, files: &mut HashMap<String, PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index(&entry.path(), files)?;
        } else if let Some(name) = module_name(&entry.path()) {
            files.insert(name, entry.path());
        }
    }
    Ok(())
}

fn module_name(path: &Path) -> Option<String> {
    let file = path.file_name()?.to_str()?;
    Some(
        file.trim_end_matches(".xz")
            .strip_suffix(".ko")?
            .replace('-', "_"),
    )
}

/// Reads a module's own list of dependencies, since packages come without `modules.dep`.
fn dependencies(module: &[u8]) -> Vec<String> {
    let list = module
        .split(|&byte| byte == 0)
        .find_map(|field| field.strip_prefix(b"depends="));
    String::from_utf8_lossy(list.unwrap_or_default())
        .split_terminator(',')
        .map(|name| name.replace('-', "_"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_come_with_their_dependencies_whether_compressed_or_not() {
        let scratch = Scratch::new(&std::env::temp_dir()).unwrap();
        let root = scratch.path();
        fs::write(root.join("modules.builtin"), "kernel/fs/ext4.ko\n").unwrap();
        fs::write(root.join("kvm-amd.ko"), "\0depends=kvm\0").unwrap();
        fs::write(root.join("kvm.ko"), "\0depends=irq-bypass\0").unwrap();
        fs::write(root.join("irq-bypass.ko"), "\0depends=\0").unwrap();
        run(scratch.tool("xz").unwrap().arg("kvm.ko"), "xz-utils").unwrap();
        let kernel = Kernel {
            image: PathBuf::new(),
            release: "6.12".into(),
            modules: root.into(),
        };

        let modules = kernel
            .modules(&["ext4".into(), "kvm_amd".into()], &scratch)
            .unwrap();
        assert!(
            modules
                .iter()
                .map(|m| &m.name)
                .eq(["irq_bypass", "kvm", "kvm_amd"])
        );
        assert_eq!(modules[2].needs, ["kvm", "irq_bypass"]);

        let mut some = kernel.modules(&["kvm".into()], &scratch).unwrap();
        let wanted = ["ext4", "absent", "kvm_amd"];
        kernel.add_available(&wanted, &scratch, &mut some).unwrap();
        assert!(
            some.iter()
                .map(|m| &m.name)
                .eq(modules.iter().map(|m| &m.name))
        );

        let error = kernel.modules(&["absent".into()], &scratch).err().unwrap();
        assert_eq!(
            format!("{error:#}"),
            "kernel 6.12: there is no module \"absent\""
        );
    }
}
