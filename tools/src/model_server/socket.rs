//! The socket that QEMU connects to. Anyone who can open it can pass the server memory to write to.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, fchmod};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const BACKLOG: i32 = 8;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another server is listening on {0}: stop it, or choose another path")]
    InUse(PathBuf),
    #[error("{0} exists and is not a socket: remove it, or choose another path")]
    NotASocket(PathBuf),
    #[error("cannot listen on {0}: {1}; choose a path under 108 bytes in a folder you can write")]
    Other(PathBuf, io::Error),
}

/// Removes the socket's file when dropped, unless it has been replaced.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

/// Listens on a socket that only its owner can open. Replaces a stale socket left by a dead server.
pub fn listen(path: &Path) -> Result<(UnixListener, SocketFile), Error> {
    let other = |error| Error::Other(path.into(), error);
    if let Ok(existing) = path.symlink_metadata() {
        if !existing.file_type().is_socket() {
            return Err(Error::NotASocket(path.into()));
        }
        match enara_monitor::sockets::connect(path) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(other(error)),
            _ => return Err(Error::InUse(path.into())),
        }
        fs::remove_file(path).map_err(other)?;
    }
    let listener = bind(path).map_err(other)?;
    let inode = path.symlink_metadata().map_err(other)?.ino();
    Ok((listener, SocketFile { path: path.into(), inode }))
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Linux makes the file with the unbound socket's mode, so it is never open to others.
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.path.symlink_metadata().is_ok_and(|file| file.ino() == self.inode) {
            // If this fails, the next server removes the stale file.
            let _ = fs::remove_file(&self.path);
        }
    }
}
