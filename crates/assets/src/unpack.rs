//! Extracting binaries from a downloaded archive.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rattler_package_streaming::{read, seek};

/// Extracts `binaries` into `folder`. The download's format is taken from `url`. Paths in the
/// archive are never used as paths here, so an archive can't write anywhere else.
pub(crate) fn unpack(
    download: &Path,
    url: &str,
    binaries: &[String],
    folder: &Path,
) -> io::Result<()> {
    let file = BufReader::new(File::open(download)?);
    if url.ends_with(".conda") {
        from_tar(
            seek::stream_conda_content(file).map_err(io::Error::other)?,
            binaries,
            folder,
        )?;
    } else if url.ends_with(".tar.bz2") {
        from_tar(read::stream_tar_bz2(file), binaries, folder)?;
    } else if url.ends_with(".tgz") || url.ends_with(".tar.gz") {
        from_tar(
            tar::Archive::new(flate2::bufread::GzDecoder::new(file)),
            binaries,
            folder,
        )?;
    } else if let [binary] = binaries {
        fs::rename(download, folder.join(binary))?;
    }
    for binary in binaries {
        let file = File::open(folder.join(binary))
            .map_err(|_| io::Error::other(format!("the download has no file {binary}")))?;
        file.set_permissions(Permissions::from_mode(0o755))?;
        file.sync_all()?;
    }
    Ok(())
}

fn from_tar(
    mut archive: tar::Archive<impl Read>,
    binaries: &[String],
    folder: &Path,
) -> io::Result<()> {
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let binary = binaries
            .iter()
            .find(|binary| path.file_name().is_some_and(|name| name == binary.as_str()));
        // Packages also have files such as `share/completions/kubectl`.
        let is_executable =
            entry.header().entry_type().is_file() && entry.header().mode()? & 0o100 != 0;
        if let Some(binary) = binary.filter(|_| is_executable) {
            io::copy(&mut entry, &mut File::create(folder.join(binary))?)?;
        }
    }
    Ok(())
}
