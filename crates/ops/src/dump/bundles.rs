//! Gathering the bundles that nodes upload.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use futures::{StreamExt, stream};
use windlass_spec::Revision;
use windlass_state::Prefix;
use windlass_state::documents::requests;

const PASS_EVERY: Duration = Duration::from_millis(500);
/// This many bundles are in memory at once, at most.
const CONCURRENCY: usize = 8;

/// Unpacks each node's bundle into its folder below `folder`, until none has come for `patience`. Each pass is one
/// listing, however many nodes there are. Returns why each of the others is missing.
pub async fn collect_bundles(
    dumps: &Prefix,
    id: &Revision,
    mut awaited: BTreeSet<String>,
    folder: &Path,
    patience: Duration,
    on_pass: &dyn Fn(usize),
) -> Result<Vec<(String, String)>> {
    let (mut missing, mut heard_at) = (Vec::new(), Instant::now());
    while !awaited.is_empty() && heard_at.elapsed() <= patience {
        tokio::time::sleep(PASS_EVERY).await;
        let finished: Vec<String> =
            requests::finished(dumps, id).await?.into_iter().filter(|node| awaited.remove(node)).collect();
        on_pass(awaited.len());
        let take = async |node: &String| {
            let (key, file) = (requests::bundle(id, node), folder.join(format!("{node}.tar.gz")));
            let taken = async {
                dumps.get_file(&key, &file).await?;
                unpack(&file, &folder.join(node)).context("its bundle is damaged")?;
                std::fs::remove_file(&file)?;
                anyhow::Ok(dumps.remove(&key).await?)
            };
            taken.await.err().map(|error| (node.clone(), format!("{error:#}")))
        };
        missing.extend(
            stream::iter(&finished)
                .map(take)
                .buffer_unordered(CONCURRENCY)
                .collect::<Vec<_>>()
                .await
                .into_iter()
                .flatten(),
        );
        heard_at = if finished.is_empty() { heard_at } else { Instant::now() };
    }
    Ok(missing.into_iter().chain(awaited.into_iter().map(|node| (node, "it did not answer".into()))).collect())
}

/// Only plain files, since a node may be anybody's by now.
fn unpack(file: &Path, folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    for entry in tar::Archive::new(GzDecoder::new(File::open(file)?)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() {
            entry.unpack_in(folder)?;
        }
    }
    Ok(())
}
