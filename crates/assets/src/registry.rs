//! Copying images to a registry, for every architecture and with their digests unchanged.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use serde_json::Value;

use crate::Error;

type Failure = Box<dyn std::error::Error>;

/// The media types of image manifests that are accepted. The first two are the defaults for an
/// index and for a single image.
const MANIFESTS: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

/// A registry that mirrors images. It has each image under its original path, without the original
/// host.
pub struct Registry {
    host: String,
    /// The path under which the images are stored. It is empty, or ends in `/`.
    prefix: String,
    is_http: bool,
    /// The Docker config that has the logins for this registry and for the original ones.
    logins: Value,
}

impl Registry {
    /// `url` is `https://` or `http://`, a host, and perhaps a path.
    pub fn new(url: &str, logins: Value) -> Self {
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix = path
            .split('/')
            .filter(|part| !part.is_empty())
            .map(|part| format!("{part}/"))
            .collect();
        Self {
            host: host.into(),
            prefix,
            is_http: scheme == "http",
            logins,
        }
    }

    /// The reference that the image `source` has in this registry.
    fn target(&self, source: &Reference) -> Reference {
        let host = self.host.clone();
        let repository = format!("{}{}", self.prefix, source.repository());
        match (source.tag(), source.digest()) {
            (None, Some(digest)) => Reference::with_digest(host, repository, digest.into()),
            (tag, _) => Reference::with_tag(host, repository, tag.unwrap_or("latest").into()),
        }
    }

    /// Returns the name that an image has in this registry.
    pub fn name_of(&self, image: &str) -> Option<String> {
        Some(self.target(&image.parse().ok()?).whole())
    }

    /// The credentials that the Docker config has for the registry of `image`, or anonymous access.
    fn login(&self, image: &Reference) -> RegistryAuth {
        let is_for_registry = |(key, _): &(&String, &Value)| {
            let host = key
                .rsplit("://")
                .next()
                .and_then(|rest| rest.split('/').next());
            host == Some(image.registry()) || host == Some(image.resolve_registry())
        };
        let entry = self.logins["auths"]
            .as_object()
            .into_iter()
            .flatten()
            .find(is_for_registry);
        let text = entry.and_then(|(_, entry)| {
            String::from_utf8(BASE64_STANDARD.decode(entry["auth"].as_str()?).ok()?).ok()
        });
        let pair = text.as_ref().and_then(|text| text.split_once(':'));
        pair.map_or(RegistryAuth::Anonymous, |(user, password)| {
            RegistryAuth::Basic(user.into(), password.into())
        })
    }

    /// Copies an image into this registry. Returns false if the registry already had it.
    pub async fn copy(&self, image: &str) -> Result<bool, Error> {
        let copy = async {
            let source: Reference = image.parse()?;
            // As for containerd, a registry on loopback needs no TLS.
            let is_loopback = ["127.0.0.1:", "localhost:"]
                .iter()
                .any(|host| source.registry().starts_with(host));
            let mut http_hosts = Vec::new();
            if self.is_http {
                http_hosts.push(self.host.clone());
            }
            if is_loopback {
                http_hosts.push(source.registry().to_owned());
            }
            let protocol = ClientProtocol::HttpsExcept(http_hosts);
            let client = Client::try_from(ClientConfig {
                protocol,
                use_monolithic_push: true,
                ..Default::default()
            })?;
            self.copy_manifest(&client, &source, &self.target(&source), 0)
                .await
        };
        copy.await.map_err(|error| {
            let causes = std::iter::successors(Some(&*error), |error| error.source());
            Error::Image {
                image: image.into(),
                cause: causes
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(": "),
            }
        })
    }

    /// Copies a manifest after everything that it refers to, so that a manifest in the registry is
    /// always complete. Returns false if the registry already had it. `depth` counts the image
    /// indexes above this manifest.
    async fn copy_manifest(
        &self,
        client: &Client,
        source: &Reference,
        target: &Reference,
        depth: u8,
    ) -> Result<bool, Failure> {
        let (bytes, digest) = client
            .pull_manifest_raw(source, &self.login(source), &MANIFESTS)
            .await?;
        if client
            .fetch_manifest_digest(target, &self.login(target))
            .await
            .is_ok_and(|found| found == digest)
        {
            return Ok(false);
        }
        client
            .auth(target, &self.login(target), RegistryOperation::Push)
            .await?;
        let manifest: Value = serde_json::from_slice(&bytes)?;
        let items = |key: &str| manifest[key].as_array().into_iter().flatten();
        for digest in items("manifests")
            .filter_map(|entry| entry["digest"].as_str())
            .filter(|_| depth < 3)
        {
            let [from, to] = [source, target].map(|image| image.clone_with_digest(digest.into()));
            Box::pin(self.copy_manifest(client, &from, &to, depth + 1)).await?;
        }
        // A layer with URLs of its own, such as Windows' base, is in no registry.
        for blob in items("layers")
            .chain([&manifest["config"]])
            .filter(|blob| blob["urls"].is_null())
        {
            if let Some(digest) = blob["digest"].as_str()
                && !client.blob_exists(target, digest).await?
            {
                let stream = client
                    .pull_blob_stream(source, digest)
                    .await?
                    .stream
                    .map_err(Into::into);
                client
                    .push_blob_stream(target, stream, digest, blob["size"].as_u64())
                    .await?;
            }
        }
        let kind = manifest["mediaType"]
            .as_str()
            .unwrap_or(MANIFESTS[usize::from(manifest["manifests"].is_null())]);
        client
            .push_manifest_raw(target, bytes, kind.parse()?)
            .await?;
        Ok(true)
    }
}
