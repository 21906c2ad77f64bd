//! The backend for version 2 of Vault's key-value engine, with kOps' URL:
//! `vault://HOST:PORT/MOUNT/PATH[?tls=false]`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use reqwest::{Certificate, Client, Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use url::Url;
use windlass_hint::hinted;

use super::{Access, Backend, IfExists, Version, overwrite_by_put, remove_each_file};
use crate::{Cause, Error};

const HINT: &str = "set VAULT_TOKEN, or run `vault login`";
const HOLDS_NO_FILES: &str = "this kind of store holds only text, and no files";

pub(super) struct Vault {
    host: String,
    has_tls: bool,
    mount: String,
    /// The path inside the mount. It is empty, or ends in `/`.
    root: String,
    access: Access,
    /// The HTTP client and the Vault token, which are set up on first use.
    client: OnceCell<(Client, String)>,
}

impl Vault {
    pub fn new(location: &str, access: &Access) -> Option<Self> {
        let url = Url::parse(location)
            .ok()
            .filter(|url| url.username().is_empty())?;
        let mut parts = url.path_segments()?.filter(|part| !part.is_empty());
        Some(Self {
            host: format!(
                "{}{}",
                url.host_str()?,
                url.port().map_or(String::new(), |port| format!(":{port}"))
            ),
            has_tls: match url.query() {
                None | Some("tls=true") => true,
                Some("tls=false") => false,
                Some(_) => return None,
            },
            mount: parts.next()?.into(),
            root: parts.map(|part| format!("{part}/")).collect(),
            access: access.clone(),
            client: OnceCell::new(),
        })
    }

    /// Builds the HTTP client, and finds the token.
    fn connect(&self) -> Result<(Client, String), Cause> {
        let saved = || {
            std::fs::read_to_string(format!("{}/.vault-token", self.access.variable("HOME")?)).ok()
        };
        let token = self
            .access
            .variable("VAULT_TOKEN")
            .or_else(saved)
            .ok_or_else(|| hinted("there is no Vault token", HINT))?;
        let mut builder = Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(30));
        if let Some(file) = self.access.variable("VAULT_CACERT") {
            let bundle = std::fs::read(&file)
                .map_err(|error| format!("can't read VAULT_CACERT, {file}: {error}"))?;
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(&bundle)?);
        }
        Ok((builder.build()?, token.trim().into()))
    }

    /// Makes one call and returns the reply's `data`, which is null if there is nothing at the
    /// path. It returns `None` if a check-and-set failed. `area` is the part of the engine's API:
    /// `data` or `metadata`.
    async fn call(
        &self,
        method: Method,
        area: &str,
        path: &str,
        body: Option<Value>,
    ) -> Result<Option<Value>, Error> {
        let call = async {
            let (client, token) = self.client.get_or_try_init(async || self.connect()).await?;
            let scheme = if self.has_tls { "https" } else { "http" };
            let url = format!(
                "{scheme}://{}/v1/{}/{area}/{}{path}",
                self.host, self.mount, self.root
            );
            let mut request = client.request(method, url).header("X-Vault-Token", token);
            if let Some(namespace) = self.access.variable("VAULT_NAMESPACE") {
                request = request.header("X-Vault-Namespace", namespace);
            }
            if let Some(body) = &body {
                request = request.json(body);
            }
            let response = request.send().await?;
            let status = response.status();
            let body = response.bytes().await?;
            // An answer that is cut off, or is a proxy's own page, must not read as "nothing is
            // there".
            let mut answer = match serde_json::from_slice::<Value>(&body) {
                Err(_) if status != StatusCode::NO_CONTENT => Err(format!(
                    "the reply, with status {status}, is not JSON from Vault"
                ))?,
                answer => answer.unwrap_or_default(),
            };
            let errors = answer["errors"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str);
            let errors = errors
                .flat_map(str::split_whitespace)
                .collect::<Vec<_>>()
                .join(" ");
            match status {
                // A path that is under no mount has an error, and a missing secret has none.
                _ if status.is_success()
                    || (status == StatusCode::NOT_FOUND && errors.is_empty()) =>
                {
                    Ok(Some(
                        answer.get_mut("data").map(Value::take).unwrap_or_default(),
                    ))
                }
                StatusCode::BAD_REQUEST if errors.contains("check-and-set") => Ok(None),
                StatusCode::FORBIDDEN => {
                    Err(hinted(format!("Vault refuses the token: {errors}"), HINT).into())
                }
                _ => Err(Cause::from(format!("Vault answers {status}: {errors}"))),
            }
        };
        call.await.map_err(Error::at(self.place(path)))
    }

    fn version(&self, number: &Value, path: &str) -> Result<Version, Error> {
        let other_engine = || {
            Error::at(self.place(path))(format!(
                "{} is not a key-value engine of version 2",
                self.mount
            ))
        };
        number
            .as_u64()
            .map(|number| Version(number.to_string().into()))
            .ok_or_else(other_engine)
    }
}

