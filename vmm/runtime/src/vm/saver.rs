//! Saves a VM: its memory while it runs, and then, while it stands still, its devices and what has changed.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_compressor::snapshot::{MAX_ATTACHMENT_BYTES, Writer};
use bellows_pager::CopyNews;
use bellows_policy::PAGE_BYTES;
use rustix::fs::{Advice, MemfdFlags, fadvise, memfd_create};

use super::pace::Wishes;
use super::status::StatusReader;
use crate::block::handle::Block;

/// What is written to the caller's stream at a time.
const WRITE_BYTES: usize = 256 << 10;

/// All that it takes to save a VM. It keeps neither the VM nor its block alive.
#[derive(Clone)]
pub struct Saver {
    pub(super) status: StatusReader,
    pub(super) wishes: Arc<Wishes>,
    pub(super) block: Weak<Block>,
    /// The snapshot that the VM was restored from.
    pub(super) ancestor: Option<Arc<File>>,
}

/// Keeps a guest as it was saved, until it is dropped.
pub struct Freeze {
    wishes: Arc<Wishes>,
    since: Instant,
}

/// A snapshot that has all of its VM, and lacks its end.
pub struct Unfinished<W: Write> {
    writer: Writer<BufWriter<W>>,
    devices: Vec<u8>,
}

impl Freeze {
    /// How long the guest has stood still.
    pub fn elapsed(&self) -> Duration {
        self.since.elapsed()
    }
}

impl Drop for Freeze {
    fn drop(&mut self) {
        self.wishes.freezer.thaw();
        self.wishes.hurry();
    }
}

impl<W: Write> Unfinished<W> {
    /// Returns the stream, flushed, and how many bytes have gone into it.
    pub fn finish(self, manifest: &[u8]) -> Result<(W, u64)> {
        let (stream, bytes) = self.writer.finish(&self.devices, manifest)?;
        Ok((
            stream.into_inner().map_err(|error| error.into_error())?,
            bytes,
        ))
    }
}

impl Saver {
    /// Writes the VM to `out`. `progress` hears how much of how much memory has been dealt with. After an
    /// error, which speaks of the VM as "it", the guest goes on.
    pub fn copy<W: Write + Send>(
        &self,
        out: W,
        mut progress: impl FnMut(u64, u64) + Send,
    ) -> Result<(Unfinished<W>, Freeze)> {
        let status = self.status.read();
        bellows_drivers::can_save(&status)?;
        ensure!(
            !status.blocked,
            "it is blocked: {}",
            status.reason.unwrap_or_default()
        );
        self.wishes.freezer.claim()?;
        let mut freeze = Freeze {
            wishes: Arc::clone(&self.wishes),
            since: Instant::now(),
        };
        self.wishes.hurry();
        // Pages are copied from it one by one, which takes the page cache.
        let reopen = |file: &File| File::open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let ancestor = self.ancestor.as_deref().map(reopen).transpose();
        let ancestor = ancestor.context("cannot open the snapshot that it came from")?;
        let pages = (status.memory_bytes / PAGE_BYTES).try_into()?;
        let mut writer = Writer::new(BufWriter::with_capacity(WRITE_BYTES, out), pages, ancestor)?;
        let block = self.block.upgrade().context("it has ended")?;
        let copy = block.start_copy(&status.name, bellows_drivers::may_pin(&status))?;
        drop(block);
        let (received, frozen) = thread::scope(|scope| {
            let (mut freezing, mut total) = (None, 0);
            let received = copy.receive(&mut writer, |news| match news {
                CopyNews::Left(pages) => {
                    total = total.max(pages);
                    let [done, total] = [total - pages, total].map(|it| u64::from(it) * PAGE_BYTES);
                    progress(done, total);
                }
                // The copy goes on meanwhile, since a vCPU may be waiting for it to.
                CopyNews::Ready => {
                    freeze.since = Instant::now();
                    freezing = Some(scope.spawn(|| {
                        let devices = self.save_devices().inspect_err(|_| copy.cancel())?;
                        // If the pager has gone, the copy says so.
                        let _ = copy.finish();
                        anyhow::Ok(devices)
                    }));
                }
            });
            (
                received,
                freezing.map(|it| it.join().expect("it does not panic")),
            )
        });
        if let Some(ancestor) = &self.ancestor {
            // It is only advice.
            let _ = fadvise(ancestor, 0, None, Advice::DontNeed);
        }
        let devices = frozen.transpose()?;
        received?;
        let devices = devices.context("its pager ended the copy before it was paused")?;
        Ok((Unfinished { writer, devices }, freeze))
    }

    fn save_devices(&self) -> Result<Vec<u8>> {
        let file = File::from(memfd_create("vm-devices", MemfdFlags::CLOEXEC)?);
        (self.wishes.freezer).freeze(file.try_clone()?, || self.wishes.hurry())?;
        let len = file.metadata()?.len().try_into()?;
        ensure!(
            len <= MAX_ATTACHMENT_BYTES,
            "its VMM saved {len} bytes of state"
        );
        let mut devices = vec![0; len];
        file.read_exact_at(&mut devices, 0)?;
        Ok(devices)
    }
}
