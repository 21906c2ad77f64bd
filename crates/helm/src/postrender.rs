//! Helm's post-renderer, which makes the changes to a rendered chart that no chart value can make.
//! Helm runs it as `windlass node postrender`.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use windlass_addons::{Release, ServiceRole};
use windlass_spec::yaml;

/// The kinds of object that Helm must never delete. Deleting one deletes data, or other objects
/// that hold data.
const KEPT: [&str; 4] = [
    "CustomResourceDefinition",
    "PersistentVolumeClaim",
    "PersistentVolume",
    "Namespace",
];

/// Splits YAML text into its documents.
pub fn documents(text: &str) -> impl Iterator<Item = &str> {
    text.strip_prefix("---\n").unwrap_or(text).split("\n---\n")
}

/// Encodes a release's options for [`postrender`] as one command-line argument.
pub fn postrender_options(release: &Release) -> String {
    BASE64_STANDARD.encode(json!([release.on_host_network, release.role]).to_string())
}

/// Marks the objects that Helm must never delete, in an upgrade, a rollback or an uninstall, moves
/// some Deployments to the host's network, and gives a service account's pods their IAM role. All
/// others pass unchanged.
pub fn postrender(rendered: &str, encoded_options: &str) -> Result<String> {
    let (on_host_network, role): (Vec<String>, Option<ServiceRole>) =
        serde_json::from_slice(&BASE64_STANDARD.decode(encoded_options)?)?;
    let process = |document: &str| {
        let names = on_host_network
            .iter()
            .chain(role.iter().map(|role| &role.account))
            .map(String::as_str);
        let may_change = names.chain(KEPT).any(|word| document.contains(word));
        let mut objects = if may_change {
            yaml::documents(document)?
        } else {
            Vec::new()
        };
        let mut changed = false;
        for object in &mut objects {
            changed |= patch_object(object, &on_host_network);
            if let Some(role) = &role {
                changed |= inject_iam_role(object, role);
            }
        }
        anyhow::Ok(if changed {
            objects
                .iter()
                .map(|object| format!("---\n{object}\n"))
                .collect()
        } else {
            format!("---\n{document}\n")
        })
    };
    documents(rendered).map(process).collect()
}

/// Gives a workload's pods the IAM role, if they run as the role's service account. AWS's pod
/// identity webhook would do that, but it can't run before these controllers do. Returns whether
/// the object has changed.
fn inject_iam_role(object: &mut Value, role: &ServiceRole) -> bool {
    const FOLDER: &str = "/var/run/secrets/amazonaws.com";
    let pod = object.pointer_mut("/spec/template/spec");
    let Some(pod) = pod.filter(|pod| pod["serviceAccountName"] == role.account) else {
        return false;
    };
    let append = |list: &mut Value, items: Value| {
        *list = [list.take(), items]
            .iter()
            .filter_map(Value::as_array)
            .flatten()
            .cloned()
            .collect()
    };
    let token = json!({ "serviceAccountToken": { "audience": "amazonaws.com", "expirationSeconds": 86400, "path": "token" } });
    append(
        &mut pod["volumes"],
        json!([{ "name": "role-token", "projected": { "defaultMode": 0o644, "sources": [token] } }]),
    );
    for container in pod["containers"].as_array_mut().into_iter().flatten() {
        let file =
            json!({ "name": "AWS_WEB_IDENTITY_TOKEN_FILE", "value": format!("{FOLDER}/token") });
        append(
            &mut container["env"],
            json!([{ "name": "AWS_ROLE_ARN", "value": role.arn }, file]),
        );
        append(
            &mut container["volumeMounts"],
            json!([{ "name": "role-token", "mountPath": FOLDER, "readOnly": true }]),
        );
    }
    true
}

/// Protects an object from deletion, or moves it to the host's network. Returns whether it has
/// changed.
fn patch_object(object: &mut Value, on_host_network: &[String]) -> bool {
    if let Some(items) = object.get_mut("items").and_then(Value::as_array_mut) {
        let mut changed = false;
        for item in items {
            changed |= patch_object(item, on_host_network);
        }
        return changed;
    }
    let patch = match object["kind"].as_str().unwrap_or_default() {
        kind if KEPT.contains(&kind) => {
            json!({ "metadata": { "annotations": { "helm.sh/resource-policy": "keep" } } })
        }
        "Deployment"
            if on_host_network
                .iter()
                .any(|name| object["metadata"]["name"] == *name) =>
        {
            // A second pod on the node would find its ports taken.
            let strategy = json!({ "type": "RollingUpdate", "rollingUpdate": { "maxSurge": 0, "maxUnavailable": 1 } });
            json!({ "spec": { "strategy": strategy, "template": { "spec": { "hostNetwork": true, "dnsPolicy": "Default" } } } })
        }
        _ => return false,
    };
    windlass_addons::merge(object, patch);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_holds_data_is_kept_and_only_a_named_deployment_moves() {
        let other = "kind: Deployment # of a PersistentVolume\nmetadata: {name: on}";
        let list = r#"{"kind": "List", "items": [{"kind": "Namespace", "metadata": {"annotations": null}}]}"#;
        let text = format!(
            "kind: PersistentVolumeClaim\n---\n{other}\n---\n{list}\n---\nkind: Deployment\nmetadata: {{name: dns}}\n\
             spec: {{template: {{spec: {{serviceAccountName: own, containers: [{{env: [{{name: A}}]}}]}}}}}}"
        );
        let changed = postrender(
            &text,
            &BASE64_STANDARD.encode(r#"[["dns"], {"account": "own", "arn": "R"}]"#),
        )
        .unwrap();
        let objects = yaml::documents(&changed).unwrap();
        assert!(
            changed.contains(other)
                && objects
                    .iter()
                    .map(|object| object.to_string().contains("keep"))
                    .eq([true, false, true, false])
        );
        assert_eq!(objects[3]["spec"]["template"]["spec"]["hostNetwork"], true);
        assert_eq!(
            objects[3]["spec"]["template"]["spec"]["containers"][0]["env"][1]["value"],
            "R"
        );
    }
}
