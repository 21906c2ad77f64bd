//! The state store as a command reaches it. It behaves like a bucket with conditional writes.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use windlass_state::{Access, Backend, Error, IfExists, Store, Version};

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
}
