//! Folders of generated files, which all of a user's processes share.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;
use tempfile::NamedTempFile;

/// What a generated file is.
#[derive(Hash)]
pub enum Content {
    /// A regular file.
    Bytes(Vec<u8>),
    /// A symbolic link.
    Link(PathBuf),
}

/// A folder that has these files, and that the loader can load from. It is named after its contents,
/// so it is written once and never changes.
///
/// # Errors
/// If neither the temporary folder nor the user's cache can be used.
pub fn generate(files: &[(String, Content)]) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    files.hash(&mut hasher);
    let fill = |parent: PathBuf| {
        let folder = own_folder(&parent)?.join(format!("{:016x}", hasher.finish()));
        // A cleaner of old files may have taken any of them.
        files.iter().try_for_each(|(name, content)| create(&folder.join(name), content))?;
        Ok(folder)
    };
    let home = env::home_dir().map(|home| home.join(".cache"));
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or(home);
    fill(env::temp_dir()).or_else(|error: io::Error| {
        // Under sudo, the cache may be another user's.
        let outcome = cache.filter(|it| is_ours(it)).and_then(|cache| fill(cache).ok());
        outcome.ok_or_else(|| {
            let text = format!("cannot use {}: {error}", env::temp_dir().display());
            io::Error::new(error.kind(), text)
        })
    })
}

/// The user's folder in `parent`. Others can read it, as a program may drop its privileges.
fn own_folder(parent: &Path) -> io::Result<PathBuf> {
    let folder = std::path::absolute(parent)?.join(format!("enara-{}", geteuid().as_raw()));
    if folder.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(io::Error::other("the loader takes no path with a space or a colon"));
    } else if statvfs(parent)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    create_folder(&folder)?;
    if !is_ours(&folder) {
        return Err(io::Error::other(format!("another user controls {}", folder.display())));
    }
    Ok(folder)
}

/// Whether only we can change a folder.
fn is_ours(folder: &Path) -> bool {
    fs::symlink_metadata(folder)
        .is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw() && it.mode() & 0o022 == 0)
}

fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(folder)
}

/// The file appears whole or not at all.
fn create(path: &Path, content: &Content) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok() {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(path);
    create_folder(folder)?;
    let outcome = match content {
        Content::Link(target) => symlink(target, path),
        Content::Bytes(bytes) => {
            let mut draft = NamedTempFile::new_in(folder)?;
            draft.write_all(bytes)?;
            draft.as_file().set_permissions(Permissions::from_mode(0o444))?;
            draft.as_file().sync_data()?;
            draft.persist_noclobber(path).map(drop).map_err(Into::into)
        }
    };
    outcome
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
