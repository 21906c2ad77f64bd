//! The format version that every stored document carries.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;

pub(crate) const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    /// The version of the Windlass that wrote it.
    windlass: String,
    data: T,
}

#[derive(Deserialize)]
struct Header {
    format: u32,
}

pub fn encode(data: &impl Serialize) -> Vec<u8> {
    let envelope = Envelope { format: FORMAT, windlass: env!("CARGO_PKG_VERSION").into(), data };
    let mut bytes = serde_json::to_vec_pretty(&envelope).expect("stored documents have only text keys");
    bytes.push(b'\n');
    bytes
}

/// Reads what [`encode`] wrote. `path` is for the error.
pub fn decode<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T, Error> {
    // The parser's own message may quote a key.
    let damaged =
        |error: serde_json::Error| Error::Damaged { path: path.into(), line: error.line(), column: error.column() };
    let Header { format } = serde_json::from_slice(bytes).map_err(damaged)?;
    if format > FORMAT {
        return Err(Error::NewerFormat { path: path.into(), found: format });
    }
    Ok(serde_json::from_slice::<Envelope<T>>(bytes).map_err(damaged)?.data)
}
