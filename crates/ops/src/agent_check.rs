//! Whether this program can run inside a node, whose C library is the image's and not the host's.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use elf::ElfStream;
use elf::endian::AnyEndian;

const LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];

/// The nodes have glibc 2.`glibc`.
pub fn check_libc(program: &Path, glibc: u32) -> Result<()> {
    let read = || -> Result<[String; 2]> {
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(program)?)?;
        let mut text = |name| -> Result<String> {
            let Some(section) = elf.section_header_by_name(name)?.copied() else { return Ok(String::new()) };
            Ok(String::from_utf8_lossy(elf.section_data(&section)?.0).into_owned())
        };
        Ok([text(".interp")?, text(".dynstr")?])
    };
    let [loader, names] = read().with_context(|| format!("can't read {}", program.display()))?;
    check_needs(loader.trim_end_matches('\0'), &names, glibc)
}

/// `names` is the dynamic string table, which holds the symbol versions that the program needs.
fn check_needs(loader: &str, names: &str, glibc: u32) -> Result<()> {
    let hint = "hint: build Windlass for a musl target, which gives a static program";
    ensure!(loader.is_empty() || LOADERS.contains(&loader), "this Windlass needs {loader}, which nodes lack\n{hint}");
    let minor = |name: &str| name.strip_prefix("GLIBC_2.")?.split('.').next()?.parse::<u32>().ok();
    let needed = names.split('\0').filter_map(minor).max().unwrap_or(0);
    ensure!(needed <= glibc, "this Windlass needs glibc 2.{needed}, and nodes have 2.{glibc}\n{hint}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_or_other_c_library_is_refused() {
        assert!(check_needs("", "", 41).is_ok());
        assert!(check_needs(LOADERS[0], "libc.so.6\0GLIBC_2.2.5\0GLIBC_2.34\0", 41).is_ok());
        assert!(
            check_needs(LOADERS[0], "GLIBC_2.99\0GLIBC_2.34\0", 41).unwrap_err().to_string().contains("glibc 2.99")
        );
        assert!(check_needs("/lib/ld-musl-x86_64.so.1", "", 41).unwrap_err().to_string().contains("ld-musl"));
    }
}
