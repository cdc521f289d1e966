//! A VM that is saved and restored, with its serial port always read.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_microvm::{Config, Saved, Status, Wanted};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::rig::{TIMEOUT, Vm};

pub struct Subject {
    pub vm: Vm,
    pub wanted: Wanted,
    pub status: Status,
    pub console: Vec<u8>,
}

pub fn memfd(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("state", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

pub fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len().try_into().unwrap()];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

impl Subject {
    pub fn new(vm: Vm) -> Self {
        vm.serial.set_nonblocking(true).unwrap();
        Self {
            vm,
            wanted: Wanted::default(),
            status: Status::default(),
            console: Vec::new(),
        }
    }

    /// A VMM that is ready, with empty RAM. Its kernel is `kernel` only after a reboot.
    pub fn restored(
        kernel: &[u8],
        state: &[u8],
        is_copy: bool,
        adjust: impl FnOnce(&mut Config, &File),
    ) -> Result<Self> {
        let state = memfd(state).into();
        Vm::launch(kernel, Some(Saved { state, is_copy }), adjust).map(Self::new)
    }

    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        loop {
            let _ = self.vm.serial.read_to_end(&mut self.console);
            match self.vm.control.poll(self.wanted) {
                Ok(status) => self.status = status,
                Err(_) => panic!("{}", self.vm.last_words()),
            }
            if holds(self) {
                return;
            }
            assert!(
                start.elapsed() < TIMEOUT,
                "no {what}: {:?} {}",
                self.status,
                self.text()
            );
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    pub fn run_until(&mut self, what: &str, holds: impl FnMut(&mut Self) -> bool) {
        self.wanted.running = true;
        self.until(what, holds);
    }

    pub fn idle(&mut self, millis: u64) {
        let end = Instant::now() + Duration::from_millis(millis);
        self.until("time", |_| Instant::now() >= end);
    }

    pub fn save(&mut self) -> Result<Vec<u8>> {
        let file = memfd(&[]);
        self.wanted.running = false;
        self.vm.control.save(file.as_fd())?;
        self.until("outcome", |it| it.vm.control.saved().is_some());
        let _ = self.vm.serial.read_to_end(&mut self.console);
        self.vm.control.saved().unwrap().map(|()| contents(&file))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.console).into_owned()
    }

    pub fn read<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.vm.ram.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    pub fn word(&self, address: u64) -> u32 {
        u32::from_le_bytes(self.read(address))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.vm.ram.write_all_at(bytes, address).unwrap();
    }
}
