//! The changes to a rendered chart that no value can make.

use anyhow::Result;
use serde_json::{Value, json};
use windlass_spec::yaml;

/// Deleting one of these deletes data, or other objects that hold some.
const KEPT: [&str; 4] = ["CustomResourceDefinition", "PersistentVolumeClaim", "PersistentVolume", "Namespace"];

pub(crate) fn documents(text: &str) -> impl Iterator<Item = &str> {
    text.strip_prefix("---\n").unwrap_or(text).split("\n---\n")
}

/// Marks the objects that Helm must never delete, in an upgrade, a rollback or an uninstall, and moves the Deployments
/// `on_host_network` there. All others pass unchanged.
pub fn postrender(rendered: &str, on_host_network: &[String]) -> Result<String> {
    let one = |document: &str| {
        let may_change = KEPT.iter().any(|kind| document.contains(kind))
            || on_host_network.iter().any(|name| document.contains(name));
        let mut objects = if may_change { yaml::documents(document)? } else { Vec::new() };
        let changed = objects.iter_mut().fold(false, |changed, object| change(object, on_host_network) | changed);
        anyhow::Ok(if changed {
            objects.iter().map(|object| format!("---\n{object}\n")).collect()
        } else {
            format!("---\n{document}\n")
        })
    };
    documents(rendered).map(one).collect()
}

/// Returns whether it did.
fn change(object: &mut Value, on_host_network: &[String]) -> bool {
    if let Some(items) = object.get_mut("items").and_then(Value::as_array_mut) {
        return items.iter_mut().fold(false, |changed, item| change(item, on_host_network) | changed);
    }
    let patch = match object["kind"].as_str().unwrap_or_default() {
        kind if KEPT.contains(&kind) => json!({ "metadata": { "annotations": { "helm.sh/resource-policy": "keep" } } }),
        "Deployment" if on_host_network.iter().any(|name| object["metadata"]["name"] == *name) => {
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
            "kind: PersistentVolumeClaim\n---\n{other}\n---\n{list}\n---\nkind: Deployment\nmetadata: {{name: dns}}\n"
        );
        let changed = postrender(&text, &["dns".into()]).unwrap();
        let objects = yaml::documents(&changed).unwrap();
        assert!(
            changed.contains(other)
                && objects.iter().map(|own| own.to_string().contains("keep")).eq([true, false, true, false])
        );
        assert_eq!(objects[3]["spec"]["template"]["spec"]["hostNetwork"], true);
    }
}
