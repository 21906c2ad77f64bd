//! Where keys and secrets are kept, and how.

use super::field::Field;
use crate::cluster::KeySettings;
use crate::diagnostic::{Code, Diagnostics};
use crate::lock::Lock;
use crate::manifest::{Kind, Manifest};
use crate::ssh_key::SshKey;

/// The providers whose control planes get their keys from the operator's command, which can ask for a passphrase.
const ATTENDED: [&str; 2] = ["local", "metal"];

pub(super) fn resolve(spec: &Field, found: &mut Diagnostics) -> KeySettings {
    let cloud = spec
        .get("cloudProvider")
        .text()
        .filter(|cloud| !ATTENDED.contains(&cloud.as_str()));
    let [key_store, secret_store] = ["keyStore", "secretStore"].map(|name| {
        let field = spec.get(name);
        let store = field.word().and(field.parse_with(found, parse_store))?;
        if let Some(cloud) = cloud.as_ref().filter(|_| store.starts_with("file://")) {
            field
                .invalid(
                    found,
                    format!("a control plane on {cloud} can't read a folder of yours"),
                )
                .hint("use a bucket");
        } else if cloud.is_some() {
            let message = format!(
                "the control planes' copy of what is in {} stays in the state store",
                field.path
            );
            field
                .report(found, Code::Risky, message)
                .hint("keyEncryption.kms encrypts that copy too");
        }
        Some(store)
    });
    let section = spec.get("keyEncryption");
    let has_passphrase = section.has("passphrase");
    if section.is_set() && section.entries().is_empty() {
        section
            .invalid(found, "it names no way to encrypt the keys")
            .hint("write `passphrase: {}` in it, or remove it");
    }
    if let Some(cloud) = cloud.filter(|_| has_passphrase) {
        let cause = format!(
            "a control plane on {cloud} replaces itself unattended, and nobody would be there to give the passphrase"
        );
        section
            .get("passphrase")
            .invalid(found, cause)
            .hint("remove it, and keep the keys in a private bucket, or use `kms`");
    }
    // An alias could be pointed at another key, and the keys would be lost with the old one.
    let is_googles = spec.get("cloudProvider").text().as_deref() == Some("gce");
    let parse = |name: &str| match name
        .split(if is_googles { '/' } else { ':' })
        .collect::<Vec<_>>()[..]
    {
        [
            "projects",
            _,
            "locations",
            _,
            "keyRings",
            _,
            "cryptoKeys",
            _,
        ] if is_googles => Ok(name.to_owned()),
        _ if is_googles => Err(format!(
            "{name:?} is not like projects/P/locations/L/keyRings/R/cryptoKeys/K"
        )),
        ["arn", _, "kms", _, _, key] if key.starts_with("key/") => Ok(name.to_owned()),
        _ => Err(format!(
            "{name:?} is not a key's ARN, like arn:aws:kms:REGION:ACCOUNT:key/ID"
        )),
    };
    let key = section.get("kms.key");
    let kms_key = if section.has("kms") {
        key.required(found).parse_with(found, parse)
    } else {
        None
    };
    KeySettings {
        key_store,
        secret_store,
        has_passphrase,
        kms_key,
    }
}

pub(super) fn parse_store(text: &str) -> Result<String, String> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("file", text));
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    match scheme {
        _ if host.contains('@') => Err("the URL holds a login, which every plan would show".into()),
        "file" if host.is_empty() && !path.is_empty() => Ok(format!("file://{rest}")),
        "s3" | "gs" if !host.is_empty() => Ok(text.into()),
        "vault" if !host.is_empty() && path.starts_with(|c| c != '?') => Ok(text.into()),
        _ => Err(format!(
            "{text:?} is not vault://HOST:PORT/MOUNT/PATH, s3://BUCKET, gs://BUCKET or an absolute path"
        )),
    }
}

pub(super) fn has_encryption_config(
    spec: &Field,
    lock: Option<&Lock>,
    found: &mut Diagnostics,
) -> bool {
    let field = spec.get("encryptionConfig");
    let is_on = field.flag() == Some(true);
    if !is_on && lock.is_some_and(|lock| lock.has_encryption_config) {
        field
            .invalid(
                found,
                "what etcd holds under the keys of your encryptionconfig would become unreadable",
            )
            .hint("set it to true again, and change the secret instead");
    }
    is_on
}

pub(super) fn ssh_keys(manifest: &Manifest, found: &mut Diagnostics) -> Vec<String> {
    let key = |document| {
        Field::root(document)
            .get("spec.publicKey")
            .required(found)
            .parse::<SshKey>(found)
    };
    manifest
        .of_kind(Kind::SshCredential)
        .filter_map(key)
        .map(|key| key.to_string())
        .collect()
}
