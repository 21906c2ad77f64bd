//! Renders a cluster's cloud resources as a Terraform module. It contacts only an empty bucket on
//! loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::LazyLock;

use anyhow::Result;
use windlass_assets::{Cache, Progress};
use windlass_provider::{Backend, ProviderContext, ProviderUi, TerraformRequest};
use windlass_spec::{Cluster, Lockfile};
use windlass_state::{Access, Store};

use crate::platforms;

struct SilentUi;

impl Progress for SilentUi {}

impl ProviderUi for SilentUi {
    fn warn(&self, _: &str) {}
    fn doing(&self, _: &str) {}
    fn finished(&self, _: &windlass_plan::Step) {}
    fn catch_interrupt(&self, _: bool) {}

    fn is_interrupted(&self) -> bool {
        false
    }
}

/// Returns the address of a bucket on loopback that has no objects.
fn serve_empty_bucket() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let is_listing = head
                .first()
                .is_some_and(|request| request.contains("list-type=2"));
            let (status, body) = if is_listing {
                (200, "<ListBucketResult></ListBucketResult>")
            } else {
                (404, "")
            };
            let _ = write!(
                stream,
                "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    address
}

static STORES: LazyLock<[Store; 2]> = LazyLock::new(|| {
    let bucket = serve_empty_bucket();
    let endpoints = ["S3_ENDPOINT", "STORAGE_EMULATOR_HOST"].map(|name| (name, bucket.as_str()));
    let logins = [
        "S3_ACCESS_KEY_ID",
        "S3_SECRET_ACCESS_KEY",
        "GOOGLE_OAUTH_ACCESS_TOKEN",
    ]
    .map(|name| (name, "a"));
    let variables = endpoints
        .into_iter()
        .chain(logins)
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    let access = Access {
        variables,
        ..Access::default()
    };
    ["s3://state", "gs://state"].map(|url| Store::open(url, access.clone()).unwrap())
});

pub fn backend(cluster: &Cluster) -> Result<Backend> {
    let [on_s3, on_gcs] = &*STORES;
    let store = if cluster.gce().is_some() {
        on_gcs
    } else {
        on_s3
    };
    let context = ProviderContext {
        name: cluster.name.clone(),
        store: store.clone(),
        cache: Cache::new("/nowhere".into(), true),
        ui: Rc::new(SilentUi),
    };
    platforms::backend(cluster.platform, &context)
}

/// The cluster's Terraform file, or `None` if its platform has no cloud resources.
pub fn of(cluster: &Cluster, lockfile: &Lockfile) -> Result<Option<String>> {
    let backend = backend(cluster)?;
    let Some(terraform) = backend.terraform() else {
        return Ok(None);
    };
    let request = TerraformRequest {
        cluster,
        lockfile,
        agent_checksum: "",
        proposal: "",
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let module = runtime.block_on(terraform.module(request))?;
    Ok(Some(module.render(&mut Default::default())))
}
