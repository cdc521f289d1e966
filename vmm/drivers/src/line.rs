//! Reads a VMM's command line, and rewrites as little of it as gives Bellows the RAM and a balloon.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use bellows_api::VmmChoice;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::cloud_hypervisor::{line as cloud_hypervisor, sharing};
use crate::findings::Findings;
use crate::firecracker::line as firecracker;
use crate::plan::{Control, Inherited, Plan, Word};
use crate::qemu::{driver, line as qemu};
use crate::{api, host};

/// A VMM that can be wrapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// QEMU
    Qemu,
    /// Cloud Hypervisor
    CloudHypervisor,
    /// Firecracker, or its jailer
    Firecracker,
}

impl From<Kind> for VmmChoice {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Qemu => Self::Qemu,
            Kind::CloudHypervisor => Self::CloudHypervisor,
            Kind::Firecracker => Self::Firecracker,
        }
    }
}

/// A VMM's command line, as it was given.
pub struct Line {
    /// Which VMM it runs.
    pub kind: Kind,
    program: PathBuf,
    /// Its first word.
    name: OsString,
    arguments: Vec<OsString>,
}

/// A wrapped VMM that is ready to run, and the ways to its balloon.
pub struct Rewritten {
    /// The new command line.
    pub command: Command,
    /// The host's end of a monitor that was added.
    pub ours: Option<OwnedFd>,
    /// What the VMM must inherit: its end of that monitor, and the copies of its configuration files.
    pub theirs: Vec<OwnedFd>,
    /// The command line's own API socket, for [`crate::open_api`] once the VMM listens there.
    pub api_path: Option<PathBuf>,
}

impl Line {
    /// Finds the program. Unless `kind` is given, its name tells which VMM it is.
    pub fn new(name: &OsStr, arguments: &[OsString], kind: Option<Kind>) -> Result<Self> {
        let program = host::resolve_program(name)?;
        let file_name = program.file_name().unwrap_or_default().to_string_lossy();
        let kind = match kind {
            Some(kind) => kind,
            None if file_name.contains("cloud-hypervisor") => Kind::CloudHypervisor,
            None if file_name.contains("firecracker") || file_name.contains("jailer") => {
                Kind::Firecracker
            }
            None if file_name.contains("qemu") || file_name == "kvm" => Kind::Qemu,
            None => bail!(
                "cannot tell whether {name:?} is QEMU, Cloud Hypervisor or Firecracker; use --vmm"
            ),
        };
        Ok(Self {
            kind,
            program,
            name: name.to_owned(),
            arguments: arguments.to_vec(),
        })
    }

    /// The line of the QEMU that is installed.
    pub fn of_qemu(arguments: &[OsString]) -> Result<Self> {
        Self::new(
            driver::find_program()?.as_ref(),
            arguments,
            Some(Kind::Qemu),
        )
    }

    /// The line as it was given.
    pub fn unchanged(&self) -> Command {
        self.command(&self.arguments)
    }

    fn command(&self, arguments: &[OsString]) -> Command {
        let mut command = Command::new(&self.program);
        command.arg0(&self.name).args(arguments);
        command
    }

    /// The line as `plan` has it, for a VMM that inherits its RAM as descriptor `ram`. If the plan
    /// has a port for the agent, the VMM must also inherit `agent`, a connected socket.
    pub fn rewrite(&self, plan: &Plan, ram: RawFd, agent: Option<RawFd>) -> Result<Rewritten> {
        if plan.agent && agent.is_none() {
            bail!("there is no socket for the agent's port");
        }
        let (ours, theirs, api_path) = match &plan.control {
            Control::Qmp => {
                let (ours, theirs) = UnixStream::pair()?;
                (Some(ours.into()), Some(OwnedFd::from(theirs)), None)
            }
            Control::NewApi => {
                let (ours, theirs) = api::create().context("cannot create an API socket")?;
                (Some(ours), Some(theirs.into()), None)
            }
            Control::ApiAt(path) => (None, None, Some(path.clone())),
            Control::Found => (None, None, None),
        };
        let create = |_| memfd_create("bellows-config", MemfdFlags::CLOEXEC).map(File::from);
        let configs = plan.configs.iter().map(create);
        let configs: Vec<_> = configs.collect::<Result<_, _>>()?;
        let spell = |word: &Word| {
            word.spell(|file| match file {
                Inherited::Ram => ram,
                Inherited::Control => theirs.as_ref().map_or(-1, AsRawFd::as_raw_fd),
                Inherited::Agent => agent.unwrap_or(-1),
                Inherited::Config(index) => configs[index].as_raw_fd(),
            })
        };
        for (mut file, words) in configs.iter().zip(&plan.configs) {
            let text: OsString = words.iter().map(spell).collect();
            (file.write_all(text.as_encoded_bytes())).context("cannot copy a -readconfig file")?;
        }
        Ok(Rewritten {
            command: self.command(&plan.words.iter().map(spell).collect::<Vec<_>>()),
            ours,
            theirs: (theirs.into_iter())
                .chain(configs.into_iter().map(OwnedFd::from))
                .collect(),
            api_path,
        })
    }

    /// Whether it only asks the VMM about itself, and starts no guest.
    pub fn is_probe(&self) -> bool {
        match self.kind {
            Kind::Qemu => qemu::is_probe(&self.arguments),
            Kind::CloudHypervisor => cloud_hypervisor::is_probe(&self.arguments),
            Kind::Firecracker => firecracker::is_probe(&self.arguments),
        }
    }

    /// The plan, with a port for the agent if that is wanted. Fails if the VM could not be kept safe.
    pub fn plan(&self, agent: bool) -> Result<Plan> {
        let (plan, findings) = self.review(agent);
        match &findings.objections[..] {
            [] => Ok(plan),
            [only] => bail!("{only}"),
            [first, rest @ ..] => {
                bail!("{first} (`bellows wrap --check` lists {} more)", rest.len())
            }
        }
    }

    /// All that [`Self::plan`] would change or refuse. If anything is refused, the plan only says
    /// what the line asks for.
    pub fn review(&self, agent: bool) -> (Plan, Findings) {
        let mut findings = Findings::default();
        if is_script(&self.program) {
            let why = "is a script, which could start the VMM out of reach";
            findings.refuse(self.program.display(), why, "name the VMM itself");
        }
        let plan = match self.kind {
            Kind::Qemu => qemu::plan(&self.arguments, agent, &mut findings),
            Kind::CloudHypervisor => cloud_hypervisor::plan(
                &self.arguments,
                sharing::is_safe(&self.program),
                agent,
                &mut findings,
            ),
            Kind::Firecracker => firecracker::plan(&self.arguments, agent, &mut findings),
        };
        findings.check_memory(plan.memory_bytes, plan.backed_bytes);
        (plan, findings)
    }
}

fn is_script(program: &Path) -> bool {
    let mut start = [0; 2];
    let read = File::open(program).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == *b"#!"
}

#[cfg(test)]
mod tests;
