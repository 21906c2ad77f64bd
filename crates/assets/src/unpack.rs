//! Taking programs out of a download.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rattler_package_streaming::{read, seek};

/// Writes `programs` from the download, whose format `url` tells, into `folder`. Paths in an archive are never used
/// as paths here, so an archive can't write elsewhere.
pub(crate) fn unpack(
    download: &Path,
    url: &str,
    programs: &[String],
    folder: &Path,
) -> io::Result<()> {
    let file = BufReader::new(File::open(download)?);
    if url.ends_with(".conda") {
        from_tar(
            seek::stream_conda_content(file).map_err(io::Error::other)?,
            programs,
            folder,
        )?;
    } else if url.ends_with(".tar.bz2") {
        from_tar(read::stream_tar_bz2(file), programs, folder)?;
    } else if url.ends_with(".tgz") || url.ends_with(".tar.gz") {
        from_tar(
            tar::Archive::new(flate2::bufread::GzDecoder::new(file)),
            programs,
            folder,
        )?;
    } else if let [program] = programs {
        fs::rename(download, folder.join(program))?;
    }
    for program in programs {
        let file = File::open(folder.join(program))
            .map_err(|_| io::Error::other(format!("it holds no {program}")))?;
        file.set_permissions(Permissions::from_mode(0o755))?;
        file.sync_all()?;
    }
    Ok(())
}

fn from_tar(
    mut archive: tar::Archive<impl Read>,
    programs: &[String],
    folder: &Path,
) -> io::Result<()> {
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let program = programs.iter().find(|program| {
            path.file_name()
                .is_some_and(|name| name == program.as_str())
        });
        // Packages also have files such as `share/completions/kubectl`.
        let is_executable =
            entry.header().entry_type().is_file() && entry.header().mode()? & 0o100 != 0;
        if let Some(program) = program.filter(|_| is_executable) {
            io::copy(&mut entry, &mut File::create(folder.join(program))?)?;
        }
    }
    Ok(())
}
