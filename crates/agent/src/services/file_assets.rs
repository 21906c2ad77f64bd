//! Decodes the manifest's `fileAssets`.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::Node;

pub(crate) struct DecodedFile<'a> {
    pub path: &'a str,
    pub bytes: Vec<u8>,
    pub mode: u32,
}

impl Node {
    pub fn file_assets(&self) -> Result<Vec<DecodedFile<'_>>> {
        let mut files = Vec::new();
        for (path, asset) in &self.config.settings.file_assets {
            let bytes = if asset.is_base64 {
                STANDARD_NO_PAD.decode(&*asset.content)?
            } else {
                asset.content.as_bytes().into()
            };
            files.push(DecodedFile {
                path,
                bytes,
                mode: u32::from_str_radix(&asset.mode, 8)?,
            });
        }
        Ok(files)
    }
}
