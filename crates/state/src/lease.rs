//! One changing command at a time.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::folder::{if_present, make_folder};

pub(crate) const FILE: &str = "lease";

/// The right to change one cluster. The kernel ends it with its process, however that ends.
#[derive(Debug)]
pub struct Lease {
    folder: PathBuf,
    _held: File,
}

impl Lease {
    pub(crate) fn take(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(FILE);
        loop {
            make_folder(folder).map_err(Error::io(folder))?;
            let open = File::options().create(true).truncate(false).write(true).mode(0o600).open(&path);
            let Some(file) = if_present(open).map_err(Error::io(&path))? else { continue };
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::Error(source)) => return Err(Error::Io { path, source }),
                Err(TryLockError::WouldBlock) => {
                    let holder = fs::read_to_string(&path).ok().filter(|holder| !holder.is_empty());
                    return Err(Error::Busy(holder.unwrap_or("another command".into())));
                }
            }
            if claim(&file, &path).map_err(Error::io(&path))? {
                return Ok(Self { folder: folder.into(), _held: file });
            }
        }
    }
}

/// Signs the locked file, unless its last holder removed it meanwhile.
fn claim(mut file: &File, path: &Path) -> io::Result<bool> {
    if if_present(fs::metadata(path))?.map(|found| found.ino()) != Some(file.metadata()?.ino()) {
        return Ok(false);
    }
    file.set_len(0)?;
    write!(file, "process {} (since {:.0})", std::process::id(), jiff::Timestamp::now())?;
    Ok(true)
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.folder.join(FILE));
        // Succeeds only if the cluster was deleted, or never stored.
        let _ = fs::remove_dir(&self.folder);
    }
}
