//! Signatures on reports and dumps, so that no node can speak for another.
//!
//! All workers share one service account, so the bucket can't tell them apart. Each agent therefore
//! makes a key that it keeps in memory, and asks the metadata server for an identity token whose
//! audience covers that key. The token names the instance, and only Google can sign it. A reader
//! needs nothing but Google's public keys, so this works before the node has joined, and while the
//! Kubernetes API is down.
//!
//! A *report* is an agent's account of its node's health. A *dump* is one run of `windlass toolbox
//! dump`, and a *bundle* is the archive that one node uploads for it. The parameter `dump` is that
//! run's id. Its type is `Revision`, but it is no revision of anything.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jsonwebtoken::jwk::JwkSet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;
use windlass_pki::PrivateKey;
use windlass_spec::{ClusterId, Revision};

use crate::identity::token;
use crate::identity::token::Expiry;
use crate::names;

/// How often the identity token is renewed. Google retires its signing keys after some days, and a
/// token of a retired key can no longer be checked.
const RENEW_TOKEN_AFTER: Duration = Duration::from_secs(30 * 60);
/// The field of a report that holds its signature.
const SIGNATURE_FIELD: &str = "signature";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Signature {
    public_key: String,
    /// Google's statement of the instance that holds the key.
    identity_token: String,
    /// The signature itself.
    value: String,
}

fn audience(cluster: &ClusterId, public_key: &str) -> String {
    token::audience(&format!(
        "report signing key of cluster {cluster}\n{public_key}"
    ))
}

fn report_message(report: &Value) -> String {
    let mut sorted = report.clone();
    sorted.sort_all_objects();
    format!("report\n{sorted}")
}

fn bundle_message(dump: &Revision, bundle: &[u8]) -> String {
    format!("dump {dump}\n{}", windlass_assets::sha256(bundle))
}

/// Signs the reports and dumps of one agent.
pub(crate) struct Signer {
    key: PrivateKey,
    public_key: String,
    audience: String,
    /// The identity token for the key, and when it was fetched.
    token: Mutex<Option<(Instant, String)>>,
}

impl Signer {
    pub fn new(cluster: &ClusterId) -> Result<Self> {
        let key = PrivateKey::generate()?;
        let public_key = key.public()?;
        Ok(Self {
            audience: audience(cluster, &public_key),
            key,
            public_key,
            token: Mutex::default(),
        })
    }

    /// Returns the key with its identity token. `fetch_token` is given the audience, and is called
    /// only every half hour.
    pub async fn certified<F: Future<Output = Result<String>>>(
        &self,
        fetch_token: impl FnOnce(String) -> F,
    ) -> Result<CertifiedKey<'_>> {
        let mut cached = self.token.lock().await;
        if cached
            .as_ref()
            .is_none_or(|(fetched_at, _)| fetched_at.elapsed() > RENEW_TOKEN_AFTER)
        {
            match fetch_token(self.audience.clone()).await {
                Ok(token) => *cached = Some((Instant::now(), token)),
                // The token that we have still serves, and an outage is when reports matter most.
                Err(error) if cached.is_some() => {
                    tracing::warn!("can't renew the token that signs reports: {error:#}")
                }
                Err(error) => {
                    return Err(error.context("can't get an identity token to sign reports with"));
                }
            }
        }
        let (_, identity_token) = cached
            .clone()
            .context("the machine has no identity token")?;
        Ok(CertifiedKey {
            signer: self,
            identity_token,
        })
    }
}

/// The agent's key, together with the identity token that binds it to the instance.
pub(crate) struct CertifiedKey<'a> {
    signer: &'a Signer,
    identity_token: String,
}

impl CertifiedKey<'_> {
    fn sign(self, message: &str) -> Result<Value> {
        let value = self.signer.key.sign(message)?;
        Ok(json!(Signature {
            public_key: self.signer.public_key.clone(),
            identity_token: self.identity_token,
            value
        }))
    }

    pub fn sign_report(self, mut report: Value) -> Result<Value> {
        let signature = self.sign(&report_message(&report))?;
        report[SIGNATURE_FIELD] = signature;
        Ok(report)
    }

    /// Appends the signature to the bundle, as a last line after the gzip stream, where
    /// decompression never looks.
    pub fn sign_bundle(self, dump: &Revision, mut bundle: Vec<u8>) -> Result<Vec<u8>> {
        let signature = self.sign(&bundle_message(dump, &bundle))?;
        bundle.extend(format!("\n{signature}").bytes());
        Ok(bundle)
    }
}

/// A report or a dump from the bucket, whose signature has not been checked yet.
pub(crate) struct Statement {
    message: String,
    signature: Option<Signature>,
}

impl Statement {
    /// Takes the signature out of the report.
    pub fn of_report(report: &mut Value) -> Self {
        let signature = report
            .as_object_mut()
            .and_then(|fields| fields.remove(SIGNATURE_FIELD));
        Self {
            message: report_message(report),
            signature: signature.and_then(|value| serde_json::from_value(value).ok()),
        }
    }

