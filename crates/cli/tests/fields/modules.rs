//! A cloud's resources, as Terraform gets them. That calls nothing but an empty store.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::LazyLock;

use windlass_assets::{Cache, Progress};
use windlass_ops::{Event, Provider, Session, Ui};
use windlass_pki::kubeconfig::Kubeconfigs;
use windlass_spec::{Cloud, Cluster, Lock, Secret};
use windlass_state::{Access, Author, Store};

struct Nobody;

impl Progress for Nobody {}

impl Ui for Nobody {
    fn warn(&self, _: &str) {}
    fn doing(&self, _: &str) {}
    fn finished(&self, _: &windlass_plan::Step) {}
    fn event(&self, _: &Event) {}
    fn catch_interrupt(&self, _: bool) {}

    fn is_interrupted(&self) -> bool {
        false
    }

    fn passphrase(&self, _: bool) -> anyhow::Result<Secret> {
        anyhow::bail!("nobody is there")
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
    ["s3://state", "gs://state"].map(|place| Store::open(place, access.clone()).unwrap())
});

pub fn of(cluster: &Cluster, lock: &Lock) -> Option<String> {
    let session = Session::new(
        STORES[usize::from(cluster.cloud == Cloud::Gce)].clone(),
        cluster.name.clone(),
        Cache::new("/nowhere".into(), true),
        Kubeconfigs::new("/nowhere".into(), Vec::new()),
        Rc::new(Nobody),
        |_, _| anyhow::bail!("no provider asks for another"),
        Author {
            who: String::new(),
            command: String::new(),
        },
    );
    let provider: Box<dyn Provider> = match cluster.cloud {
        Cloud::Local | Cloud::Metal => return None,
        #[cfg(feature = "aws")]
        Cloud::Aws => Box::new(windlass_aws::Aws::new(&session.name, &session.store, None)),
        #[cfg(not(feature = "aws"))]
        Cloud::Aws => return Some(format!("{:?} {}", cluster.aws, cluster.addons.spec)),
        Cloud::Gce => Box::new(windlass_gce::Gce::new(&session, None)),
        Cloud::Eks | Cloud::Gke | Cloud::Aks => Box::new(windlass_managed::Managed::new(&session)),
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let module = runtime.block_on(provider.terraform(cluster, lock, "", ""));
    Some(module.map_or_else(
        |error| error.to_string(),
        |module| module.render(&mut Default::default()),
    ))
}
