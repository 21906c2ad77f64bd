//! Where keys and secrets are kept, and how.

use crate::cluster::KeySettings;
use crate::diagnostic::{Code, Diagnostics};
use crate::kind::Kind;
use crate::lockfile::Lockfile;
use crate::manifest::Field;
use crate::manifest::Manifest;
use crate::names::alternatives;
use crate::platform::Platform;
use crate::ssh_key::SshKey;

pub(super) fn resolve(spec: &Field, found: &mut Diagnostics) -> KeySettings {
    let platform_name = spec.get("cloudProvider").text();
    let rules = platform_name
        .as_deref()
        .and_then(Platform::named)
        .map(|platform| &platform.definition().keys);
    let unattended = platform_name.filter(|_| !rules.is_some_and(|rules| rules.come_from_operator));
    let [key_store, secret_store] = ["keyStore", "secretStore"].map(|name| {
        let field = spec.get(name);
        let store = field.word().and(field.parse_with(found, parse_store))?;
        if let Some(platform) = unattended.as_ref().filter(|_| store.starts_with("file://")) {
            field
                .invalid(
                    found,
                    format!("a control plane on {platform} can't read a folder of yours"),
                )
                .hint("use a bucket");
        } else if unattended.is_some() {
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
    if let Some(platform) = unattended.filter(|_| has_passphrase) {
        let cause = format!(
            "a control plane on {platform} replaces itself unattended, and nobody would be there to give the passphrase"
        );
        section
            .get("passphrase")
            .invalid(found, cause)
            .hint("remove it, and keep the keys in a private bucket, or use `kms`");
    }
    let parse = |name: &str| match rules.and_then(|rules| rules.kms.as_ref()) {
        Some(kms) => (kms.check_key_name)(name).map(|()| name.to_owned()),
        // The field check reports that this platform has no key service.
        None => Ok(name.to_owned()),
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
    let bucket_schemes: Vec<&str> = Platform::ALL
        .iter()
        .filter_map(|platform| platform.definition().bucket_scheme)
        .collect();
    match scheme {
        _ if host.contains('@') => Err("the URL holds a login, which every plan would show".into()),
        "file" if host.is_empty() && !path.is_empty() => Ok(format!("file://{rest}")),
        _ if bucket_schemes.contains(&scheme) && !host.is_empty() => Ok(text.into()),
        "vault" if !host.is_empty() && path.starts_with(|c| c != '?') => Ok(text.into()),
        _ => {
            let mut forms = vec!["vault://HOST:PORT/MOUNT/PATH".to_owned()];
            forms.extend(
                bucket_schemes
                    .iter()
                    .map(|scheme| format!("{scheme}://BUCKET")),
            );
            forms.push("an absolute path".into());
            Err(format!("{text:?} is not {}", alternatives(forms)))
        }
    }
}

pub(super) fn has_encryption_config(
    spec: &Field,
    lock: Option<&Lockfile>,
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
