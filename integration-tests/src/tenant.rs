//! A daemon's VM, reached through the API.

use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bellows_workload::Event;
use serde_json::{Value, json};
use tungstenite::protocol::Role;
use tungstenite::{Message, WebSocket};

use crate::lines::Lines;
use crate::link::Link;
use crate::meter::rss_anon;
use crate::{Daemon, Guest, Reading, Status, Vm, linux_cmdline};

const POLL: Duration = Duration::from_millis(200);

/// The console and the status of a daemon's VM.
pub struct Tenant<'a> {
    daemon: &'a Daemon<'a>,
    name: String,
    keyboard: Keyboard,
    console: Lines,
}

enum Keyboard {
    Api(Box<WebSocket<UnixStream>>),
    /// A wrapped VM's console does not go through the daemon.
    Direct(File),
}

impl Daemon<'_> {
    /// Creates a bare guest, and returns at the first `wait` of its `steps`.
    pub fn boot_bare(&self, request: Value, steps: &str) -> Result<Vm<Tenant<'_>>> {
        let mut vm = self.boot(&self.bare_request(request, steps)?, Guest::Bare)?;
        vm.await_event(Event::Waiting)?;
        Ok(vm)
    }

    /// Creates a Linux guest, and returns once it takes commands.
    pub fn boot_linux(&self, mut request: Value) -> Result<Vm<Tenant<'_>>> {
        self.host.require_linux()?;
        request["cmdline"] = json!(linux_cmdline());
        request["vmm"] = json!(self.host.vmm.name());
        self.boot(&request, Guest::Linux)
    }

    fn boot(&self, request: &Value, guest: Guest) -> Result<Vm<Tenant<'_>>> {
        let name = request["name"].as_str().context("the VM has no name")?;
        self.api().post("/v1/vms", request)?;
        self.attach(name, guest)
    }

    /// Waits for a VM that has been created to boot, and meters it from then on.
    pub fn attach(&self, name: &str, guest: Guest) -> Result<Vm<Tenant<'_>>> {
        self.metered(Vm::booted(Tenant::connect(self, name)?, guest)?)
    }

    /// Like [`Self::attach`], for a guest that goes on from a saved state, and so does not boot.
    pub fn resumed(&self, name: &str, guest: Guest) -> Result<Vm<Tenant<'_>>> {
        self.metered(Vm::running(Tenant::connect(self, name)?, guest))
    }

    /// Waits for a wrapped VM to have a pager, and meters it from then on.
    pub fn follow(&self, name: &str, console: File, guest: Guest) -> Result<Vm<Tenant<'_>>> {
        self.wait_for("the wrapped VM", || {
            let vm = self.api().get(&format!("/v1/vms/{name}"));
            // The daemon takes a moment to see that an earlier VM of this name has ended.
            Ok(vm.is_ok_and(|vm| {
                let vmm = vm["vmm_pid"].as_u64().and_then(|pid| pid.try_into().ok());
                (vm["state"] == "running" || vm["state"] == "paused")
                    && vmm.and_then(rss_anon).is_some()
            }))
        })?;
        self.metered(Vm::running(Tenant::wrapped(self, name, console)?, guest))
    }

    /// Like [`Self::follow`], for a Linux that is booting. Returns once it takes commands.
    pub fn follow_linux(&self, name: &str, console: File) -> Result<Vm<Tenant<'_>>> {
        let mut vm = self.follow(name, console, Guest::Linux)?;
        vm.await_boot().map(|()| vm)
    }

    fn metered<'t>(&self, mut vm: Vm<Tenant<'t>>) -> Result<Vm<Tenant<'t>>> {
        self.meter(&vm.status()?)?;
        Ok(vm)
    }
}

