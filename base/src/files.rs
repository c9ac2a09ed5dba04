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
    let fill = |parent: &Path| {
        let folder = own_folder(parent)?.join(format!("{:016x}", hasher.finish()));
        // A cleaner of old files may have taken any of them.
        files.iter().try_for_each(|(name, content)| create(&folder.join(name), content))?;
        Ok(folder)
    };
    let temporary = named_by("TMPDIR").unwrap_or_else(|| "/tmp".into());
    fill(&temporary).or_else(|error: io::Error| {
        cache().and_then(|cache| fill(&cache).ok()).ok_or_else(|| {
            io::Error::new(error.kind(), format!("cannot use {}: {error}", temporary.display()))
        })
    })
}

/// A relative path is ignored, as the program may change directory.
fn named_by(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// Under sudo, the variables may name another user's.
fn cache() -> Option<PathBuf> {
    let cache = named_by("XDG_CACHE_HOME").or_else(|| Some(named_by("HOME")?.join(".cache")))?;
    let nearest = cache.ancestors().find_map(|folder| fs::metadata(folder).ok())?;
    (nearest.uid() == geteuid().as_raw()).then_some(())?;
    DirBuilder::new().recursive(true).mode(0o700).create(&cache).ok().map(|()| cache)
}

/// The user's folder in `parent`, which nobody else can change.
fn own_folder(parent: &Path) -> io::Result<PathBuf> {
    let folder = parent.join(format!("enara-verbs-{}", geteuid().as_raw()));
    if folder.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(io::Error::other("the loader takes no path with a space or a colon"));
    } else if statvfs(parent)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    create_folder(&folder)?;
    let found = fs::symlink_metadata(&folder)?;
    if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o022 != 0 {
        return Err(io::Error::other(format!("another user controls {}", folder.display())));
    }
    Ok(folder)
}

/// Others can read it whatever the umask, as a program may drop its privileges.
fn create_folder(folder: &Path) -> io::Result<()> {
    const MODE: u32 = 0o755;
    folder.parent().filter(|parent| !parent.exists()).map(create_folder).transpose()?;
    let created = DirBuilder::new().mode(MODE).create(folder);
    or_exists(created.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(MODE))))
}

/// The file appears whole or not at all. One that has been changed is replaced.
fn create(path: &Path, content: &Content) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    match content {
        Content::Link(target) => {
            create_folder(folder).and_then(|()| or_exists(symlink(target, path)))
        }
        Content::Bytes(bytes) if fs::read(path).is_ok_and(|found| found == *bytes) => Ok(()),
        Content::Bytes(bytes) => {
            create_folder(folder)?;
            let mut draft = NamedTempFile::new_in(folder)?;
            draft.write_all(bytes)?;
            draft.as_file().set_permissions(Permissions::from_mode(0o444))?;
            // The loader knows a library by its inode, so one that others may be loading must stay.
            match draft.persist_noclobber(path) {
                Err(taken) if !fs::read(path).is_ok_and(|found| found == *bytes) => {
                    Ok(taken.file.persist(path).map(drop)?)
                }
                _ => Ok(()),
            }
        }
    }
}

fn or_exists(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|it| if it.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(it) })
}
