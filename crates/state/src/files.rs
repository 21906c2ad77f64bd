//! Writing files that only their owner can read, and that are either complete or absent after a
//! crash.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempPath;

/// A writer that has not touched its temporary file for this long has been killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// Writes a file with mode 0600 atomically, and creates its parent directories.
pub fn write_atomically(path: &Path, mut contents: impl Read) -> io::Result<()> {
    let mut staged = AtomicFile::create(path)?;
    io::copy(&mut contents, &mut staged.file)?;
    staged.commit()
}

/// Copies a large file atomically. It runs on another thread, because this one must go on reporting
/// and renewing the lease.
pub(crate) async fn copy_atomically(source: File, target: &Path) -> io::Result<()> {
    let target = target.to_owned();
    tokio::task::spawn_blocking(move || write_atomically(&target, source)).await?
}

/// A 0600 file that appears at its path only when it is committed.
pub struct AtomicFile {
    path: PathBuf,
    file: File,
    /// The temporary name, which is not needed where the file system supports unnamed files.
    temporary: Option<TempPath>,
}

impl AtomicFile {
    /// Starts a file, and creates its parent directories.
    pub fn create(path: &Path) -> io::Result<Self> {
        let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
        make_folder(folder)?;
        if let Some(file) = unnamed::create_in(folder) {
            return Ok(Self {
                path: path.into(),
                file,
                temporary: None,
            });
        }
        let (file, temporary) = tempfile::Builder::new()
            .prefix(".")
            .tempfile_in(folder)?
            .into_parts();
        Ok(Self {
            path: path.into(),
            file,
            temporary: Some(temporary),
        })
    }

    fn commit(self) -> io::Result<()> {
        let Self {
            path,
            file,
            temporary,
        } = self;
        let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
        file.sync_all()?;
        let temporary = match temporary {
            Some(temporary) => temporary,
            None => tempfile::Builder::new()
                .prefix(".")
                .make_in(folder, |name| unnamed::link(&file, name))?
                .into_temp_path(),
        };
        give_to_owner_of(folder, &temporary)?;
        temporary.persist(&path)?;
        File::open(folder)?.sync_all()
    }

    /// Commits the file on another thread, because flushing a large file takes long.
    pub async fn commit_in_background(self) -> io::Result<()> {
        tokio::task::spawn_blocking(move || self.commit()).await?
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Files that have no name while they are written, so that a killed writer leaves nothing behind.
#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    /// Returns `None` if the file system does not support unnamed files, as on NFS.
    pub fn create_in(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR).ok()?);
        Path::new(&proc_path(&file)).exists().then_some(file)
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(
            CWD,
            proc_path(file),
            CWD,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }

    fn proc_path(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    pub fn create_in(_: &std::path::Path) -> Option<std::fs::File> {
        None
    }

    pub fn link(_: &std::fs::File, _: &std::path::Path) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

/// Removes the temporary files that killed commands have left in a directory. Their names are
/// `prefix` and six random characters.
pub fn remove_abandoned_files(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let random = name.to_str().and_then(|name| name.strip_prefix(prefix));
        if random.is_some_and(|random| {
            random.len() == 6 && random.bytes().all(|byte| byte.is_ascii_alphanumeric())
        }) && let Ok(modified) = entry.metadata().and_then(|file| file.modified())
            && modified.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Removes the abandoned temporary files of [`write_atomically`], at any depth.
pub(crate) fn remove_abandoned_files_below(folder: &Path) {
    remove_abandoned_files(folder, ".");
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_abandoned_files_below(&entry.path());
        }
    }
}

/// Creates a directory and its parents with mode 0700, and syncs each new one to disk.
pub(crate) fn make_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else {
        return Ok(());
    };
    make_folder(parent)?;
    match DirBuilder::new().mode(0o700).create(folder) {
        Ok(()) => give_to_owner_of(parent, folder).and_then(|()| File::open(parent)?.sync_all()),
        Err(error) if error.kind() == ErrorKind::AlreadyExists && folder.is_dir() => Ok(()),
        Err(error) => Err(error),
    }
}

/// If this process is root, gives `path` to the owner of `folder`. Agents run as root, and the
/// operator must still be able to read what they write into the operator's directory.
fn give_to_owner_of(folder: &Path, path: &Path) -> io::Result<()> {
    let owner = fs::metadata(folder)?;
    if rustix::process::geteuid().is_root() && owner.uid() != 0 {
        chown(path, Some(owner.uid()), Some(owner.gid()))?;
    }
    Ok(())
}

/// Turns a "not found" error into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_file_has_no_name_while_it_is_written() {
        struct Watcher<'a>(&'a Path);
        impl Read for Watcher<'_> {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                assert_eq!(
                    fs::read_dir(self.0)?.count(),
                    0,
                    "a writer that is killed now would leave a file"
                );
                Ok(0)
            }
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("agent");
        write_atomically(&path, b"text".chain(Watcher(folder.path()))).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"text");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    }

    #[test]
    fn only_old_temporary_files_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let agents = folder.path().join("discovery/agents");
        make_folder(&agents).unwrap();
        for (name, age) in [
            (".a1B2c3", 3600),
            (".d4E5f6", 1),
            (".gitignore", 3600),
            ("abcdefg", 3600),
        ] {
            let modified = SystemTime::now() - Duration::from_secs(age);
            File::create(agents.join(name))
                .unwrap()
                .set_modified(modified)
                .unwrap();
        }
        remove_abandoned_files_below(folder.path());
        let mut left: Vec<_> = fs::read_dir(agents)
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect();
        left.sort();
        assert_eq!(left, [".d4E5f6", ".gitignore", "abcdefg"]);
    }
}
