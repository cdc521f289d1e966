//! A disk that is slow below its VMM: a FUSE file with `direct_io`. The kernel pins the pages of each
//! request until it is answered, however the file was opened.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use fuser::{
    BackgroundSession, Config, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEntry,
    ReplyOpen, ReplyWrite, Request, WriteFlags,
};
use tempfile::TempDir;

use crate::namespace::private_mounts;
use crate::{Skip, scratch};

const FILE: INodeNo = INodeNo(2);
const FOR_GOOD: Duration = Duration::from_secs(86_400);

/// Only what this thread starts can see it.
pub struct SlowDisk {
    server: Server,
    _session: BackgroundSession,
    dir: TempDir,
}

#[derive(Clone, Default)]
struct Server(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    contents: Vec<u8>,
    delay: Duration,
    waiting: usize,
}

impl SlowDisk {
    /// It is quick until it is [told otherwise](Self::delay_reads). Fails with [`Skip`] without FUSE.
    pub fn mount(contents: Vec<u8>) -> Result<Self> {
        std::fs::File::open("/dev/fuse")
            .map_err(|error| Skip(format!("cannot open /dev/fuse: {error}")))?;
        private_mounts()?;
        let (server, dir) = (Server::default(), scratch()?);
        server.state().contents = contents;
        Ok(Self {
            _session: fuser::spawn_mount(server.clone(), dir.path(), &Config::default())?,
            server,
            dir,
        })
    }

    /// Where the file is.
    pub fn path(&self) -> PathBuf {
        self.dir.path().join("disk")
    }

    /// Sets how long each read takes, those that wait now included.
    pub fn delay_reads(&self, delay: Duration) {
        self.server.state().delay = delay;
        self.server.0.1.notify_all();
    }

    /// Whether a read is waiting.
    pub fn is_being_read(&self) -> bool {
        self.server.state().waiting > 0
    }
}

impl Drop for SlowDisk {
    fn drop(&mut self) {
        self.delay_reads(Duration::ZERO);
    }
}

impl Server {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().expect("no holder panics")
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let size = self.state().contents.len() as u64;
        FileAttr {
            ino,
            size,
            blocks: size / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: match ino {
                FILE => FileType::RegularFile,
                _ => FileType::Directory,
            },
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: 4096,
        }
    }

    fn answer(&self, offset: usize, size: usize, reply: ReplyData) {
        let (since, mut state) = (Instant::now(), self.state());
        state.waiting += 1;
        while let Some(left) = state.delay.checked_sub(since.elapsed()) {
            state = (self
                .0
                .1
                .wait_timeout(state, left)
                .expect("no holder panics"))
            .0;
        }
        state.waiting -= 1;
        let rest = state.contents.get(offset..).unwrap_or_default();
        reply.data(&rest[..size.min(rest.len())]);
    }
}

impl Filesystem for Server {
    /// Without these, Linux AIO would be synchronous, and few requests in flight.
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let granted = config.add_capabilities(InitFlags::FUSE_ASYNC_DIO).is_ok()
            && config.set_max_background(256).is_ok();
        granted
            .then_some(())
            .ok_or(io::ErrorKind::Unsupported.into())
    }

    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&FOR_GOOD, &self.attributes(FILE), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&FOR_GOOD, &self.attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let server = self.clone();
        thread::spawn(move || server.answer(index(offset), size as usize, reply));
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        self.state().contents[index(offset)..][..data.len()].copy_from_slice(data);
        reply.written(u32::try_from(data.len()).expect("FUSE counts a write in 32 bits"));
    }
}

fn index(offset: u64) -> usize {
    usize::try_from(offset).expect("the disk is held in memory")
}
