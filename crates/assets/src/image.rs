//! Building a container image from one static binary, so that no registry is needed.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde_json::{Value, json};
use windlass_spec::Architecture;

use crate::digest::{Hashing, sha256};

/// The annotation from which containerd takes an imported image's name.
pub(crate) const NAME_ANNOTATION: &str = "io.containerd.image.name";
/// The size of a tar block, in bytes.
const BLOCK: u64 = 512;

/// Writes an OCI archive of the image `name`, which holds `binary` at `entrypoint[0]`. The same
/// input always gives the same image.
pub fn write_image(
    name: &str,
    binary: &Path,
    entrypoint: &[&str],
    architecture: Architecture,
    out: impl Write,
) -> io::Result<()> {
    let path_in_image = entrypoint
        .first()
        .ok_or(io::ErrorKind::InvalidInput)?
        .trim_start_matches('/');
    let mut hashing = Hashing::new(io::sink());
    io::copy(&mut layer(binary, path_in_image)?, &mut hashing)?;
    let (layer_sum, layer_length) = hashing.finish();
    let descriptor = |kind: &str, sum: &str, length: u64| {
        json!({
            "mediaType": format!("application/vnd.oci.image.{kind}"),
            "digest": format!("sha256:{sum}"),
            "size": length,
        })
    };

    let mut archive = tar::Builder::new(out);
    archive.append(
        &header(&format!("blobs/sha256/{layer_sum}"), layer_length)?,
        layer(binary, path_in_image)?,
    )?;
    let mut add_blob = |kind: &str, value: Value| -> io::Result<Value> {
        let text = value.to_string();
        append(
            &mut archive,
            &format!("blobs/sha256/{}", sha256(&text)),
            &text,
        )?;
        Ok(descriptor(kind, &sha256(&text), text.len() as u64))
    };
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": { "Entrypoint": entrypoint, "Env": ["PATH=/usr/local/bin:/usr/bin:/bin:/"] },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{layer_sum}")] },
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add_blob("config.v1+json", config)?,
        "layers": [descriptor("layer.v1.tar", &layer_sum, layer_length)],
    });
    let mut entry = add_blob("manifest.v1+json", manifest)?;
    entry["annotations"] = json!({ NAME_ANNOTATION: name });
    append(
        &mut archive,
        "index.json",
        &json!({ "schemaVersion": 2, "manifests": [entry] }).to_string(),
    )?;
    append(
        &mut archive,
        "oci-layout",
        r#"{"imageLayoutVersion":"1.0.0"}"#,
    )?;
    archive.into_inner()?.flush()
}

/// Streams a tar archive of one file, so that the agent's memory does not grow with the binary's
/// size.
fn layer(binary: &Path, path_in_image: &str) -> io::Result<impl Read> {
    let file = File::open(binary)?;
    let length = file.metadata()?.len();
    let padding = io::repeat(0).take(length.next_multiple_of(BLOCK) - length + 2 * BLOCK);
    let stream = io::Cursor::new(*header(path_in_image, length)?.as_bytes())
        .chain(file)
        .chain(padding);
    Ok(BufReader::with_capacity(1 << 17, stream))
}

/// Adds a file with this text to a tar archive.
pub(crate) fn append(
    archive: &mut tar::Builder<impl Write>,
    path: &str,
    text: &str,
) -> io::Result<()> {
    archive.append(&header(path, text.len() as u64)?, text.as_bytes())
}

fn header(path: &str, length: u64) -> io::Result<tar::Header> {
    let mut header = tar::Header::new_ustar();
    header.set_path(path)?;
    header.set_size(length);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    Ok(header)
}
