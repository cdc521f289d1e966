//! A VMM with no pager, and kernels of a few instructions.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use bellows_microvm::{Config, Control, Launch, Saved, Status, Wanted};
use nix::sys::memfd::{MFdFlags, memfd_create};
use tempfile::TempDir;

pub const TIMEOUT: Duration = Duration::from_secs(60);
const LOAD_ADDRESS: u64 = 1 << 20;

/// Assembles position-independent code in the given mode, followed by a power-off.
macro_rules! code {
    ($mode:literal: $($line:literal)*) => {{
        let (start, end): (*const u8, *const u8);
        // SAFETY: the guest's code goes to a read-only section; the host only takes its bounds.
        unsafe {
            std::arch::asm!(
                ".pushsection .rodata", "8:", concat!(".code", $mode), $($line,)*
                "mov dx, 0x600", "mov al, 0x34", "out dx, al", "hlt",
                "9:", ".code64", ".popsection",
                "lea {}, [rip + 8b]", "lea {}, [rip + 9b]",
                out(reg) start, out(reg) end,
            );
            std::slice::from_raw_parts(start, end.offset_from_unsigned(start))
        }
    }};
}
pub(crate) use code;

/// An ELF kernel that is entered in long mode.
pub fn elf(code: &[u8]) -> Vec<u8> {
    elf_with_note(code, 0)
}

/// An ELF kernel that is entered in 32-bit mode.
pub fn pvh(code: &[u8]) -> Vec<u8> {
    elf_with_note(code, 18)
}

fn elf_with_note(code: &[u8], note_type: u64) -> Vec<u8> {
    let (note_at, code_at, length) = (64 + 2 * 56, 64 + 2 * 56 + 24, code.len() as u64);
    let word = |text: &[u8; 8]| u64::from_le_bytes(*text);
    let words: [&[u64]; 5] = [
        &[
            word(b"\x7fELF\x02\x01\x01\0"),
            0,
            0x1_003e_0002,
            LOAD_ADDRESS,
        ],
        &[64, 0, 56 << 48 | 64 << 32, 2],
        &[1, code_at, LOAD_ADDRESS, LOAD_ADDRESS, length, length, 1],
        &[4, note_at, 0, 0, 20, 20, 4],
        &[
            4 << 32 | 4,
            word(b"\0\0\0\0Xen\0") | note_type,
            LOAD_ADDRESS,
        ],
    ];
    let headers = words.concat().into_iter().flat_map(u64::to_le_bytes);
    headers.chain(code.iter().copied()).collect()
}

pub struct Vm {
    pub child: Child,
    pub control: Control,
    pub ram: File,
    pub serial: UnixStream,
    _agent: UnixStream,
    _files: TempDir,
}

impl Vm {
    /// Starts a VMM with two vCPUs and 64 MiB.
    pub fn start(kernel: &[u8]) -> Self {
        Self::start_with(kernel, |_, _| ()).unwrap()
    }

    pub fn start_with(
        kernel: &[u8],
        adjust: impl FnOnce(&mut Config, &File),
    ) -> anyhow::Result<Self> {
        Self::launch(kernel, None, adjust)
    }

    pub fn launch(
        kernel: &[u8],
        saved: Option<Saved>,
        adjust: impl FnOnce(&mut Config, &File),
    ) -> anyhow::Result<Self> {
        let files = TempDir::new()?;
        let ram = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC)?);
        ram.set_len(64 << 20)?;
        let ((serial, port), (agent, agent_port)) = (UnixStream::pair()?, UnixStream::pair()?);
        serial.set_read_timeout(Some(TIMEOUT))?;
        let mut config = Config {
            ram: ram.try_clone()?.into(),
            cpus: 2,
            kernel: files.path().join("kernel"),
            initrd: None,
            cmdline: "hello".to_owned(),
            disks: Vec::new(),
            net: None,
            serial_input: port.try_clone()?.into(),
            serial_output: port.into(),
            agent: agent_port.into(),
        };
        fs::write(&config.kernel, kernel)?;
        adjust(&mut config, &ram);
        let command = Command::new("/proc/self/exe");
        let mut launch = match saved {
            Some(saved) => Launch::prepare_restored(command, config, &[], saved)?,
            None => Launch::prepare(command, config)?,
        };
        let child = launch.command.stderr(Stdio::piped()).spawn()?;
        drop(launch.inherited);
        let mut vm = Self {
            child,
            control: launch.control,
            ram,
            serial,
            _agent: agent,
            _files: files,
        };
        match vm.control.wait_until_ready() {
            Ok(_) => Ok(vm),
            Err(_) => anyhow::bail!(vm.last_words()),
        }
    }

    /// An error holds the last words of a VMM that exited first.
    pub fn steer(
        &mut self,
        running: bool,
        until: impl Fn(&Status) -> bool,
    ) -> anyhow::Result<Status> {
        let start = Instant::now();
        let wanted = Wanted {
            running,
            ..Wanted::default()
        };
        loop {
            match self.control.poll(wanted) {
                Ok(status) if until(&status) => return Ok(status),
                Ok(status) => assert!(start.elapsed() < TIMEOUT, "stuck at {status:?}"),
                Err(_) => anyhow::bail!(self.last_words()),
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn run_to_power_off(&mut self) -> anyhow::Result<Status> {
        self.steer(true, |status| status.powered_off && !status.running)
    }

    pub fn read_serial<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.serial.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn last_words(&mut self) -> String {
        let words = std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap();
        format!("{}: {words}", self.child.wait().unwrap())
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
