//! SHA-256 checksums, in hexadecimal.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

// On processors without SHA-256 instructions, AWS-LC's assembly is much faster than the `sha2`
// crate.
use aws_lc_rs::digest::{Context, SHA256, digest};

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

pub fn sha256_of_file(path: &Path) -> io::Result<String> {
    let mut hashing = Hashing::new(io::sink());
    io::copy(
        &mut io::BufReader::with_capacity(1 << 17, File::open(path)?),
        &mut hashing,
    )?;
    Ok(hashing.finish().0)
}

/// A writer that hashes and counts the bytes that pass through it.
pub(crate) struct Hashing<W> {
    inner: W,
    hasher: Context,
    length: u64,
}

impl<W> Hashing<W> {
    pub fn new(inner: W) -> Self {
        Self {
            inner,
            hasher: Context::new(&SHA256),
            length: 0,
        }
    }

    /// Returns the checksum and the length.
    pub fn finish(self) -> (String, u64) {
        (hex::encode(self.hasher.finish()), self.length)
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        self.length += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