#[async_trait]
impl Backend for Vault {
    fn place(&self, path: &str) -> String {
        let url = format!("vault://{}/{}/{}{path}", self.host, self.mount, self.root);
        format!(
            "{}{}",
            url.trim_end_matches('/'),
            if self.has_tls { "" } else { "?tls=false" }
        )
    }

    async fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Version)>, Error> {
        let Some(secret) = self
            .call(Method::GET, "data", path, None)
            .await?
            .filter(|data| !data.is_null())
        else {
            return Ok(None);
        };
        let version = self.version(&secret["metadata"]["version"], path)?;
        let deleted = || {
            Error::at(self.place(path))(hinted(
                "the newest version of this secret is deleted in Vault",
                "restore it with `vault kv undelete`",
            ))
        };
        Ok(Some((
            secret["data"]["document"]
                .as_str()
                .ok_or_else(deleted)?
                .into(),
            version,
        )))
    }

    fn takes_files(&self) -> bool {
        false
    }

    async fn put(
        &self,
        path: &str,
        bytes: &[u8],
        expected: Option<&Version>,
    ) -> Result<Option<Version>, Error> {
        let expected: u64 = expected
            .and_then(|version| version.text().parse().ok())
            .unwrap_or(0);
        let text = std::str::from_utf8(bytes)
            .map_err(|_| Error::at(self.place(path))("Vault holds only text"))?;
        let body = json!({ "options": { "cas": expected }, "data": { "document": text } });
        self.call(Method::POST, "data", path, Some(body))
            .await?
            .map(|written| self.version(&written["version"], path))
            .transpose()
    }

    async fn remove(&self, path: &str) -> Result<(), Error> {
        self.call(Method::DELETE, "metadata", path, None)
            .await
            .map(drop)
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        let listed = self
            .call(
                Method::GET,
                "metadata",
                &format!("{folder}?list=true"),
                None,
            )
            .await?
            .unwrap_or_default();
        Ok(listed["keys"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|name| name.as_str().map(str::to_owned))
            .collect())
    }

    fn on_this_host(&self, _path: &str) -> Option<PathBuf> {
        None
    }

    fn is_s3(&self) -> bool {
        false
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

    async fn put_file(&self, path: &str, _source: &Path, _: IfExists) -> Result<(), Error> {
        Err(Error::at(self.place(path))(HOLDS_NO_FILES))
    }

    async fn get_file(&self, path: &str, _target: &Path) -> Result<bool, Error> {
        Err(Error::at(self.place(path))(HOLDS_NO_FILES))
    }

    async fn remove_if(&self, _path: &str, _expected: &Version) -> Result<bool, Error> {
        Ok(false)
    }

    async fn remove_folder(&self, folder: &str) -> Result<(), Error> {
        remove_each_file(self, folder).await
    }
}
