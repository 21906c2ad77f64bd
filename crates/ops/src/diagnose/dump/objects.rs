//! Writing a cluster's Kubernetes objects into a dump.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use serde_json::json;
use windlass_k8s::Pages;
use windlass_protocol::redact;

/// The kinds to dump, by API group. All are of version `v1`. ConfigMaps and custom resources are
/// left out, because they may hold secrets that can't be recognised.
#[rustfmt::skip]
const KINDS: [(&str, &[&str]); 8] = [
    ("", &["Node", "Pod", "Event", "Namespace", "Service", "Secret", "PersistentVolume", "PersistentVolumeClaim"]),
    ("apps", &["Deployment", "DaemonSet", "StatefulSet"]),
    ("batch", &["Job"]),
    ("policy", &["PodDisruptionBudget"]),
    ("discovery.k8s.io", &["EndpointSlice"]),
    ("coordination.k8s.io", &["Lease"]),
    ("apiregistration.k8s.io", &["APIService"]),
    ("admissionregistration.k8s.io", &["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"]),
];
const PAGE_SIZE: u32 = 250;

/// Writes one file for each kind, with secrets redacted.
pub(super) async fn dump_objects(client: &kube::Client, folder: &Path) -> Result<()> {
    for (group, kinds) in KINDS {
        for kind in kinds {
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
            dump_kind(client, &resource, folder).await?;
        }
    }
    Ok(())
}

/// Writes a page at a time, so that a large cluster's pods are never all in memory.
async fn dump_kind(client: &kube::Client, resource: &ApiResource, folder: &Path) -> Result<()> {
    let api = Api::<DynamicObject>::all_with(client.clone(), resource);
    let mut pages = Pages::new(&api, ListParams::default().limit(PAGE_SIZE));
    // The first page is read before the file is created, so that an API that is down leaves no
    // empty file.
    let mut page = pages.next_page().await?;
    std::fs::create_dir_all(folder)?;
    let path = folder.join(format!("{}.json", resource.plural));
    let mut file = BufWriter::new(File::create(path)?);
    let mut separator = "";
    write!(file, "[")?;
    while let Some(objects) = page {
        for object in objects {
            let mut object = json!(object);
            object["kind"] = json!(resource.kind);
            redact::document(&mut object);
            write!(file, "{separator}\n{object:#}")?;
            separator = ",";
        }
        page = pages.next_page().await?;
    }
    writeln!(file, "\n]")?;
    Ok(file.flush()?)
}
