//! The backends that wrap another must behave like the store that they wrap.

use std::sync::Mutex;

use super::*;
use crate::Cause;

/// Records each change as its path, and whether the file exists afterwards.
#[derive(Default)]
struct Changes(Mutex<Vec<(String, bool)>>);

#[async_trait]
impl Follower for Changes {
    async fn changed(&self, path: &str, bytes: Option<&[u8]>) -> Result<(), Cause> {
        self.0.lock().unwrap().push((path.into(), bytes.is_some()));
        Ok(())
    }

    async fn added_file(&self, path: &str, _source: &Path) -> Result<(), Cause> {
        self.changed(path, Some(b"")).await
    }
}

#[tokio::test]
async fn a_follower_is_told_of_every_kind_of_write_and_deletion() {
    let folder = tempfile::tempdir().unwrap();
    let changes = Arc::new(Changes::default());
    let store = Followed {
        inner: Arc::new(Folder::new(folder.path().into())),
        root: "copy/".into(),
        follower: changes.clone(),
    };

    let old = store.put("copy/a", b"1", None).await.unwrap().unwrap();
    store.overwrite("copy/a", b"2").await.unwrap();
    assert!(!store.remove_if("copy/a", &old).await.unwrap());
    let (_, current) = store.get("copy/a").await.unwrap().unwrap();
    assert!(store.remove_if("copy/a", &current).await.unwrap());
    store.overwrite("copy/b/c", b"3").await.unwrap();
    store.remove_folder("copy/").await.unwrap();

    let expected = [
        ("a", true),
        ("a", true),
        ("a", false),
        ("b/c", true),
        ("b/c", false),
    ];
    assert_eq!(
        *changes.0.lock().unwrap(),
        expected.map(|(path, exists)| (path.to_owned(), exists))
    );
}

#[tokio::test]
async fn the_cache_forgets_the_documents_of_a_deleted_directory() {
    let folder = tempfile::tempdir().unwrap();
    let store = ReadCache {
        inner: Arc::new(Folder::new(folder.path().into())),
        documents: Mutex::new(Some(Default::default())),
    };
    store.overwrite("a/b", b"1").await.unwrap();
    assert!(store.get("a/b").await.unwrap().is_some());
    store.remove_folder("a/").await.unwrap();
    assert!(store.get("a/b").await.unwrap().is_none());
}
