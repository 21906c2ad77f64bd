//! The state store as a command reaches it. It behaves like a bucket with conditional writes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use windlass_state::{
    Access, Backend, Error, IfExists, Store, Version, overwrite_by_put, remove_each_file,
};

use crate::process::Process;

struct MemoryStore(Arc<Process>);

pub fn open(process: &Arc<Process>) -> Store {
    Store::with_backend(Arc::new(MemoryStore(process.clone())), Access::default())
}

fn version(number: u64) -> Version {
    Version::new(number.to_be_bytes().into())
}

#[async_trait]
impl Backend for MemoryStore {
    fn place(&self, path: &str) -> String {
        format!("memory://{path}")
    }

    async fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Version)>, Error> {
        let world = self.0.world();
        let document = world.documents.get(path);
        Ok(document.map(|document| (document.bytes.clone(), version(document.version))))
    }

    async fn put(
        &self,
        path: &str,
        bytes: &[u8],
        expected: Option<&Version>,
    ) -> Result<Option<Version>, Error> {
        let write = self.0.effect(format!("write {path}"), |world| {
            let current = world.documents.get(path);
            if current.map(|document| version(document.version)).as_ref() != expected {
                return None;
            }
            Some(version(world.documents.put(path, bytes.into())))
        });
        Ok(write.await)
    }

    async fn put_file(&self, path: &str, source: &Path, if_exists: IfExists) -> Result<(), Error> {
        if if_exists == IfExists::Keep && self.0.world().documents.get(path).is_some() {
            return Ok(());
        }
        let bytes = std::fs::read(source).expect("a file to upload");
        self.overwrite(path, &bytes).await
    }

    async fn get_file(&self, path: &str, target: &Path) -> Result<bool, Error> {
        let Some((bytes, _)) = self.get(path).await? else {
            return Ok(false);
        };
        std::fs::write(target, bytes).expect("a file to download to");
        Ok(true)
    }

    async fn remove(&self, path: &str) -> Result<(), Error> {
        let label = format!("remove {path}");
        self.0
            .effect(label, |world| world.documents.remove(path))
            .await;
        Ok(())
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        Ok(self.0.world().documents.list(folder))
    }

    fn on_this_host(&self, _path: &str) -> Option<PathBuf> {
        None
    }

    fn is_s3(&self) -> bool {
        false
    }

    fn takes_files(&self) -> bool {
        true
    }

    fn uploaded_bytes(&self) -> u64 {
        0
    }

    fn write_interval(&self) -> Duration {
        Duration::ZERO
    }

    async fn region(&self) -> Result<Option<String>, Error> {
        Ok(None)
    }

    async fn overwrite(&self, path: &str, bytes: &[u8]) -> Result<(), Error> {
        overwrite_by_put(self, path, bytes).await
    }

    async fn check_conditions(&self, _path: &str, _bytes: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    async fn remove_if(&self, _path: &str, _expected: &Version) -> Result<bool, Error> {
        Ok(false)
    }

    async fn remove_folder(&self, folder: &str) -> Result<(), Error> {
        remove_each_file(self, folder).await
    }
}