impl<'a> Tenant<'a> {
    fn connect(daemon: &'a Daemon<'a>, name: &str) -> Result<Self> {
        let stream = daemon.api().connect()?;
        let keyboard = WebSocket::from_raw_socket(stream.try_clone()?, Role::Client, None);
        let (mut screen, _) =
            tungstenite::client(format!("ws://localhost/v1/vms/{name}/console"), stream)
                .map_err(|error| anyhow!("cannot open the console of {name}: {error}"))?;
        let (reader, mut writer) = io::pipe()?;
        thread::spawn(move || {
            while let Ok(message) = screen.read() {
                if message.is_binary() && writer.write_all(&message.into_data()).is_err() {
                    break;
                }
            }
        });
        Ok(Self {
            daemon,
            name: name.to_owned(),
            keyboard: Keyboard::Api(keyboard.into()),
            console: Lines::follow(reader),
        })
    }

    fn wrapped(daemon: &'a Daemon<'a>, name: &str, console: File) -> Result<Self> {
        Ok(Self {
            daemon,
            name: name.to_owned(),
            keyboard: Keyboard::Direct(console.try_clone()?),
            console: Lines::follow(console),
        })
    }

    /// A hang may be hard to repeat, so its error has the VM's status and its last words.
    fn check_deadline(&self, awaited: &str) -> Result<()> {
        self.daemon.check_deadline(awaited).map_err(|late| {
            let status = self.daemon.api().get(&format!("/v1/vms/{}", self.name));
            let seen = &self.console.seen;
            let last = &seen[seen.len().saturating_sub(20)..];
            anyhow!("{late}, after {last:#?}\n{:#}", status.unwrap_or_default())
        })
    }
}

impl Link for Tenant<'_> {
    fn keep_waiting(&mut self, awaited: &str) -> Result<()> {
        self.check_deadline(awaited)?;
        let Status { state, reason, .. } = self.status()?;
        ensure!(
            state != "failed" && state != "stopped",
            "{} has {state} before {awaited}: {reason:?}",
            self.name
        );
        Ok(())
    }

    fn next_line(&mut self, awaited: &str) -> Result<String> {
        loop {
            self.check_deadline(awaited)?;
            if let Some(line) = self.console.next(POLL) {
                return Ok(line);
            }
            if let Err(error) = self.keep_waiting(awaited) {
                // A guest's last lines may arrive after the news that it has powered off.
                return self.console.next(5 * POLL).ok_or(error);
            }
        }
    }

    fn send(&mut self, line: &str) -> Result<()> {
        let line = format!("{line}\n");
        let sent = match &mut self.keyboard {
            Keyboard::Api(socket) => socket.send(Message::binary(line)).map_err(io::Error::other),
            Keyboard::Direct(file) => file.write_all(line.as_bytes()),
        };
        sent.context("cannot write to the console")
    }

    fn status(&mut self) -> Result<Status> {
        let json = self.daemon.api().get(&format!("/v1/vms/{}", self.name))?;
        Ok(serde_json::from_value(json)?)
    }
}

impl Drop for Tenant<'_> {
    fn drop(&mut self) {
        if let Keyboard::Api(socket) = &self.keyboard {
            let _ = socket.get_ref().shutdown(Shutdown::Both);
        }
    }
}

impl Vm<Tenant<'_>> {
    /// Opens the console of a new daemon, which has the output since the last one ended.
    pub fn reconnect(&mut self) -> Result<()> {
        self.run = Tenant::connect(self.run.daemon, &self.run.name)?;
        Ok(())
    }

    /// Waits for the VM to stop or fail.
    pub fn await_end(&mut self) -> Result<Status> {
        let daemon = self.run.daemon;
        daemon.wait_for("the VM to end", || {
            Ok(["stopped", "failed"].contains(&&*self.status()?.state))
        })?;
        self.status()
    }

    fn pager(&mut self) -> Result<u32> {
        self.status()?.pager_pid.context("there is no pager")
    }

    /// What the kernel counts now in the files of the VM's whole block.
    pub fn block_reading(&mut self) -> Result<Reading> {
        Reading::of_pager(self.pager()?)
    }

    /// Checks that the VM's block has stayed within `dram` and the grace since the last check.
    pub fn expect_peak_within(&mut self, dram: u64) -> Result<()> {
        let pager = self.pager()?;
        self.run.daemon.expect_peak_within(pager, dram)
    }
}
