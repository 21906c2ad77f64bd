//! Each kind of state store, for tests: real MinIO, real Vault and a stand-in for Google Cloud
//! Storage, all on loopback, and a folder.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tempfile::TempDir;
use windlass_spec::{Asset, Origin};

use crate::{eventually, gcs};

/// A state store for one test, whose server is stopped when this is dropped.
pub struct TestStore {
    pub location: String,
    /// The environment variables that a client needs.
    pub variables: Vec<(String, String)>,
    server: Option<Child>,
    is_read_only: Arc<AtomicBool>,
    bucket: Option<Arc<Mutex<gcs::Bucket>>>,
    _folder: TempDir,
}

impl TestStore {
    fn new(
        folder: TempDir,
        location: String,
        variables: &[(&str, &str)],
        server: Option<Child>,
    ) -> Self {
        let variables = variables
            .iter()
            .map(|&(name, value)| (name.into(), value.into()))
            .collect();
        Self {
            location,
            variables,
            server,
            is_read_only: Arc::default(),
            bucket: None,
            _folder: folder,
        }
    }

    pub fn folder() -> Self {
        let folder = tempfile::tempdir().expect("a folder");
        let location = folder.path().display().to_string();
        Self::new(folder, location, &[], None)
    }

    /// Starts the stand-in for Google Cloud Storage. It throttles writes to an object as Google
    /// does, but a hundred times less, so that tests with many commands stay short.
    pub fn gcs() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
        let address = listener.local_addr().expect("the port").to_string();
        let mut store = Self::new(
            tempfile::tempdir().expect("a folder"),
            "gs://state/team".into(),
            &[("STORAGE_EMULATOR_HOST", &address)],
            None,
        );
        let is_read_only = store.is_read_only.clone();
        let bucket = gcs::serve(
            listener,
            Arc::new(move |_, method, _| {
                !["PUT", "DELETE"].contains(&method) || !is_read_only.load(Ordering::SeqCst)
            }),
        );
        store.bucket = Some(bucket);
        store.bucket().write_interval = Duration::from_millis(10);
        store
    }

    /// The contents and the settings of the stand-in for Google's store.
    pub fn bucket(&self) -> MutexGuard<'_, gcs::Bucket> {
        self.bucket
            .as_ref()
            .expect("only the stand-in for Google's store has one")
            .lock()
            .expect("the bucket")
    }

    /// Makes the store refuse writes, or accept them again. This works only for [`TestStore::gcs`].
    pub fn set_read_only(&self, is_read_only: bool) {
        self.is_read_only.store(is_read_only, Ordering::SeqCst);
    }

    pub fn minio() -> Self {
        let folder = crate::scratch();
        let address = free_address();
        std::fs::create_dir_all(folder.path().join("data/state")).expect("the bucket");
        let checksum = "64ec235861580506d91aea596e7459afe2587322567246a35b247318606db43b";
        let mut command = binary(
            "minio",
            "minio-server-2025.01.20.14.49.07-hbcca054_1.conda",
            checksum,
            &folder,
        );
        command
            .args(["server", "--address", &address, "data"])
            .env("MINIO_UPDATE", "off")
            .env("MINIO_BROWSER", "off");
        command
            .env("MINIO_ROOT_USER", "tester")
            .env("MINIO_ROOT_PASSWORD", "tester-secret");
        let variables = [
            ("S3_ENDPOINT", &*format!("http://{address}")),
            ("S3_ACCESS_KEY_ID", "tester"),
            ("S3_SECRET_ACCESS_KEY", "tester-secret"),
        ];
        let store = Self::new(
            folder,
            "s3://state/team".into(),
            &variables,
            Some(command.spawn().expect("MinIO")),
        );
        wait_for(&address, "/minio/health/cluster");
        store
    }

    pub fn vault() -> Self {
        let folder = crate::scratch();
        let address = free_address();
        let checksum = "c76ca68dffd0ef1a685e5261e1e4ab9b40afc7e45ddc599b39cd65eddaef3f95";
        let mut command = binary("vault", "vault-2.0.1-hfc2019e_0.conda", checksum, &folder);
        command.args([
            "server",
            "-dev",
            "-dev-root-token-id=tester",
            &format!("-dev-listen-address={address}"),
        ]);
        let location = format!("vault://{address}/secret/team?tls=false");
        let store = Self::new(
            folder,
            location,
            &[("VAULT_TOKEN", "tester")],
            Some(command.spawn().expect("Vault")),
        );
        wait_for(&address, "/v1/secret/config");
        store
    }
}

impl Drop for TestStore {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            crate::host::kill(server, false);
        }
    }
}

pub(crate) fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0")
        .and_then(|listener| listener.local_addr())
        .expect("a port")
        .to_string()
}

fn binary(name: &str, file: &str, sha256: &str, home: &TempDir) -> Command {
    let asset = Asset {
        name: name.into(),
        version: "test".into(),
        origin: Origin::Conda { file: file.into() },
        sha256: Some(sha256.into()),
        binaries: vec![name.into()],
        control_plane_only: false,
    };
    let mut command = Command::new(crate::fetch(&asset).join(name));
    command
        .env_clear()
        .env("HOME", home.path())
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .current_dir(home.path());
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
}

fn wait_for(address: &str, path: &str) {
    eventually(|| {
        let mut stream = TcpStream::connect(address)?;
        let mut answer = String::new();
        write!(
            stream,
            "GET {path} HTTP/1.0\r\nHost: {address}\r\nX-Vault-Token: tester\r\n\r\n"
        )?;
        stream.read_to_string(&mut answer)?;
        if answer.split(' ').nth(1) == Some("200") {
            Ok(())
        } else {
            Err(std::io::Error::other(answer))
        }
    });
}