    pub fn of_bundle(dump: &Revision, upload: &[u8]) -> Self {
        let (bundle, last_line) =
            upload.split_at(upload.iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
        Self {
            message: bundle_message(dump, bundle),
            signature: serde_json::from_slice(last_line).ok(),
        }
    }

    /// Returns the signature's identity token, which names the key of Google's that
    /// [`Statement::check`] needs.
    pub fn identity_token(&self) -> Option<&str> {
        self.signature
            .as_ref()
            .map(|signature| signature.identity_token.as_str())
    }

    /// Fails unless `instance`, as Compute Engine lists it, has made this statement.
    pub fn check(
        &self,
        instance: &Value,
        cluster: &ClusterId,
        project: &str,
        google_keys: &JwkSet,
    ) -> Result<()> {
        let Some(signature) = &self.signature else {
            // An unsigned statement is accepted only from an instance without the label `SIGNS`.
            // The label comes from the instance template, and no worker may change labels. An
            // instance without it has an agent from before signatures, and must be heard until a
            // rolling update replaces it.
            ensure!(
                instance["labels"][names::SIGNS].is_null(),
                "it is not signed"
            );
            return Ok(());
        };
        // The token's expiry is ignored: the last report of a node that died hours ago is the one
        // that says why.
        let audience = audience(cluster, &signature.public_key);
        let claims = token::verify(
            &signature.identity_token,
            google_keys,
            &audience,
            project,
            Expiry::Ignored,
        )?;
        ensure!(
            instance["id"] == claims.instance_id,
            "another machine has signed it"
        );
        ensure!(
            windlass_pki::is_signed(&signature.public_key, &self.message, &signature.value),
            "it was changed after it was signed"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::identity::token::issuer::{Issuer, PROJECT};

    impl Issuer {
        async fn certify<'a>(&self, signer: &'a Signer, instance_id: &str) -> CertifiedKey<'a> {
            signer
                .certified(|audience| async move {
                    Ok(self.sign("RS256", &Self::claims(instance_id, &audience)))
                })
                .await
                .unwrap()
        }
    }

    fn cluster() -> ClusterId {
        ClusterId::from_random([1; 8])
    }

    fn instance(id: &str) -> Value {
        json!({ "id": id, "labels": { names::SIGNS: "true" } })
    }

    fn verdict(statement: Statement, instance: &Value, google: &Issuer) -> String {
        let outcome = statement.check(instance, &cluster(), PROJECT, &google.keys());
        outcome.map_or_else(|error| error.to_string(), |()| "accepted".into())
    }

    #[tokio::test]
    async fn a_report_counts_only_for_the_instance_that_signed_it_as_it_is() {
        let google = Issuer::new();
        let report =
            json!({ "stage": "certificates", "failure": { "message": "refused", "attempts": 3 } });
        let signed_by = async |issuer: &Issuer, cluster: ClusterId, id: &str| {
            issuer
                .certify(&Signer::new(&cluster).unwrap(), id)
                .await
                .sign_report(report.clone())
                .unwrap()
        };
        let genuine = signed_by(&google, cluster(), "1").await;
        let mut edited = genuine.clone();
        edited["stage"] = json!("running");
        let mut with_copied_token = signed_by(&google, cluster(), "2").await;
        with_copied_token["signature"]["identityToken"] =
            genuine["signature"]["identityToken"].clone();

        let cases = [
            (genuine, "accepted"),
            (report.clone(), "it is not signed"),
            (json!(["no report"]), "it is not signed"),
            (edited, "it was changed after it was signed"),
            (
                signed_by(&google, cluster(), "2").await,
                "another machine has signed it",
            ),
            (with_copied_token, "the token is for another audience"),
            (
                signed_by(&google, ClusterId::from_random([2; 8]), "1").await,
                "the token is for another audience",
            ),
            (
                signed_by(&Issuer::new(), cluster(), "1").await,
                "the token is not signed by Google",
            ),
        ];
        for (mut found, expected) in cases {
            assert_eq!(
                verdict(Statement::of_report(&mut found), &instance("1"), &google),
                expected,
                "{found}"
            );
        }
        let from_before_signatures = json!({ "id": "1", "labels": {} });
        assert_eq!(
            verdict(
                Statement::of_report(&mut report.clone()),
                &from_before_signatures,
                &google
            ),
            "accepted"
        );
    }

    #[tokio::test]
    async fn a_bundle_counts_only_for_its_instance_and_its_dump() {
        let google = Issuer::new();
        let signer = Signer::new(&cluster()).unwrap();
        let dump = Revision::of(&"dump");
        let bundle = b"any\nbytes\n".to_vec();
        let upload = google
            .certify(&signer, "1")
            .await
            .sign_bundle(&dump, bundle.clone())
            .unwrap();
        let check = |dump: &Revision, upload: &[u8], id: &str| {
            verdict(Statement::of_bundle(dump, upload), &instance(id), &google)
        };

        assert_eq!(check(&dump, &upload, "1"), "accepted");
        assert_eq!(check(&dump, &upload, "2"), "another machine has signed it");
        assert_eq!(
            check(&Revision::of(&"later"), &upload, "1"),
            "it was changed after it was signed"
        );
        assert_eq!(
            check(&dump, &upload[1..], "1"),
            "it was changed after it was signed"
        );
        assert_eq!(check(&dump, &bundle, "1"), "it is not signed");
        assert_eq!(check(&dump, b"", "1"), "it is not signed");
    }

    #[tokio::test]
    async fn many_reports_take_one_identity_token() {
        let signer = Signer::new(&cluster()).unwrap();
        let fetches = Cell::new(0);
        for _ in 0..10 {
            let fetch = |_| async {
                fetches.set(fetches.get() + 1);
                Ok("token".to_owned())
            };
            signer.certified(fetch).await.unwrap();
        }
        assert_eq!(fetches.get(), 1);
    }
}
