//! A Unix socket that only its owner can open, until it is shared with a group.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::Gid;

/// A listening socket. Dropping it removes its file.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    /// Listens at `path`, replacing only a socket on which nothing listens any more.
    pub fn bind(path: &Path) -> Result<Self> {
        Self::try_bind(path).with_context(|| format!("cannot listen on {path:?}"))
    }

    fn try_bind(path: &Path) -> Result<Self> {
        let address = UnixAddr::new(path).context("a socket's path has at most 107 bytes")?;
        if let Ok(metadata) = path.symlink_metadata() {
            ensure!(
                metadata.file_type().is_socket(),
                "it exists and is not a socket"
            );
            match UnixStream::connect(path) {
                Ok(_) => bail!("another process is listening there"),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path)?
                }
                Err(error) => return Err(error.into()),
            }
        }
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        // Linux gives the file the socket's mode, so it is never open to others.
        fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
        socket::bind(fd.as_raw_fd(), &address)?;
        let inode = path.symlink_metadata()?.ino();
        let bound = Self {
            listener: fd.into(),
            path: path.to_owned(),
            inode,
        };
        socket::listen(&bound.listener, Backlog::MAXCONN)?;
        Ok(bound)
    }

    /// Opens the socket to its group, which becomes `group` if one is given.
    pub(crate) fn share(&self, group: Option<Gid>) -> Result<()> {
        let path = &self.path;
        lchown(path, None, group.map(Gid::as_raw))
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o660)))
            .with_context(|| format!("cannot open {path:?} to its group"))
    }

    /// A copy of the listener, which does not block.
    pub(crate) fn listener(&self) -> io::Result<UnixListener> {
        self.listener.try_clone()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self
            .path
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.ino() == self.inode)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}
