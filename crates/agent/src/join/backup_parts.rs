//! Serving a backup to another control plane, part by part.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use windlass_protocol::join::BackupPartRequest;
use windlass_state::Prefix;
use windlass_state::documents::backups;

/// A backup travels in parts, so that neither agent holds a whole snapshot in memory.
pub(crate) const PART_BYTES: u64 = 1 << 20;

/// Returns the part in Base64.
pub(super) fn read(store: &Prefix, request: BackupPartRequest) -> Result<String> {
    ensure!(is_backup_id(&request.id), "the backup's id is not valid");
    let mut file = File::open(store.file(&backups::file(&request.id))?)?;
    file.seek(SeekFrom::Start(request.offset))?;
    let mut part = Vec::new();
    file.take(PART_BYTES).read_to_end(&mut part)?;
    Ok(BASE64_STANDARD.encode(part))
}

/// Whether the text has only the characters of a backup's id. An id becomes part of a path, so one
/// from another machine must be checked.
pub(crate) fn is_backup_id(text: &str) -> bool {
    text.chars()
        .all(|character| character.is_ascii_alphanumeric() || character == '-')
}
