use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use windlass_spec::ClusterName;
use windlass_state::documents::manifest;
use windlass_state::{Error, Store};

fn scratch() -> (tempfile::TempDir, Store, ClusterName) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&format!("file://{}", folder.path().display())).unwrap();
    (folder, store, "dev".parse().unwrap())
}

#[tokio::test]
async fn a_write_needs_the_version_that_was_read() {
    let (_folder, store, name) = scratch();
    let state = store.cluster(&name);
    state.write(&manifest(), &vec![json!(1)], None).await.unwrap();
    assert!(matches!(state.write(&manifest(), &vec![], None).await, Err(Error::Conflict(_))));
    let first = state.read_versioned(&manifest()).await.unwrap().unwrap().version;
    state.write(&manifest(), &vec![json!(2)], Some(&first)).await.unwrap();
    assert!(matches!(state.write(&manifest(), &vec![], Some(&first)).await, Err(Error::Conflict(_))));
    assert_eq!(state.require(&manifest()).await.unwrap(), [json!(2)]);
    assert_eq!(fs::metadata(state.folder().join("manifest.json")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn racing_writers_lose_no_update() {
    let (_folder, store, name) = scratch();
    let state = store.cluster(&name);
    std::thread::scope(|scope| {
        for number in 0..8 {
            let (state, key) = (&state, manifest());
            let add = move |list: Option<Vec<_>>| Some([list.unwrap_or_default(), vec![json!(number)]].concat());
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            scope.spawn(move || (0..5).for_each(|_| runtime.block_on(state.update(&key, add)).unwrap()));
        }
    });
    assert_eq!(state.require(&manifest()).await.unwrap().len(), 40);
}

#[tokio::test]
async fn a_second_writer_is_told_who_holds_the_lease() {
    let (folder, store, name) = scratch();
    let lease = store.lease(&name).await.unwrap();
    let refusal = store.lease(&name).await.unwrap_err().to_string();
    assert!(refusal.contains(&format!("process {}", std::process::id())), "{refusal}");
    store.cluster(&name).write(&manifest(), &vec![], None).await.unwrap();
    assert_eq!(store.cluster_names().await.unwrap(), std::slice::from_ref(&name));
    store.erase(&name, &lease).await.unwrap();
    drop(lease);
    assert_eq!(fs::read_dir(folder.path().join("windlass")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_cluster_of_kops_and_a_folder_of_other_files_are_refused() {
    let (folder, store, name) = scratch();
    fs::create_dir_all(folder.path().join("windlass/dev/notes")).unwrap();
    assert!(matches!(store.lease(&name).await, Err(Error::Occupied(_))));
    fs::create_dir(folder.path().join("dev")).unwrap();
    fs::write(folder.path().join("dev/config"), "kind: Cluster").unwrap();
    assert!(matches!(store.lease(&name).await, Err(Error::ManagedByKops(_))));
}

#[tokio::test]
async fn damaged_and_newer_documents_are_named_but_not_quoted() {
    let (_folder, store, name) = scratch();
    let state = store.cluster(&name);
    fs::create_dir_all(state.folder()).unwrap();
    let cases = [
        (r#"{"format": 1, "windlass": "0", "data": "SECRET"}"#, "manifest.json is damaged at line 1"),
        (r#"{"format": 2}"#, "has format 2"),
    ];
    for (text, message) in cases {
        fs::write(state.folder().join("manifest.json"), text).unwrap();
        let error = state.read(&manifest()).await.unwrap_err().to_string();
        assert!(error.contains(message) && !error.contains("SECRET"), "{error}");
    }
}
