//! Reads a binary's headers to tell whether a machine can run it as its agent, which is the copy of
//! Windlass on each node.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use elf::endian::AnyEndian;
use elf::{ElfStream, abi};
use windlass_spec::Architecture;

const GLIBC_LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];
/// The first bytes of a 64-bit Mach-O file, and of a universal one.
const MACOS_MAGIC: [&[u8]; 2] = [b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"];

/// What kind of executable a file is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum AgentBinary {
    Linux {
        architecture: Architecture,
        /// The path of the dynamic loader. It is empty for a static binary.
        loader: String,
        /// The minor version of the newest glibc 2 whose symbols the binary uses.
        glibc: Option<u32>,
    },
    /// The text says what the file is instead, such as "a macOS binary".
    Other(&'static str),
}

impl AgentBinary {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let mut magic = Vec::new();
            File::open(path)?.take(4).read_to_end(&mut magic)?;
            if MACOS_MAGIC.contains(&magic.as_slice()) {
                return Ok(Self::Other("a macOS binary"));
            }
            Ok(Self::read_elf(File::open(path)?).unwrap_or(Self::Other("not a Linux executable")))
        };
        read().with_context(|| format!("can't read the agent binary {}", path.display()))
    }

    fn read_elf(file: File) -> Result<Self> {
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(file)?;
        if ![abi::ELFOSABI_NONE, abi::ELFOSABI_LINUX].contains(&elf.ehdr.osabi) {
            return Ok(Self::Other("not built for Linux"));
        }
        let architecture = match elf.ehdr.e_machine {
            abi::EM_X86_64 => Architecture::Amd64,
            abi::EM_AARCH64 => Architecture::Arm64,
            _ => return Ok(Self::Other("built for neither amd64 nor arm64")),
        };
        let mut text = |name| -> Result<String> {
            let Some(section) = elf.section_header_by_name(name)?.copied() else {
                return Ok(String::new());
            };
            Ok(String::from_utf8_lossy(elf.section_data(&section)?.0).into_owned())
        };
        let loader = text(".interp")?.trim_end_matches('\0').to_owned();
        // The dynamic string table holds the symbol versions that the binary needs.
        let minor = |name: &str| {
            name.strip_prefix("GLIBC_2.")?
                .split('.')
                .next()?
                .parse::<u32>()
                .ok()
        };
        let glibc = text(".dynstr")?.split('\0').filter_map(minor).max();
        Ok(Self::Linux {
            architecture,
            loader,
            glibc,
        })
    }

    pub fn needed_glibc(&self) -> Option<u32> {
        match self {
            Self::Linux { glibc, .. } => *glibc,
            Self::Other(_) => None,
        }
    }

    /// Returns why a machine of this architecture can't run the binary, as the rest of a sentence
    /// that starts with the binary's name. `machine_glibc` is the minor version of the machine's
    /// glibc 2. If that is unknown, it is assumed to be new enough.
    pub fn problem_on(&self, machine: Architecture, machine_glibc: Option<u32>) -> Option<String> {
        match self {
            Self::Other(what) => Some(format!("is {what}")),
            Self::Linux { architecture, .. } if *architecture != machine => Some(format!(
                "is built for {architecture}, and not for {machine}"
            )),
            Self::Linux { loader, .. }
                if !loader.is_empty() && !GLIBC_LOADERS.contains(&loader.as_str()) =>
            {
                Some(format!(
                    "needs the loader {loader}, which nodes do not have"
                ))
            }
            Self::Linux { glibc, .. } => {
                let (needed, present) = glibc.zip(machine_glibc)?;
                if needed <= present {
                    return None;
                }
                Some(format!(
                    "needs glibc 2.{needed}, and the system has 2.{present}"
                ))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> AgentBinary {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), bytes).unwrap();
        AgentBinary::read(file.path()).unwrap()
    }

    #[test]
    fn the_format_and_the_architecture_come_from_the_file() {
        let problem = |bytes: &[u8], machine| {
            read(bytes)
                .problem_on(machine, Some(17))
                .unwrap_or_default()
        };
        let static_arm64 = windlass_assets::arm64_pause_binary();
        assert_eq!(problem(&static_arm64, Architecture::Arm64), "");
        assert_eq!(
            problem(&static_arm64, Architecture::Amd64),
            "is built for arm64, and not for amd64"
        );
        assert_eq!(
            problem(b"\xcf\xfa\xed\xfe\x0c\0\0\x01", Architecture::Arm64),
            "is a macOS binary"
        );
        for damaged in [
            &b""[..],
            &b"<html>Not found</html>"[..],
            &static_arm64[..30],
        ] {
            assert_eq!(
                problem(damaged, Architecture::Arm64),
                "is not a Linux executable"
            );
        }
    }

    #[test]
    fn a_newer_or_other_c_library_is_refused() {
        let problem = |loader: &str, glibc, machine_glibc| {
            let binary = AgentBinary::Linux {
                architecture: Architecture::Amd64,
                loader: loader.into(),
                glibc,
            };
            binary
                .problem_on(Architecture::Amd64, machine_glibc)
                .unwrap_or_default()
        };
        assert_eq!(problem(GLIBC_LOADERS[0], Some(39), Some(39)), "");
        assert_eq!(problem(GLIBC_LOADERS[0], Some(39), None), "");
        assert_eq!(
            problem(GLIBC_LOADERS[0], Some(39), Some(35)),
            "needs glibc 2.39, and the system has 2.35"
        );
        assert!(problem("/lib/ld-musl-x86_64.so.1", None, None).contains("ld-musl"));
    }
}
